"""The command line. Each command imports its code only when it runs, so that --help is quick."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from midtrain_common.errors import MidtrainError, Stopped

if TYPE_CHECKING:
    from midtrain.runners.local import RankChoice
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
Amend = Annotated[bool, typer.Option("--amend", help="Take a changed mix, tokens or lr for the steps still to come.")]
Out = Annotated[Path, typer.Option(help="A new folder.")]
Architecture = Annotated[str | None, typer.Option(help="A Hugging Face config, for Megatron-LM checkpoints.")]
Tokenizer = Annotated[str | None, typer.Option(help="A tokenizer to include. Default: the checkpoint's.")]
JobKind = Annotated[Literal["cpu", "ranks", "allocation"], typer.Argument()]
Precision = Annotated[Literal["fp32", "bf16", "fp16"] | None, typer.Option(help="Of an export. Default: as stored.")]
MODEL_HELP = "A base, a stage, STAGE@step-N, or a checkpoint's folder, hub id or URL."
TORCHRUN_COMMANDS = ("run", "eval", "doctor")


def open_workspace(recipe: str, overrides: list[str] | None, lenient: bool = False) -> "Workspace":
    """Loads a recipe with its --set overrides. With `lenient`, variables that are not set are no error."""
    from data_prep.remote.settings import use_site
    from midtrain.workdir.workspace import Workspace
    from recipes.loading.loader import load_recipe, site_downloads

    loaded = load_recipe(recipe, overrides or (), lenient)
    use_site(site_downloads(loaded))
    return Workspace(loaded)


def use_site_without_recipe() -> None:
    """Applies the settings for downloads in the site file that MIDTRAIN_SITE names."""
    from data_prep.remote.settings import use_site
    from recipes.loading.loader import site_downloads

    use_site(site_downloads(None))


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def refuse_under_torchrun(**options: object) -> None:
    """Refuses each of these options that is given, if torchrun started the command."""
    for name, value in options.items():
        if value and is_under_torchrun():
            raise MidtrainError(f"--{name} does not go with torchrun, which starts the ranks itself.")


def choose_ranks(procs: int | None) -> "AbstractContextManager[RankChoice]":
    """Returns a context with the command's ranks. Under torchrun, only rank 0's process gets into its block."""
    if not is_under_torchrun():
        return nullcontext(procs)
    from megatron_ext.launch.torchrun import torchrun_ranks

    return torchrun_ranks()


def print_result[Result](result: Result, as_json: bool, show_tables: Callable[[Result], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        show_tables(result)


@app.command()
def init(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="KIND=FILES...", help="Of anchor, code, math, qa, instructions, traces or tools."),
    ],
    base: Annotated[str, typer.Option(help="A hub id, or a checkpoint's folder or URL.")],
    out: Annotated[Path, typer.Option(help="A new file.")] = Path("recipe.yaml"),
) -> None:
    """Write a starter recipe for your own files."""
    from midtrain.commands.init import init

    init(sources, base, out)


@app.command()
def plan(recipe: Recipe, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check a recipe, and show its stages, tokens, epochs and cost."""
    from midtrain.graph.planner import Planner
    from midtrain.views.plan_table import show_plan

    print_result(Planner(open_workspace(recipe, overrides)).make(), as_json, show_plan)


@app.command()
def fetch(
    recipe: Recipe,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much it is.")] = False,
    update: Annotated[bool, typer.Option("--update", help="Replace files that have changed on their host.")] = False,
    whole_pools: Annotated[
        bool, typer.Option("--whole-pools", help="Also the files that a source's max_tokens will not draw.")
    ] = False,
) -> None:
    """Download the base, data and tasks that a recipe names."""
    from midtrain.commands.fetch import fetch

    if dry_run and update:
        raise MidtrainError("--dry-run replaces nothing, so it does not go with --update. It names what has changed.")
    fetch(open_workspace(recipe, overrides), dry_run, update, whole_pools)


@app.command()
def prepare(
    recipe: Recipe,
    overrides: Overrides = None,
    procs: Annotated[int | None, typer.Option(min=1, max=1024, help="Worker processes. Default: one a core.")] = None,
) -> None:
    """Build the shards."""
    from midtrain.runners.local import prepare_sources

    prepare_sources(open_workspace(recipe, overrides), procs)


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
    """Run what is missing, on this machine or under torchrun."""
    refuse_under_torchrun(procs=procs, rehearse=rehearse)
    if restart and is_under_torchrun() and os.environ["TORCHELASTIC_MAX_RESTARTS"] != "0":
        raise MidtrainError("--restart does not go with torchrun's --max-restarts: each retry would begin anew.")
    if rehearse and (procs or restart or amend):
        raise MidtrainError("A rehearsal starts anew on one rank, so it takes no --procs, --restart or --amend.")
    with choose_ranks(procs) as ranks:
        from midtrain.commands.rehearsal import rehearse as rehearsal
        from midtrain.runners.local import run_recipe

        if rehearse:
            rehearsal.rehearse(open_workspace(recipe, overrides, lenient=True), stages or [])
        else:
            run_recipe(open_workspace(recipe, overrides), stages or [], ranks, restart or [], amend)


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
    from midtrain.commands.submit import submit, write_scripts_only

    if dry_run and (restart or amend):
        raise MidtrainError("--dry-run changes no stage, so it does not go with --restart or --amend.")
    if dry_run:
        write_scripts_only(open_workspace(recipe, overrides), stages or [])
    else:
        submit(open_workspace(recipe, overrides), stages or [], restart or [], amend)


@app.command()
def cancel(recipe: Recipe, overrides: Overrides = None) -> None:
    """End this recipe's Slurm jobs."""
    from midtrain.commands.submit import cancel

    cancel(open_workspace(recipe, overrides))


@app.command(hidden=True)
def job(submission: Path, kind: JobKind, name: str, shares: int = 1) -> None:
    """Run the nodes of one Slurm job. Its script calls this in each task."""
    from midtrain.runners.slurm_job import run_job

    run_job(submission, kind, name, shares)


@app.command(hidden=True)
def job_doctor(submission: Path, kind: JobKind, name: str) -> None:
    """Make the checks of one doctor job. Its script calls this in each task."""
    from midtrain.runners.doctor.job import run_doctor_job

    run_doctor_job(submission, name)


@app.command(hidden=True)
def job_progress(submission: Path, kind: JobKind, name: str) -> None:
    """Report how far the nodes of one Slurm job have come. Its script calls this before each start."""
    from midtrain.runners.slurm_job import report_progress

    report_progress(submission, kind, name)


@app.command(hidden=True)
def job_script(recipe: Recipe, stage: str, overrides: Overrides = None) -> None:
    """Print the path of the script that runs a stage in this allocation. slurm/train.sbatch calls this."""
    from midtrain.commands.submit import script_for_allocation

    print(script_for_allocation(open_workspace(recipe, overrides), stage))


@app.command()
def status(
    recipe: Recipe,
    overrides: Overrides = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until nothing is running or queued.")] = False,
    every: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="How often --follow looks.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Show progress, spikes, checkpoints, scores and verdicts."""
    from midtrain.commands.status import follow_status, show_status

    recipe_arguments = shlex.join([recipe, *(word for override in overrides or () for word in ("--set", override))])
    if follow:
        follow_status(partial(open_workspace, recipe, overrides), recipe_arguments, as_json, every)
    else:
        show_status(open_workspace(recipe, overrides), recipe_arguments, as_json)


@app.command()
def report(recipe: Recipe, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Write report.html from what has run so far, and print which metrics tell arms apart."""
    from midtrain.commands.report import report

    report(open_workspace(recipe, overrides), as_json)


@app.command("eval")
def evaluate(
    recipe: Recipe,
    models: Annotated[
        list[str] | None, typer.Argument(help=f"{MODEL_HELP} Default: the bases and the finished stages.")
    ] = None,
    overrides: Overrides = None,
    procs: Ranks = None,
    on_slurm: Annotated[bool, typer.Option("--submit", help="Queue jobs for the missing scores.")] = False,
    architecture: Architecture = None,
    as_json: AsJson = False,
) -> None:
    """Score models on the recipe's evaluations. It trains nothing."""
    from midtrain.commands.scores.evaluate import evaluate, submit_unscored
    from midtrain.commands.submit import submit_scope
    from midtrain.scoring.request import request_for
    from midtrain.views.loss_table import show_scores

    if on_slurm and procs:
        raise MidtrainError("--submit takes its ranks from the recipe's slurm settings, so it takes no --procs.")
    refuse_under_torchrun(procs=procs, submit=on_slurm)
    with choose_ranks(procs) as ranks:
        request = request_for(open_workspace(recipe, overrides), models or [], architecture)
        if not (on_slurm and submit_unscored(request, submit_scope)):
            print_result(evaluate(request, ranks), as_json, show_scores)


@app.command()
def compare(
    recipe: Recipe,
    first: Annotated[str, typer.Argument(metavar="A", help=f"{MODEL_HELP} Or OTHER_RECIPE:MODEL.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Likewise.")],
    overrides: Overrides = None,
    architecture: Architecture = None,
    as_json: AsJson = False,
) -> None:
    """Show how B's scores differ from A's, with confidence intervals."""
    from midtrain.commands.scores.compare import compare
    from midtrain.views.comparison_table import show_comparison

    workspace = open_workspace(recipe, overrides)
    comparison = compare(workspace, first, second, architecture, partial(open_workspace, overrides=None))
    print_result(comparison, as_json, show_comparison)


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

    print_result(explain(open_workspace(recipe, overrides), stage, step), as_json, show_batch)


@app.command()
def rewind(
    recipe: Recipe,
    stage: str,
    step: Annotated[int, typer.Option(min=0, help="A kept checkpoint, or 0 for the stage's start.")],
    skip_steps: Annotated[
        list[str] | None, typer.Option(metavar="A-B", help="Leave out the batches of these steps. It may be repeated.")
    ] = None,
    with_descendants: Annotated[
        bool, typer.Option("--with-descendants", help="Also move aside what started from the abandoned steps.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Go back to a checkpoint, and move the later steps aside."""
    from midtrain.commands.rewind import rewind

    rewind(open_workspace(recipe, overrides), stage, step, skip_steps or [], with_descendants)


@app.command()
def sources(
    recipe: Recipe,
    overrides: Overrides = None,
    blend: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Print this stage's mix for Megatron's --data-path.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the registry of the prepared sources."""
    from midtrain.commands.sources import show_sources
    from midtrain.views.blend import blend_of, show_blend

    workspace = open_workspace(recipe, overrides)
    if blend is None:
        show_sources(workspace, as_json)
    else:
        show_blend(blend_of(workspace, blend), as_json)


@app.command()
def show(
    recipe: Recipe,
    source: str,
    reason: Annotated[str | None, typer.Argument(help="With --dropped: only those dropped for this reason.")] = None,
    overrides: Overrides = None,
    dropped: Annotated[bool, typer.Option("--dropped", help="Show dropped documents.")] = False,
    held_out: Annotated[bool, typer.Option("--held-out", help="Show held-out documents.")] = False,
    document_id: Annotated[str | None, typer.Option("--id", help="Show the document with this id or dedup id.")] = None,
    count: Annotated[int, typer.Option(min=1, max=100_000, help="How many to sample.")] = 5,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives another sample.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Print documents as the model will read them, or as they were dropped."""
    from midtrain.commands.show import Request, find_documents
    from midtrain.views.documents import show_documents

    request = Request(source, dropped, reason, held_out, document_id, count, seed)
    documents = find_documents(open_workspace(recipe, overrides), request)
    print_result(documents, as_json, partial(show_documents, whole=document_id is not None))


@app.command()
def clean(
    recipe: Recipe,
    overrides: Overrides = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete it.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what no stage or recipe needs any more, with its size."""
    from midtrain.commands.cleaning.clean import clean

    clean(open_workspace(recipe, overrides), yes, as_json)


@app.command()
def proximity(recipe: Recipe, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show how close each prepared source and each mix is to each capability."""
    from midtrain.commands.proximity import measure_proximity, show_proximity

    print_result(measure_proximity(open_workspace(recipe, overrides)), as_json, show_proximity)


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
    use_site_without_recipe()
    from midtrain.checkpoint_io import OutputOptions
    from midtrain.commands.convert import convert

    convert(checkpoint, OutputOptions(out, to, precision, tokenizer, architecture))


@app.command()
def soup(
    checkpoints: list[str],
    out: Out,
    weights: Annotated[
        str | None,
        typer.Option(metavar="W,W,...", help="Or linear_decay, for a constant-rate run's checkpoints. Default: equal."),
    ] = None,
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
    recipe: Annotated[
        str | None, typer.Option(help="A recipe whose models may be named, as STAGE or STAGE@step-N.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Average checkpoints of any format and layout."""
    use_site_without_recipe()
    workspace = open_workspace(recipe, overrides, lenient=True) if recipe else None
    from midtrain.checkpoint_io import OutputOptions
    from midtrain.commands.soup import SoupOptions, soup

    choice = SoupOptions(weights, last, greedy, score, text.replace("\\n", "\n"))
    soup(checkpoints, choice, OutputOptions(out, to, precision, tokenizer, architecture), workspace)


@app.command()
def doctor(
    recipe: Recipe,
    overrides: Overrides = None,
    procs: Ranks = None,
    on_slurm: Annotated[bool, typer.Option("--submit", help="Check the cluster instead, with short jobs.")] = False,
) -> None:
    """Check this installation's kernels, and the base against transformers."""
    if on_slurm and procs:
        raise MidtrainError("--submit takes its ranks from the recipe's slurm settings, so it takes no --procs.")
    refuse_under_torchrun(procs=procs, submit=on_slurm)
    if on_slurm:
        from midtrain.commands.doctor_jobs import submit_doctor_jobs

        submit_doctor_jobs(open_workspace(recipe, overrides))
    else:
        from midtrain.commands.doctor import doctor

        with choose_ranks(procs) as ranks:
            doctor(open_workspace(recipe, overrides), ranks)


def stop(_signum: int, _frame: Any) -> None:
    """The handler of SIGTERM and SIGINT, outside training."""
    raise Stopped("Stopped. Run again to go on.")


def main() -> None:
    """Runs the command line. A mistake ends in one message and status 1, and a stop in status 130."""
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, stop)
    try:
        if is_under_torchrun() and not set(sys.argv[1:2]) & set(TORCHRUN_COMMANDS):
            raise MidtrainError(f"torchrun starts only {', '.join(TORCHRUN_COMMANDS)}. Run other commands without it.")
        app(prog_name="midtrain")
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        sys.exit(130)
    except (MidtrainError, OSError) as error:
        sys.exit(f"Error: {error}")
