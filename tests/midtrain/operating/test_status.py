"""What `status` and the report say of a run under way. One short run is trained, and its logs are written by hand."""

import json
import os
import random
import re
import shutil
import time
from unittest import mock

import pytest

from megatron_ext.curves.eval_rows import add_eval_row
from megatron_ext.curves.rank_times import RankTimes, write_rank_times
from midtrain_common.errors import Stopped
from midtrain_common.locks import hold_lock
from tests.support.corpus import write_jsonl
from tests.support.project import Project

STEPS = 4000
SPIKE = {"step": 30, "loss": 9.0, "excess": 5.0, "skipped": True}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, awkward, pools):
    project = Project(tmp_path_factory.mktemp("stopped"), awkward["olmo3"], pools)
    stage = {"tokens": 128 * STEPS, "save_every": "2 steps", "eval_every": False}
    project.change(sources={name: {"max_epochs": 99} for name in ("web", "math")}, stages={"anneal": stage})
    with pytest.raises(Stopped):
        project.run(stop_after=4)
    return project


@pytest.fixture
def project(stopped, tmp_path):
    copy = Project.__new__(Project)
    vars(copy).update(vars(stopped), folder=tmp_path, work=tmp_path / "work")
    shutil.copytree(stopped.work, copy.work, symlinks=True)
    return copy.change(workdir=str(copy.work))


def log_steps(project, last_step, odd_steps=(), loss=lambda step: 4 - step / 1000, **fields):
    rows = [
        {"step": step, "tokens": 128 * step, "lr": 1e-3, "loss": loss(step), "loss_by_source": {"web": loss(step)}}
        | {"sequences": {"web": 2 * step, "math": 2 * step}, "skipped": False, "tokens_per_second": 64.0, **fields}
        for step in range(1, last_step + 1)
    ]
    write_jsonl(project.stage() / "metrics.jsonl", rows)
    write_jsonl(project.stage() / "spikes.jsonl", odd_steps)


def log_scores(project, step, loss, key="first", capability="skill"):
    scores = {"loss": loss, "bits_per_byte": 1.0, "loss_by_set": {"test": loss}}
    keys = {f"capabilities/{capability}/loss": key}
    row = {"step": step, "tokens": 128 * step, "heldout_loss": {"web": loss + 1}, "keys": keys}
    add_eval_row(project.stage(), row | {"capabilities": {capability: scores}})


def words(text):
    return " ".join(text.split())


def test_a_stopped_stage_shows_all_that_its_user_acts_on(project):
    log_steps(project, 2200, [SPIKE, *({**SPIKE, "step": step, "excess": None} for step in (31, 90))], mfu=0.412)
    for step, loss in ((10, 3.0), (20, 2.5), (30, 2.625)):
        log_scores(project, step, loss)
    write_rank_times(project.stage(), RankTimes(1, 9, ["n1", "n2", "n2"], [1.0, 1.0, 1.5], [0, 0, 0]))
    status = words(project.command("status", "--set", "train.keep_checkpoints=3"))
    recipe = f"{project.path} --set train.keep_checkpoints=3"
    for part in (
        "anneal: stopped, at step 2200 of 4000",
        "1.8000, with a trend of -0.1000 in 100 steps",
        "41.2% MFU, 64 tokens/s slowest rank: 2 on n2, 1.50 times",
        "step 30: the loss reached 9.000, 5.000 above its trend",
        "the last 2,196 steps again",
        "3 of the updates, at steps 30-31, 90",
        "checkpoints anneal@step-2, anneal@step-4",
        f"midtrain explain {recipe} anneal --step 30 midtrain rewind {recipe} anneal --step 4 --skip-steps 29-30",
        "skill loss 30 2.6250 +0.1250 -0.3750 Held-out loss: web 30 3.6250",
        "anneal stopped 2200/4000 1.8000 64 41% 1h 0m",
    ):
        assert part in status
    entry = project.json("status")["stages"]["anneal"]
    assert entry["progress"]["seconds_left"] == 3600 and entry["odd_steps"]["skipped_steps"] == [30, 31, 90]


def test_a_score_is_not_compared_with_one_of_another_evaluation(project):
    log_scores(project, 2, 3.0)
    log_scores(project, 4, 1.0, key="other texts")
    skill, _ = project.json("status")["stages"]["anneal"]["scores"]
    assert (skill["value"], skill["since_previous"], skill["since_first"]) == (1.0, None, None)


def test_a_stage_of_the_release_says_which_steps_were_not_searched(project):
    rng = random.Random(0)
    log_steps(project, 1500, loss=lambda step: 9 if step in (20, 1400) else rng.gauss(3, 0.01))
    (project.stage() / "spikes.jsonl").unlink()
    status = words(project.command("status"))
    assert "step 1400: the loss reached 9.000" in status and "not searched the steps before 501" in status


def test_a_stage_is_running_while_a_process_has_it_and_quiet_when_its_steps_cease(project):
    def state():
        return project.json("status")["stages"]["anneal"]["state"]

    an_hour_ago = (time.time() - 3600,) * 2
    with hold_lock(lock := project.work / ".locks" / "stage-anneal", "anneal", timeout=1):
        os.utime(project.stage() / "metrics.jsonl", an_hour_ago)
        assert state() == "running"
        os.utime(lock, an_hour_ago)
        assert f"anneal has gone quiet: process {os.getpid()} on" in project.command("status")
        # At this speed a step takes four minutes.
        log_steps(project, 5, tokens_per_second=128 / 240)
        os.utime(project.stage() / "metrics.jsonl", an_hour_ago)
        assert state() == "running"
    assert state() == "stopped"


def followed(project, *options):
    """Follows a run whose logs grow at each look, and whose recipe is once caught half edited."""
    recipe = project.path
    written = recipe.read_text()

    def run():
        locks = project.work / ".locks"
        with hold_lock(locks / "workdir", "", timeout=1), hold_lock(locks / "stage-anneal", "", timeout=1):
            yield
            log_steps(project, 35, [SPIKE])
            log_scores(project, 32, 2.0)
            yield
            recipe.write_text("stages: [")
            yield
            recipe.write_text(written)
            log_steps(project, 40, [SPIKE])
            yield
        yield

    next(steps := run())
    with mock.patch("midtrain.views.follow.time.sleep", lambda _: next(steps)):
        return project.command("status", "--follow", *options)


def test_following_prints_each_event_once_and_ends_with_the_run(project):
    lines = re.findall(r"^\d\d:\d\d:\d\d anneal: (.*)", output := followed(project), re.MULTILINE)
    assert [" ".join(line.split()[:4]) for line in lines] == [
        "step 35 of 4000,",
        "a spike at step",
        f"try `midtrain explain {project.path}",
        f"try `midtrain rewind {project.path}",
        "at step 32, skill",
        "at step 32, held-out",
        "skipped 1 of the",
        "step 40 of 4000,",
        "stopped",
    ]
    assert output.endswith("Nothing is running or queued.\n")


def test_following_as_json_prints_a_line_for_each_change(project):
    entries = [json.loads(line) for line in followed(project, "--json").splitlines()]
    states = [(entry["state"], entry["progress"]["step"]) for entry in entries]
    assert states == [("running", 4), ("running", 35), ("running", 40), ("stopped", 40)]


def test_the_report_draws_the_kept_and_the_abandoned_steps(project):
    log_steps(project, 40, [SPIKE], loss=lambda step: 9 if step == 30 else 4)
    for step in (2, 4, 40):
        log_scores(project, step, step, capability="<b>skill")
    project.command("rewind", "anneal", "--step", 2, "--skip-steps", 3)
    project.change(stages={"side": {"from": "anneal@step-2", "tokens": 128, "mix": {"web": 1}}}).command("report")
    page = (project.work / "report.html").read_text()
    text = words(re.sub("<[^>]*>", " ", page))
    assert "step 2 rewind Rewound from step 40 back to step 2, without the data of step 3." in text
    assert "step 2 branch anneal@step-2 is the start of side." in text
    assert "step 30 spike The loss reached 9.000, 5.000 above its trend, at step 30. That was rewound." in text

    def points(title, kind):
        chart = page.partition(f'aria-label="{title}"')[2].partition("</svg>")[0]
        return re.search(f'<polyline {kind}points="([^"]*)"', chart)[1].split()

    abandoned = 'class="abandoned" '
    assert [len(points("Training loss", kind)) for kind in ("", abandoned)] == [2, 39]
    assert [len(points("&lt;b&gt;skill loss", kind)) for kind in ("", abandoned)] == [1, 3]
    assert "<b>skill" not in page
