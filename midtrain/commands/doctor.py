"""`doctor`: checks this installation's kernels, and the import of the recipe's own base."""

import shutil
import tempfile
from contextlib import closing
from importlib import metadata
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from data_prep.loader.batch import IGNORE_INDEX, make_batch
from data_prep.read.builtin import python_docs
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.reader import open_weights
from megatron_ext.job_specs import KernelCheckJob, ScoreJob
from megatron_ext.launch.local import WorkerPool, gpu_count
from midtrain.commands.run import check_before_data, default_ranks
from midtrain.commands.submit import check_cluster
from midtrain.console import activity, echo
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import BASE, TrainRun
from recipes.loading.loader import uses_slurm

PACKAGES = ("torch", "megatron-core", "transformers", "transformer-engine", "apex")
SAMPLE_TOKENS = 256
LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 0.02}


def show_installation() -> None:
    installed = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
    echo(", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES) + ".")
    echo(f"{gpu_count()} x {torch.cuda.get_device_name()}." if gpu_count() else "No GPU: ranks run on the CPU.")


def check_kernels(lineage: Lineage, ranks: WorkerPool) -> None:
    checked: list[KernelCheckJob] = []
    for step in lineage.steps.values():
        if isinstance(step, TrainRun):
            execution = step.settings.execution()
            if (job := KernelCheckJob(lineage.architecture(step.name), execution)) not in checked:
                checked.append(job)
                with activity(f"{step.stage}: checking kernels") as shown:
                    echo(f"{step.stage}: {ranks.run(job, shown)}")


def transformers_loss(folder: Path, tokens: np.ndarray, precision: str) -> float:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32 if precision == "fp32" else torch.bfloat16)
    ids = torch.from_numpy(tokens)[None]
    with torch.no_grad():
        return float(model(ids, labels=ids).loss)


def check_base(workspace: Workspace, ranks: WorkerPool) -> None:
    base, execution = workspace.base, workspace.recipe.train.for_scoring()
    text = "\n".join(document["text"] for document in islice(python_docs(), 5))
    length = min(SAMPLE_TOKENS, base.architecture.max_length)
    tokens = np.array(workspace.tokenizer.encode_documents([text])[0][:length])
    # A run of unknown tokens would hide a wrong import, so other ids stand in for them.
    tokens = np.where(
        tokens == workspace.tokenizer.codec.unknown, np.arange(len(tokens)) * 37 % workspace.tokenizer.size, tokens
    )
    row = make_batch([tokens], length * execution.parallel.sequence_shards, 0)
    with activity("base: scoring") as shown, tempfile.TemporaryDirectory(dir=workspace.root) as scratch:
        ours = ranks.run(ScoreJob(base, execution, [row]), shown)[0][0].sum() / (row.labels != IGNORE_INDEX).sum()
        ranks.close()
        if base.kind != "hf":
            export(open_weights(base), Path(scratch, "hf"), execution.precision, None, {})
        theirs = transformers_loss(base.path if base.kind == "hf" else Path(scratch, "hf"), tokens, execution.precision)
    figures = f"a loss of {ours:.5f} here and {theirs:.5f} in transformers, on {len(tokens)} tokens"
    if not abs(ours - theirs) <= LOSS_TOLERANCES[execution.precision]:
        raise MidtrainError(f"base: it has {figures}. They should agree within {LOSS_TOLERANCES[execution.precision]}.")
    echo(f"base: it has {figures}.")


def doctor(workspace: Workspace, processes: int | None) -> None:
    show_installation()
    steps, lineage = workspace.steps.needed_for([]), Lineage(workspace)
    if not steps:
        raise MidtrainError("stages: the recipe has none, so there is no model to check.")
    with workspace.locked(shared=True), closing(WorkerPool(processes or default_ranks(workspace, steps))) as ranks:
        check_before_data(lineage, steps, ranks)
        check_kernels(lineage, ranks)
        if workspace.base.kind != "random":
            echo(f"base: its weights have the identity {workspace.base_identity(BASE)}.")
            check_base(workspace, ranks)
    if uses_slurm(workspace.recipe):
        if shutil.which("sbatch"):
            with workspace.locked(shared=True, builds=False):
                check_cluster(workspace)
        else:
            echo("slurm: there is no sbatch here, so the cluster is not checked.")
    echo("All checks passed.")
