"""The tables of the models' scores, from their `evals.json` files."""

from evals.report.score_tables import detail_tables, score_columns
from evals.report.words import number
from evals.score_files import ModelScores, read_model_scores
from midtrain.console import echo, show_grid, show_table
from midtrain.workdir.choice import choice_in_words
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import CheckpointRef

NO_CHANGE = " " * len("(+0.000)")


def read_scores(workspace: Workspace) -> dict[CheckpointRef, ModelScores]:
    """The scores of each scored model, which follows its origins. An experiment's arms are left to its verdicts."""
    runs = workspace.runs
    models = dict.fromkeys(model for run in runs.by_name.values() for model in (*run.origins, CheckpointRef(run.name)))
    models = models or dict.fromkeys(map(CheckpointRef, runs.bases))
    paths = {model: workspace.layout.evals(model) for model in models if not runs.is_arm(model.name)}
    return {model: read_model_scores(path) for model, path in paths.items() if path.is_file()}


def losses_in(scores: ModelScores) -> dict[str, float]:
    """A model's held-out loss on each source, and its loss on each capability, by column heading."""
    by_capability = {
        f"eval: {name}": summary["loss"] for name, summary in scores["capabilities"].items() if "loss" in summary
    }
    return scores["heldout_loss"] | by_capability


def show_held_out(workspace: Workspace, scores: dict[CheckpointRef, ModelScores]) -> None:
    losses = {model: losses_in(model_scores) for model, model_scores in scores.items()}

    def cell(model: CheckpointRef, column: str) -> str:
        loss = losses[model][column]
        baseline = workspace.runs.began_from(model.name)
        before = losses.get(baseline, {}).get(column) if baseline else None
        return f"{loss:.3f} {NO_CHANGE}" if before is None else f"{loss:.3f} ({loss - before:+.3f})"

    cells = {str(model): {column: cell(model, column) for column in losses[model]} for model in scores}
    show_grid("Held-out loss, in nats per token (and the change from where the stage began)", cells)


def show_capabilities(scores: dict[str, ModelScores]) -> None:
    """Shows the scores that are not losses, which the table of held-out losses has."""
    cells = {
        model: {
            heading: number(value)
            for heading, value in score_columns(model_scores).items()
            if not heading.endswith(" loss")
        }
        for model, model_scores in scores.items()
    }
    show_grid("Capabilities", cells)
    for table in detail_tables(scores):
        show_table(table.title, table.header, table.rows)


def show_losses(workspace: Workspace) -> None:
    scores = read_scores(workspace)
    show_held_out(workspace, scores)
    show_capabilities({str(model): model_scores for model, model_scores in scores.items()})
    for run in workspace.runs.by_name.values():
        if sentence := choice_in_words(workspace.layout, run):
            echo(sentence)


def show_scores(scores: dict[str, ModelScores]) -> None:
    """The tables of `midtrain eval`."""
    losses = {model: losses_in(model_scores) for model, model_scores in scores.items()}
    cells = {model: {column: f"{loss:.4f}" for column, loss in row.items()} for model, row in losses.items()}
    show_grid("Held-out loss, in nats per token", cells)
    show_capabilities(scores)
