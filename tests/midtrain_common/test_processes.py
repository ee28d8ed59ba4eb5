"""The process pool, with workers that import nothing heavy."""

import multiprocessing
import os
import signal
import time
from contextlib import closing
from dataclasses import dataclass, field

import pytest

from midtrain_common.errors import MidtrainError
from midtrain_common.processes import ProcessPool, Worker, WorkerDied


@dataclass
class NumberedWorker(Worker):
    index: int

    def set_up(self):
        os.environ["WORKER_INDEX"] = str(self.index)


class NumberedPool(ProcessPool):
    def worker(self, index):
        return NumberedWorker(index)


@dataclass
class Recorder:
    stop_requested: bool = False
    events: list = field(default_factory=list)

    def echo(self, message):
        self.events.append(message)

    def progress(self, done, total, detail):
        self.events.append((done, total))


@dataclass
class ActJob:
    function = f"{__name__}:act"
    actions: tuple
    """What each worker does, by its index."""


def act(job, reporter):
    index = int(os.environ["WORKER_INDEX"])
    match job.actions[index]:
        case "crash":
            raise ValueError("a bug")
        case "refuse late":
            time.sleep(0.2)
            raise MidtrainError("the cause")
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
    reporter.echo(f"from {index}")
    reporter.progress(index, 2, "")
    return index, os.getpid()


def slow_square(number):
    if number < 0:
        raise MidtrainError("negative")
    time.sleep(0.2 if number == 0 else 0)
    return number * number


@pytest.fixture
def pool():
    with closing(NumberedPool(2)) as pool:
        yield pool


def test_only_worker_0_reports_and_workers_are_kept(pool):
    recorder = Recorder()
    index, pid = pool.run(ActJob(("work", "work")), recorder)
    assert index == 0
    assert recorder.events == ["from 0", (0, 2)]
    assert pool.run(ActJob(("work", "work")), recorder) == (0, pid)


def test_the_cause_of_a_failure_is_raised_and_the_pool_recovers(pool):
    with pytest.raises(MidtrainError, match="the cause"):
        pool.run(ActJob(("crash", "refuse late")), Recorder())
    with pytest.raises(RuntimeError, match="ValueError: a bug"):
        pool.run(ActJob(("work", "crash")), Recorder())
    with pytest.raises(WorkerDied, match=r"Rank 1 died with status -9\. The usual cause is too little memory"):
        pool.run(ActJob(("work", "die")), Recorder())


def test_map_keeps_the_order_and_starts_only_the_workers_it_needs(pool):
    assert pool.map(slow_square, [3], Recorder()) == [9]
    assert len(pool.processes) == 1
    recorder = Recorder()
    assert pool.map(slow_square, range(5), recorder) == [0, 1, 4, 9, 16]
    assert recorder.events == [(done, 5) for done in range(1, 6)]
    with pytest.raises(MidtrainError, match="negative"):
        pool.map(slow_square, [0, -1, 2], recorder)
    assert not pool.processes


def test_a_worker_ends_quietly_if_its_parent_dies_with_a_message_unread(monkeypatch):
    monkeypatch.setattr("midtrain_common.processes.PipeReporter", lambda: None)
    monkeypatch.setattr("midtrain_common.processes.die_with_parent", lambda: None)
    parents_end, workers_end = multiprocessing.Pipe()
    workers_end.send("unread")
    parents_end.close()
    assert Worker().serve(workers_end) is None
