"""Weights & Biases, which is a closed port of this machine here."""

import shutil
import socket
from types import SimpleNamespace

import pytest

from megatron_ext.curves.dashboards import add_task_scores
from megatron_ext.training.callbacks import WandbLogger, training_run_id
from midtrain_common.files import digest
from recipes.schema.training import Wandb


@pytest.fixture
def job(tmp_path):
    (folder := tmp_path / "anneal").mkdir()
    return SimpleNamespace(name="anneal", folder=folder, record={"ancestors": ["base"]})


def test_a_resumed_stage_keeps_its_run_and_a_restarted_one_gets_another(job):
    first = training_run_id(job, 0)
    assert training_run_id(job, 0) == training_run_id(job, 5) == first
    shutil.rmtree(job.folder)
    assert training_run_id(job, 0) != first
    shutil.rmtree(job.folder)
    # A stage that the first release began.
    assert training_run_id(job, 5) == digest([str(job.folder), ["base"]])


@pytest.mark.slow
def test_steps_are_kept_while_the_service_is_down(job, tmp_path, monkeypatch):
    import wandb

    notes = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {"BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "API_KEY": "0" * 40, "MODE": "online"}
        settings |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path))
        for name, value in (settings | {"INIT_TIMEOUT": "3", "ERROR_REPORTING": "false"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        logger = WandbLogger(job, Wandb(project="test"), 0, SimpleNamespace(echo=notes.append))
        logger.on_step({"step": 1, "loss_by_source": {"web": 2.0}})
        row = {"step": 1, "tokens": 8, "heldout_loss": {}, "capabilities": {}, "keys": {}}
        logger.on_eval(row | {"heldout_loss": {"web": 2.5}})
        logger.on_close()
        wandb.teardown()
        monkeypatch.setenv("WANDB_MODE", "offline")
        task_row = row | {"capabilities": {"math": {"tasks": {"sums": 0.5}}}}
        add_task_scores(job.folder, job.name, Wandb(project="test"), task_row, notes.append)
        wandb.teardown()
    training, tasks = (
        next(job.folder.glob(f"wandb/offline-*/run-{(job.folder / 'wandb' / name).read_text()}.wandb")).read_bytes()
        for name in ("run-id", "tasks-run-id")
    )
    assert b"loss_by_source/web" in training and b"heldout_loss/web" in training
    assert b"capabilities/math/tasks/sums" in tasks and len(notes) == 1 and "wandb sync" in notes[0]
