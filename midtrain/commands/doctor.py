"""`midtrain doctor`: checks this installation's kernels, the import of the recipe's bases, and the cluster."""

import shutil
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from data_prep.loader.batch import IGNORE_INDEX, make_batch
from data_prep.read.builtin import python_docs
from evals.measures.base import CROSS_ENTROPY
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.formats.hf_files import pickled_files
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.job_specs import KernelCheckJob, ScoreJob
from megatron_ext.launch.local import RankPool, gpu_count
from midtrain.console import activity, echo
from midtrain.graph import preflight
from midtrain.graph.build import Graph, build_graph
from midtrain.graph.scope import Scope
from midtrain.graph.setups import installed_versions
from midtrain.runners.local import RankChoice, open_pool
from midtrain.runners.slurm_plan import missing_jobs
from midtrain.runners.submission import Submission
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import uses_slurm
from slurm import limits

PACKAGES = ("torch", "megatron-core", "transformers", "transformer-engine", "apex")
SAMPLE_TOKENS = 256
LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 0.02}
"""By precision, how far the base's loss here may be from its loss in transformers."""


def show_installation() -> None:
    versions = installed_versions()
    echo(", ".join(f"{name} {versions.get(name, 'absent')}" for name in PACKAGES) + ".")
    echo(f"{gpu_count()} x {torch.cuda.get_device_name()}." if gpu_count() else "No GPU: ranks run on the CPU.")


def check_kernels(lineage: Lineage, pool: RankPool) -> None:
    """Runs the kernel check once for each distinct architecture and runtime config of the training runs."""
    checked: list[KernelCheckJob] = []
    for run in lineage.workspace.runs.training.values():
        job = KernelCheckJob(lineage.architecture(run.name), run.settings.runtime_config())
        if job not in checked:
            checked.append(job)
            with activity(f"{run.stage}: checking kernels") as reporter:
                echo(f"{run.stage}: {pool.run(job, reporter)}")


def sample_tokens(workspace: Workspace, name: str) -> np.ndarray:
    """The ids, of shape [length], of a short English text that fits the base of this name."""
    tokenizer = workspace.tokenizer
    text = "\n".join(document["text"] for document in islice(python_docs(), 5))
    length = min(SAMPLE_TOKENS, workspace.base_named(name).architecture.max_length)
    tokens = np.array(tokenizer.encode_documents([text])[0][:length])
    # A run of unknown tokens would hide a wrong import, so varied ids take their place.
    varied = np.arange(len(tokens)) * 37 % tokenizer.size
    return np.where(tokens == tokenizer.codec.unknown, varied, tokens)


def transformers_loss(folder: Path, tokens: np.ndarray, precision: str) -> float:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32 if precision == "fp32" else torch.bfloat16)
    input_ids = torch.from_numpy(tokens)[None]
    with torch.no_grad():
        return float(model(input_ids, labels=input_ids).loss)


def megatron_loss(workspace: Workspace, name: str, tokens: np.ndarray, pool: RankPool) -> float:
    runtime = workspace.recipe.train.for_scoring()
    row = make_batch([tokens], len(tokens) * runtime.parallel.sequence_shards)
    with activity(f"{name}: scoring") as reporter:
        (scores,) = pool.run(ScoreJob(workspace.base_named(name), runtime, [row]), reporter)
    return float(scores[CROSS_ENTROPY].sum() / (row.labels != IGNORE_INDEX).sum())


def compare_with_transformers(workspace: Workspace, name: str, tokens: np.ndarray, loss: float) -> None:
    """Refuses a base whose loss on `tokens` in transformers is not `loss`."""
    base = workspace.base_named(name)
    precision = workspace.recipe.train.for_scoring().precision
    with activity(f"{name}: scoring in transformers"), tempfile.TemporaryDirectory(dir=workspace.root) as tmp_dir:
        folder = base.path
        # transformers is given no pickle.
        if base.kind != "hf" or pickled_files(base.path):
            folder = Path(tmp_dir, "model")
            export(open_reader(base), folder, precision, None, {})
        reference_loss = transformers_loss(folder, tokens, precision)
    losses = f"a loss of {loss:.5f} here and {reference_loss:.5f} in transformers, on {len(tokens)} tokens"
    tolerance = LOSS_TOLERANCES[precision]
    # Written so that a NaN fails.
    if not abs(loss - reference_loss) <= tolerance:
        raise MidtrainError(f"{name}: it has {losses}. They should agree within {tolerance}.")
    echo(f"{name}: it has {losses}.")


def check_bases(scope: Scope, pool: RankPool) -> None:
    """Scores a sample in Megatron and in transformers with each trained base that a run starts from."""
    workspace = scope.workspace
    origins = {origin.name for run in scope.runs for origin in run.origins}
    samples = {
        name: sample_tokens(workspace, name)
        for name in workspace.runs.bases
        if name in origins and workspace.base_named(name).kind != "random"
    }
    losses = {}
    for name, tokens in samples.items():
        echo(f"{name}: its weights have the identity {workspace.base_identity(name)}.")
        losses[name] = megatron_loss(workspace, name, tokens, pool)
    # transformers needs the memory that the ranks hold.
    pool.close()
    for name, tokens in samples.items():
        compare_with_transformers(workspace, name, tokens, losses[name])


def check_cluster(graph: Graph) -> None:
    """Asks Slurm whether it would take each job that is still to run, and queues none."""
    jobs = missing_jobs(graph, {}, limits.largest_array(), lambda _node: None)
    submission = Submission.new(graph.scope.workspace, "-doctor")
    try:
        kinds = limits.check_requests(submission.write(graph.scope, jobs))
    finally:
        shutil.rmtree(submission.folder, ignore_errors=True)
    echo(f"slurm: the cluster accepts each of the {kinds} kinds of job still to run.")


def doctor(workspace: Workspace, ranks: RankChoice) -> None:
    show_installation()
    if uses_slurm(workspace.recipe):
        echo("These checks run on this machine. `midtrain doctor --submit` checks the cluster's nodes and container.")
    checks_cluster = uses_slurm(workspace.recipe) and shutil.which("sbatch") is not None
    scope = Scope(workspace, workspace.runs.needed_for([]), offline=not checks_cluster)
    if not scope.runs:
        raise MidtrainError("stages: the recipe has none, so there is no model to check.")
    graph = build_graph(scope)
    with workspace.locked(shared=True):
        if workspace.recipe.tokenizer.train:
            workspace.train_tokenizer()
        # An offline scope forgives absent sources, which no kernel needs. The tokenizer must be here.
        _ = workspace.tokenizer
        with closing(open_pool(graph, ranks)) as pool:
            preflight.check_recipe(scope, graph)
            preflight.check_local_ranks(graph, pool.count)
            check_kernels(scope.lineage, pool)
            check_bases(scope, pool)
        if checks_cluster:
            check_cluster(graph)
        elif uses_slurm(workspace.recipe):
            echo("slurm: there is no sbatch here, so the cluster is not checked.")
    echo("All checks passed.")
