"""Gates, outdated decisions, the scores in cards and a local `notify`, on copies of one trained workdir."""

import json
import math
import re
import shutil

import numpy as np
import pytest
from scipy import stats

from megatron_ext.checkpoint.record import find_damage
from midtrain.cli import open_workspace
from midtrain.commands.rehearsal.miniature import miniature_recipe
from midtrain.experiments.gates import gate_states
from midtrain.experiments.saved import outdated_decisions, read_decisions
from midtrain.graph.nodes.train import ExportNode
from midtrain.runners.queued_gates import gates_unknown_to_jobs
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.lineage import Lineage
from midtrain_common.errors import Diverged, MidtrainError, Stopped
from midtrain_common.files import read_json, write_json
from recipes.loading.loader import notify_settings, parse_recipe
from slurm.journal import Journal
from slurm.queue import QueuedJob
from tests.slurm.test_scripts import scripts
from tests.support.corpus import write_documents
from tests.support.project import Project

LATER = {"from": "mean", "tokens": 128, "mix": {"web": 1}}
UNREACHABLE = {"scores": {"heldout": "web", "max": 0}}


def told(project):
    path = project.folder / "told.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.is_file() else []


def kinds_told(project):
    return [(event["event"], event["stage"]) for event in told(project)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, awkward, pools):
    """Two seeds, their soup, and a stage from that."""
    project = Project(tmp_path_factory.mktemp("gated"), awkward["olmo3"], pools)
    # Of one length, so that the textbook's interval applies.
    documents = np.random.default_rng(0).integers(1, 900, (6, 12)).tolist()
    texts = write_documents(project.folder / "test.jsonl", documents)
    evals = {"skill": {"loss": [{"files": str(texts)}, "math"]}, "general": {"loss": "web", "guard": {"tolerance": 9}}}
    stages = {"anneal": {"tokens": 128, "seeds": [1, 2]}, "mean": {"soup": "anneal"}, "long": LATER}
    project.change(sources={"code": None}, evals=evals, stages=stages, data={"holdout_tokens": 100})
    # A single step would otherwise have a rate of zero, and all models the same scores.
    project.change(train={"lr": {"decay": "constant"}})
    project.change(notify=f"cat >>{project.folder}/told.jsonl # ${{UNSET_HOOK}} canary").run()
    return project


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("slurm.queue.answers", lambda: False)
    monkeypatch.setattr("slurm.queue.queued", lambda _: {})
    copy = Project.__new__(Project)
    vars(copy).update(vars(finished), folder=tmp_path, work=tmp_path / "work")
    shutil.copytree(finished.work, copy.work, symlinks=True)
    return copy.change(workdir=str(copy.work), notify=f"cat >>{tmp_path}/told.jsonl")


def scores_of(project):
    return ScoreStore(Lineage(open_workspace(str(project.path), [])))


def with_gate(project, gate):
    return project.change(stages={"mean": {"gate": None}}).change(stages={"mean": {"gate": gate}})


def summary(project, name):
    return read_json(project.stage(name) / "evals.json")


def test_each_kind_of_limit_passes_just_up_to_the_stored_figure(project):
    before, after = summary(project, "base"), summary(project, "mean")
    subjects = [
        ({"heldout": "web"}, lambda scores: scores["heldout_loss"]["web"]),
        ({"capability": "skill"}, lambda scores: scores["capabilities"]["skill"]["loss"]),
        (
            {"capability": "skill", "measure": "test"},
            lambda scores: scores["capabilities"]["skill"]["sets"]["test"]["loss"],
        ),
    ]
    assert all(abs(read(before) - read(after)) > 1e-5 for _, read in subjects)
    thresholds = []
    for subject, read in subjects:
        limits = {"min": (read(after), -1), "max": (read(after), 1), "min_gain": (read(before) - read(after), -1)}
        for key, (value, easier) in limits.items():
            thresholds += [subject | {key: value + easier * 1e-6}, subject | {key: value - easier * 1e-6}]
    gate = gate_states(scores_of(with_gate(project, {"scores": thresholds})))["mean"]
    assert [check.holds for check in gate.checks] == [True, False] * 9
    assert (gate.state, gate.held_back) == ("failed", ["long"])


@pytest.mark.parametrize(("loss", "passes"), [(0.5, True), (1.5, False), (math.nan, False), (-math.inf, False)])
def test_a_guard_or_a_tolerance_fails_on_a_rise_and_on_what_is_no_number(project, loss, passes):
    """`loss` is put on top of the base's, for each held-out document."""
    paths = [
        project.stage(name) / summary(project, name)["capabilities"]["general"]["sets"]["web"]["file"]
        for name in ("base", "mean")
    ]
    write_json(paths[1], read_json(paths[1]) | {"items": [item + loss for item in read_json(paths[0])["items"]]})
    project.change(evals={"general": {"guard": {"tolerance": 1}}})
    with_gate(project, {"guards": True, "scores": {"heldout": "web", "tolerance": 1}})
    assert [check.holds for check in gate_states(scores_of(project))["mean"].checks] == [passes, passes]


@pytest.mark.parametrize(
    ("gate", "words"),
    [
        ({"guards": "skill"}, "no capability 'skill' has a guard"),
        ({"scores": {"capability": "skil", "min": 0}}, "Did you mean 'skill'"),
        ({"scores": {"capability": "skill", "metric": "score", "min": 0}}, "has no metric 'score'"),
        ({"scores": {"capability": "skill", "measure": "tset", "min": 0}}, "has no measure 'tset'"),
        ({"scores": {"heldout": "webb", "max": 1}}, "Did you mean 'web'"),
        ({"scores": {"heldout": "web"}}, "give 'min', 'max'"),
        ({"guards": False}, "give 'guards'"),
    ],
)
def test_plan_refuses_a_gate_that_names_nothing(project, gate, words):
    with pytest.raises(MidtrainError, match=f"stages.mean.gate.*{words}"):
        with_gate(project, gate).command("plan")


def test_a_late_gate_stops_what_has_begun_says_so_and_is_told_once(project):
    with_gate(project, UNREACHABLE).change(stages={"last": LATER | {"from": "long"}})
    (project.work / "report.html").unlink()
    for _ in range(2):
        with pytest.raises(
            MidtrainError, match=r"must be at most 0\. That holds back 'long', 'last'\. 'long' had already"
        ):
            project.run()
    assert not project.stage("last").exists() and (project.work / "report.html").is_file()
    assert not read_json(project.stage("mean") / "gate.json")["passed"]
    assert "'mean' did not pass its gate" in project.command("status")
    assert kinds_told(project) == [("gate_failed", "mean")]


def test_submit_queues_nothing_behind_a_failed_gate_and_forgets_a_mended_one(project, monkeypatch):
    monkeypatch.setattr("slurm.limits.largest_array", lambda: None)
    monkeypatch.setattr("slurm.limits.most_elements", lambda: None)
    with_gate(project, UNREACHABLE).change(stages={"last": LATER | {"from": "long"}})
    with pytest.raises(MidtrainError, match="did not pass its gate"):
        project.command("submit")
    assert not list(project.work.glob("slurm/*/*.sbatch"))

    journal = Journal(project.work)
    journal.begin("score-mean")
    for suffix in ("failure", "held"):
        (journal.folder_of("score-mean") / f"7.{suffix}").write_text("'mean' did not pass its gate")
    with_gate(project, {"guards": True}).change(stages={"last": None})
    assert "every step is done" in project.command("submit") and not journal.latest("score-mean")


def test_queued_jobs_that_do_not_know_a_gate_are_named(project):
    project.change(stages={"next": LATER | {"gate": {"guards": True}}, "last": LATER | {"from": "next"}})
    written = scripts(project.change(slurm={"doctor": False}))
    queued = {name: QueuedJob(name, "PENDING", "", "", script) for name, script in written.items()}

    def messages():
        return gates_unknown_to_jobs(open_workspace(str(project.path), []), queued)

    assert messages() == []
    project.change(evals={"general": {"guard": {"tolerance": 1}}})
    (message,) = messages()
    assert set(re.search("`scancel (.*?)`", message)[1].split()) == {
        "score-next",
        "train-last",
        "export-last",
        "score-last",
    }


def test_a_decision_stays_in_view_as_outdated_until_it_is_drawn_anew(project):
    def shown():
        scores = scores_of(project)
        return read_decisions(scores.workspace).guards, outdated_decisions(scores)

    guards, outdated = shown()
    assert "mean" in guards and not outdated
    with_gate(project, {"guards": True}).change(evals={"new": {"loss": "math", "limit": 1}})
    for _ in range(2):
        assert shown() == (guards, dict.fromkeys(guards, "evals.new was added after it was drawn."))
        gate = gate_states(scores_of(project))["mean"]
        assert gate.state == "waiting" and "'long' has already begun" in gate.message
        project.command("report")
    assert not list(project.work.glob("stages/*/guards.json"))
    project.run()
    assert shown() == (guards, {}) and not list(project.work.glob("stages/*/*.outdated.json"))


def test_a_card_has_the_scores_with_intervals_and_follows_them(project):
    def items(name):
        file = summary(project, name)["capabilities"]["skill"]["sets"]["test"]["file"]
        return np.array(read_json(project.stage(name) / file)["items"])

    def cell(values, sign=""):
        low, high = stats.ttest_1samp(values, 0).confidence_interval()
        return f"{values.mean():{sign}.4f} ± {(high - low) / 2:.4f}"

    card = project.stage("long") / "hf/README.md"
    after, before = items("long"), items("mean")
    row = f"| skill loss: test | lower | {cell(after)} | {cell(before)} | {cell(after - before, '+')} |"
    assert row in card.read_text()
    card.write_text(f"My own words.\n{card.read_text()}")
    (own := project.stage("mean") / "hf/README.md").write_text("My own card.")
    assert "Nothing to do" in project.change(evals={"general": None}).run()
    text = card.read_text()
    assert text.startswith("My own words.") and row in text and "general loss" not in text
    assert own.read_text() == "My own card."
    assert not find_damage(card.parent) and "changed" not in project.command("status")


def test_each_stage_is_told_once_and_no_file_has_the_command(finished, project):
    assert kinds_told(finished) == [("finished", "anneal"), ("finished", "mean"), ("finished", "long")]
    files = [path for path in finished.work.rglob("*") if path.is_file()]
    assert not [path for path in files if b"canary" in path.read_bytes()]
    project.run()
    assert told(project) == []


def test_a_stage_is_told_though_a_kill_comes_just_after_its_export(project, monkeypatch):
    def export_and_die(node, context, real=ExportNode.run):
        real(node, context)
        raise Stopped

    project.change(stages={"last": LATER})
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(ExportNode, "run", export_and_die)
        project.run()
    assert told(project) == []
    project.run()
    project.run()
    assert kinds_told(project) == [("finished", "last")]


def test_a_broken_guard_is_told_once(project):
    path = project.stage("long") / summary(project, "long")["capabilities"]["general"]["sets"]["web"]["file"]
    write_json(path, read_json(path) | {"items": [item + 20 for item in read_json(path)["items"]]})
    project.run()
    project.change(evals={"general": {"guard": {"tolerance": 8}}}).run()
    assert kinds_told(project) == [("guard_broken", "long")] and "general loss" in told(project)[0]["text"]


@pytest.mark.parametrize(("error", "kind"), [(MidtrainError, "failed"), (Diverged, "diverged")])
def test_a_failure_is_told_once_as_text(project, monkeypatch, error, kind):
    cause = f'"$(touch {project.folder}/ran)" \\ `x` é\nsecond line'

    def fail(*_):
        raise error(cause)

    monkeypatch.setattr("midtrain.graph.nodes.train.TrainNode.run", fail)
    project.change(stages={"last": LATER})
    for _ in range(2):
        with pytest.raises(error):
            project.run()
    assert kinds_told(project) == [(kind, "last")] and told(project)[0]["text"].endswith(cause)
    assert not (project.folder / "ran").exists()


def test_a_site_names_the_command_unless_the_recipe_does_and_a_rehearsal_has_none(project, monkeypatch, tmp_path):
    (site := tmp_path / "site.yaml").write_text("notify: {run: 'echo ${HOOK}', events: failed}")
    monkeypatch.setenv("MIDTRAIN_SITE", str(site))
    workspace = open_workspace(str(with_gate(project, UNREACHABLE).path), [])
    assert notify_settings(workspace.recipe).run.startswith("cat")
    miniature = parse_recipe(miniature_recipe(workspace, tmp_path / "small"))
    assert notify_settings(miniature) is None and miniature.stages["mean"].gate.scores[0].max is None
    of_site = notify_settings(parse_recipe(project.change(notify=None).recipe))
    assert (of_site.run, of_site.events) == ("echo ${HOOK}", ["failed"])


def test_a_submission_keeps_the_command_in_one_private_file(project):
    folder = scripts(project.change(stages={"last": LATER}, notify="true canary"))["train-last"].parent
    holders = [path for path in folder.glob("*.*") if b"canary" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o777) for path in holders] == [("notify.env", 0o600)]
