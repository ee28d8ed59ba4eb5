"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import json
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from midtrain_common.errors import MidtrainError, Stopped

if TYPE_CHECKING:
    from midtrain.workdir.workspace import Workspace

app = typer.Typer(
    help="Anneal a base model on a moving mixture, soup the checkpoints and extend the context.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Recipe = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Ranks = Annotated[
    int | None, typer.Option(min=1, max=256, help="Ranks. Default: one for each GPU, or the fewest that fit.")
]
Stages = Annotated[list[str] | None, typer.Argument(help="Only these, and what they need.")]
Restart = Annotated[list[str] | None, typer.Option(metavar="STAGE", help="Move its and its descendants' work aside.")]
Amend = Annotated[bool, typer.Option("--amend", help="Take a changed mix for the steps still to come.")]
Out = Annotated[Path, typer.Option(help="A new folder.")]
Architecture = Annotated[str | None, typer.Option(help="A Hugging Face config, for Megatron-LM checkpoints.")]
Tokenizer = Annotated[str | None, typer.Option(help="A tokenizer to include. Default: the checkpoint's.")]
Precision = Annotated[Literal["fp32", "bf16", "fp16"] | None, typer.Option(help="Of an export. Default: as stored.")]


def open_workspace(recipe: str, overrides: list[str] | None, lenient: bool = False) -> "Workspace":
    from midtrain.workdir.workspace import Workspace
    from recipes.loading.loader import load_recipe

    return Workspace(load_recipe(recipe, overrides or (), lenient))


@app.command()
def init(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="KIND=FILES...", help="Of anchor, code, math, qa, instructions, traces or tools."),
    ],
    base: Annotated[str, typer.Option(help="A hub id or a checkpoint's folder.")],
    out: Annotated[Path, typer.Option(help="A new file.")] = Path("recipe.yaml"),
) -> None:
    """Write a starter recipe for your own files."""
    from midtrain.commands.init import init

    init(sources, base, out)


@app.command()
def plan(recipe: Recipe, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check a recipe, and show its steps, tokens, epochs and cost."""
    from midtrain.commands.plan import Planner
    from midtrain.views.plan_table import show_plan

    made = Planner(open_workspace(recipe, overrides)).make()
    print(json.dumps(made, indent=1)) if as_json else show_plan(made)


@app.command()
def prepare(
    recipe: Recipe,
    overrides: Overrides = None,
    procs: Annotated[int | None, typer.Option(min=1, max=1024, help="Worker processes. Default: one a core.")] = None,
) -> None:
    """Build the shards."""
    from midtrain.commands.prepare import prepare

    prepare(open_workspace(recipe, overrides), procs)


@app.command()
def run(
    recipe: Recipe,
    stages: Stages = None,
    overrides: Overrides = None,
    procs: Ranks = None,
    restart: Restart = None,
    amend: Amend = False,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Run it in miniature, in a folder of its own.")] = False,
) -> None:
    """Run what is missing, on this machine."""
    from midtrain.commands.rehearsal import rehearse as rehearsal
    from midtrain.commands.run import run

    if rehearse and (procs or restart or amend):
        raise MidtrainError("A rehearsal starts anew on one rank, so it takes no --procs, --restart or --amend.")
    if rehearse:
        return rehearsal.rehearse(open_workspace(recipe, overrides, lenient=True), stages or [])
    run(open_workspace(recipe, overrides), stages or [], procs, restart or [], amend)


@app.command()
def submit(
    recipe: Recipe,
    stages: Stages = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write the scripts, and queue nothing.")] = False,
    restart: Restart = None,
    amend: Amend = False,
) -> None:
    """Queue what is missing on Slurm."""
    from midtrain.commands.submit import submit

    submit(open_workspace(recipe, overrides), stages or [], dry_run, restart or [], amend)


@app.command()
def cancel(recipe: Recipe, overrides: Overrides = None) -> None:
    """End this recipe's Slurm jobs."""
    from midtrain.commands.submit import cancel

    cancel(open_workspace(recipe, overrides))


@app.command(hidden=True)
def job(
    submission: Path, kind: str, action: str, arguments: Annotated[list[str] | None, typer.Argument()] = None
) -> None:
    from midtrain.runners.slurm_job import job

    job(submission, action, arguments or [], with_ranks=kind != "cpu")


@app.command(hidden=True)
def job_script(recipe: Recipe, stage: str, overrides: Overrides = None) -> None:
    from midtrain.commands.submit import script_for_allocation

    print(script_for_allocation(open_workspace(recipe, overrides), stage))


@app.command()
def status(recipe: Recipe, overrides: Overrides = None) -> None:
    """Show progress, scores and verdicts."""
    from midtrain.commands.status import show_status

    show_status(open_workspace(recipe, overrides))


@app.command()
def report(recipe: Recipe, overrides: Overrides = None) -> None:
    """Write report.html from what has run so far."""
    from midtrain.commands.report import report

    report(open_workspace(recipe, overrides))


@app.command()
def explain(
    recipe: Recipe,
    stage: str,
    step: Annotated[int, typer.Option(help="Steps count from 1.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show the documents in one step's batch."""
    from midtrain.commands.explain import explain, show_batch

    batch = explain(open_workspace(recipe, overrides), stage, step)
    print(json.dumps(batch, indent=1)) if as_json else show_batch(batch)


@app.command()
def sources(recipe: Recipe, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the registry of the prepared sources."""
    from midtrain.commands.sources import registry, show_registry

    entries = registry(open_workspace(recipe, overrides))
    print(json.dumps(entries, indent=1)) if as_json else show_registry(entries)


@app.command()
def proximity(recipe: Recipe, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show how close each prepared source and each mix is to each capability."""
    from midtrain.commands.proximity import measure, show_proximity

    found = measure(open_workspace(recipe, overrides))
    print(json.dumps(found, indent=1)) if as_json else show_proximity(found)


@app.command()
def convert(
    checkpoint: str,
    to: Annotated[Literal["hf", "megatron"], typer.Option()],
    out: Out,
    architecture: Architecture = None,
    tokenizer: Tokenizer = None,
    precision: Precision = None,
) -> None:
    """Convert a Hugging Face, OLMo-core, Megatron-LM or midtrain checkpoint."""
    from midtrain.commands.convert import Output, convert

    convert(checkpoint, Output(out, to, precision, tokenizer, architecture))


@app.command()
def soup(
    checkpoints: list[str],
    out: Out,
    weights: Annotated[str | None, typer.Option(metavar="W,W,...", help="Default: equal.")] = None,
    last: Annotated[
        int | None, typer.Option(min=2, help="Take this many of each run folder's newest checkpoints.")
    ] = None,
    score: Annotated[str | None, typer.Option(metavar="FILES", help="Held-out text to score every model on.")] = None,
    text: Annotated[str, typer.Option(help="The template for --score.")] = "{text}",
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Keep only ingredients that lower the loss on --score.")
    ] = False,
    to: Annotated[Literal["hf", "megatron"], typer.Option()] = "hf",
    architecture: Architecture = None,
    tokenizer: Tokenizer = None,
    precision: Precision = None,
) -> None:
    """Average checkpoints of any format and layout."""
    from midtrain.commands.convert import Output
    from midtrain.commands.soup import Choice, soup

    choice = Choice(weights, last, greedy, score, text.replace("\\n", "\n"))
    soup(checkpoints, choice, Output(out, to, precision, tokenizer, architecture))


@app.command()
def doctor(recipe: Recipe, overrides: Overrides = None, procs: Ranks = None) -> None:
    """Check this installation's kernels, and the base against transformers."""
    from midtrain.commands.doctor import doctor

    doctor(open_workspace(recipe, overrides), procs)


def stop(_number: int, _frame: Any) -> None:
    raise Stopped("Stopped. Run again to go on.")


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    try:
        app(prog_name="midtrain")
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        sys.exit(130)
    except (MidtrainError, OSError) as error:
        sys.exit(f"Error: {error}")
