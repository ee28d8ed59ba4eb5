"""Commands under torchrun. A node is a torchrun of its own, and all of them meet on the loopback address."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from megatron_ext.checkpoint.stage_folder import recent_metrics, saved_steps
from megatron_ext.launch.torchrun import agree_on_attempt
from midtrain import cli
from tests.support.harness import write_tasks

SECONDS = 600
LONG = {"anneal": {"tokens": 128 * 60, "save_every": "5 steps"}}
LOOPBACK = "127.0.0.1"


@pytest.fixture
def torchrun():
    """Starts `midtrain` under torchrun, and returns the process of each node. None outlives the test."""
    started = []

    def start(project, *arguments, nodes=1, options=()):
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", LOOPBACK, "--master-port", port]
        launcher += ["--nnodes", nodes, "--nproc-per-node", 2 // nodes, *options]
        command = ["-m", "midtrain", arguments[0], project.path, *arguments[1:]]
        for node in range(nodes):
            words = [str(word) for word in [*launcher, "--node-rank", node, *command]]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(subprocess.Popen(words, env=environment, **output))
        return started[-nodes:]

    yield start
    for process in started:
        if process.poll() is None:
            process.terminate()
            process.communicate()


def finish(nodes):
    """Returns each node's exit status and output."""
    outputs = [process.communicate(timeout=SECONDS)[0] for process in nodes]
    return [process.returncode for process in nodes], outputs


def wait_until(nodes, condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert nodes[0].poll() is None, nodes[0].communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def long_run(project):
    return project.change(stages=LONG, sources={name: {"max_epochs": 100} for name in project.documents})


def assert_same_run(project, local):
    assert project.curve() == local.curve()
    assert project.exported() == local.exported()


@pytest.mark.slow
def test_a_run_equals_the_local_one(new_project, torchrun):
    local, launched = new_project(), new_project()
    local.run(ranks=2)
    statuses, (output,) = finish(torchrun(launched, "run"))
    assert statuses == [0] and output.count("The report is") == 1, output
    assert_same_run(launched, local)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("nodes", "signalled"), [(1, 0), (2, 1)], ids=["one node", "the second of two"])
def test_sigterm_to_one_node_saves_and_fails_all_and_the_run_resumes(new_project, torchrun, nodes, signalled):
    local, launched = long_run(new_project()), long_run(new_project())
    local.run(ranks=2)
    running = torchrun(launched, "run", nodes=nodes)
    wait_until(running, lambda: recent_metrics(launched.stage(), None))
    running[signalled].send_signal(signal.SIGTERM)
    statuses, outputs = finish(running)
    step = len(launched.metrics())
    assert all(statuses) and f"with step {step} saved" in outputs[0], outputs
    assert saved_steps(launched.stage())[-1] == step < 60
    statuses, outputs = finish(torchrun(launched, "run", nodes=nodes))
    assert not any(statuses) and f"resuming from step {step}" in outputs[0], outputs
    assert_same_run(launched, local)


@pytest.mark.exhaustive
def test_torchrun_restarts_a_killed_rank_from_the_last_checkpoint(new_project, torchrun):
    local, launched = long_run(new_project()), long_run(new_project())
    local.run(ranks=2)
    running = torchrun(launched, "run", options=["--max-restarts", 1])
    wait_until(running, lambda: saved_steps(launched.stage()))
    max(psutil.Process(running[0].pid).children(), key=lambda rank: rank.environ()["RANK"]).kill()
    statuses, (output,) = finish(running)
    assert statuses == [0] and "resuming from step" in output, output
    assert_same_run(launched, local)


@pytest.mark.exhaustive
def test_a_mistake_is_said_once_and_fails_every_node(project, torchrun):
    statuses, outputs = finish(torchrun(project.change(train={"micro_batch": 4}), "run", nodes=2))
    assert all(statuses) and "".join(outputs).count("does not divide among 2") == 1, outputs


@pytest.mark.exhaustive
def test_tasks_are_scored_on_both_nodes_as_on_one(new_project, torchrun):
    local, launched = new_project(), new_project()
    for project in (local, launched):
        project.change(evals={"skill": {"tasks": write_tasks(project.folder)[:1]}})
    statuses, outputs = finish(torchrun(launched, "eval", "base", "--json", nodes=2))
    assert not any(statuses), outputs
    scores = json.JSONDecoder().raw_decode(outputs[0][outputs[0].index('{\n "base"') :])[0]
    assert scores == launched.json("eval", "base")
    assert scores["base"]["capabilities"] == local.json("eval", "base")["base"]["capabilities"]


def test_restarted_ranks_agree_on_a_new_attempt_even_if_the_last_died_half_met():
    store = dist.HashStore()

    def start(ranks):
        with ThreadPoolExecutor(3) as threads:
            attempts = []
            for rank in ranks:
                attempts.append(threads.submit(agree_on_attempt, store, rank, 3))
                time.sleep(0.05)
            return [attempt.result() for attempt in attempts]

    assert start([0, 1, 2]) == [1, 1, 1]
    assert start([2, 1, 0]) == [2, 2, 2]
    # Rank 0 opened a third, and died before the others came.
    store.add("attempt", 1)
    assert start([2, 1, 0]) == [4, 4, 4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["prepare"], "torchrun starts only run, eval, doctor"),
        (["run", "--procs", "2"], "--procs does not go with torchrun"),
        (["run", "--rehearse"], "--rehearse does not go with torchrun"),
        (["run", "--restart", "anneal"], "each retry would begin anew"),
        (["doctor", "--submit"], "--submit does not go with torchrun"),
    ],
)
def test_what_every_process_would_do_again_is_refused(monkeypatch, arguments, words):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    monkeypatch.setattr(sys, "argv", ["midtrain", *arguments[:1], "quickstart", *arguments[1:]])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match=words):
        cli.main()
