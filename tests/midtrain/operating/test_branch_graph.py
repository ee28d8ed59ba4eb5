"""What a branch from a checkpoint makes of the graph and the queue, on stage folders that are written by hand."""

from collections import Counter

import pytest

from data_prep.loader.mixture import Mixture
from megatron_ext.checkpoint.needed_steps import read_needed_steps
from midtrain.commands.rehearsal.miniature import scaled_stages
from midtrain.commands.rehearsal.scale import Scale
from midtrain.graph.build import build_graph
from midtrain.graph.names import KEEP
from midtrain.graph.node import RunContext
from midtrain.graph.nodes.train import TrainNode
from midtrain.graph.scope import Scope
from midtrain.runners.slurm_plan import missing_jobs
from midtrain.runners.submission import Submission
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.run_graph import RunGraph
from recipes.loading.loader import merge, parse_recipe

MODEL = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}


class Workdir:
    """A stage of 100 steps, and a branch from its step 60."""

    def __init__(self, folder):
        (folder / "web.jsonl").write_text('{"text": "a"}\n')
        self.root = folder / "work"
        self.written = {
            "workdir": str(self.root),
            "base": {"init": MODEL | {"num_attention_heads": 2, "vocab_size": 300}},
            "tokenizer": {"train": "web", "vocab": 300},
            "sources": {"web": {"files": str(folder / "web.jsonl")}},
            "train": {"seq_len": 8, "batch_tokens": 64, "lr": {"peak": 1e-3, "warmup": 0}},
            "slurm": {"nodes": 1, "gpus_per_node": 1},
            "stages": {
                "main": {"tokens": 6400, "mix": {"web": 1}},
                "decay": {"from": "main@step-60", "tokens": 640, "mix": {"web": 1}},
            },
        }

    def change(self, **stages):
        self.written = merge(self.written, {"stages": stages})
        return self

    def save(self, *steps, name="main"):
        for step in steps:
            (self.root / "stages" / name / "checkpoints" / f"step-{step}").mkdir(parents=True)

    def finish(self):
        (self.root / "stages" / "main" / "hf").mkdir(parents=True)

    def runs(self):
        return RunGraph(parse_recipe(self.written))

    def graph(self, *stages):
        return build_graph(Scope.for_stages(Workspace(parse_recipe(self.written)), stages, offline=True))

    def jobs(self, *stages, queued=()):
        """The new jobs that work on a stage's model, each with those of that kind that it waits for."""

        def is_shown(name):
            return name.startswith(("train-", "export-", "score-")) and name != "score-base"

        jobs = missing_jobs(self.graph(*stages), queued, None, lambda _node: None)
        return {job.name: list(filter(is_shown, job.after)) for job in jobs if is_shown(job.name)}

    def mark(self):
        graph = self.graph()
        graph[KEEP].run(RunContext(graph.nodes))
        return read_needed_steps(self.root / "needed" / "main")


BRANCH_ALONE = {"train-decay": [], "export-decay": ["train-decay"], "score-decay": ["export-decay"]}


@pytest.fixture
def work(tmp_path):
    return Workdir(tmp_path)


@pytest.mark.parametrize(
    ("reference", "models"),
    [
        ("seeded@step-7", ["seeded-seed1@step-7", "seeded-seed2@step-7"]),
        ("seeded-seed2@step-7", ["seeded-seed2@step-7"]),
        ("main@25%", ["main@step-25"]),
        ("main@100%", ["main"]),
        ("main@step-100", ["main@step-100"]),
        ("both@step-0", ["both"]),
        ("trial-b@step-3", ["trial-b@step-3"]),
        ("base", ["base"]),
    ],
)
def test_a_checkpoint_is_found_by_the_name_that_tables_print(work, reference, models):
    work.written["evals"] = {"general": {"loss": "web"}}
    work.change(
        seeded={"tokens": 640, "mix": {"web": 1}, "seeds": [1, 2]},
        both={"soup": ["main@step-10", "seeded@step-5"]},
        trial={"tokens": 640, "integration": {"mixes": {"a": {"web": 1}, "b": {"web": 1}}}},
    )
    assert list(map(str, work.runs().resolve(reference))) == models


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"from": "main@step-101"}, "'main' ends at step 100"),
        ({"from": "main@step-0"}, "Start from 'base'"),
        ({"from": "main@60"}, "such as step-60"),
        ({"from": "base@step-3"}, "is a base"),
    ],
)
def test_a_step_that_no_run_takes_is_refused(work, stage, words):
    with pytest.raises(MidtrainError, match=words):
        work.change(decay=stage).runs()


def test_a_soup_does_not_take_the_end_under_two_names(work):
    with pytest.raises(MidtrainError, match="each once"):
        work.change(both={"soup": ["main", "main@step-100"]}).runs()


@pytest.mark.parametrize("queued", [(), ("train-main", "export-main", "score-main")])
def test_a_branch_from_a_kept_step_waits_for_nothing_of_its_parent(work, queued):
    work.change(main={"gate": {"short_loss": 0.1}}).save(60, 70)
    assert work.jobs("decay", queued=queued) == BRANCH_ALONE


def test_with_the_whole_recipe_it_runs_beside_its_parent(work):
    work.save(60, 70)
    jobs = work.jobs()
    assert jobs["train-main"] == [] and jobs["train-decay"] == []


def test_a_diverged_parent_gets_no_job_and_its_kept_steps_still_branch(work, monkeypatch):
    monkeypatch.setattr(TrainNode, "unanswered_divergence", lambda node: node.run_name == "main" or None)
    work.written["evals"] = {"agents": {"commands": [{"name": "bench", "run": ["true", "{model}"]}]}}
    late = {"from": "main@step-80", "tokens": 64, "mix": {"web": 1}}
    work.change(main={"tasks_every": "30 steps"}, late=late, both={"soup": ["main", "decay"]}).save(60, 70)
    assert work.jobs() == BRANCH_ALONE
    assert not {"tasks-main", "soup-both"} & {job.name for job in missing_jobs(work.graph(), (), None, lambda _: None)}
    assert work.jobs("late") == {}


def test_a_parent_is_trained_only_as_far_as_the_last_branch(work):
    work.change(early={"from": "main@step-20", "tokens": 64, "mix": {"web": 1}}, late={"soup": ["main", "decay"]})
    work.save(20, 30)
    jobs = work.jobs("decay", "early")
    assert [name for name in jobs if "main" in name] == ["train-main@step-60"]
    assert (jobs["train-decay"], jobs["train-early"]) == (["train-main@step-60"], [])
    assert work.jobs("late")["train-decay"] == ["train-main"]


@pytest.mark.parametrize(
    ("stage", "queued", "job", "after"),
    [
        ("decay", "train-main", "train-decay", "train-main"),
        ("decay", "train-main@step-80", "train-decay", "train-main@step-80"),
        ("decay", "train-main@step-40", "train-main@step-60", "train-main@step-40"),
        ("main", "train-main@step-60", "train-main", "train-main@step-60"),
    ],
)
def test_one_job_at_a_time_trains_the_parent(work, stage, queued, job, after):
    jobs = work.jobs(stage, queued=[queued])
    assert jobs[job] == [after]
    assert [name for name in jobs if name.startswith("train-main")] == ([job] if "main" in job else [])


def test_a_gate_holds_a_branch_from_the_middle_if_the_parent_gets_to_its_end(work):
    work.change(main={"gate": {"short_loss": 0.1}}).save(60, 70)
    assert "gate-main" in work.graph()["train-decay"].needs
    assert "gate-main" not in work.graph("decay")
    work.finish()
    assert "gate-main" in work.graph("decay")["train-decay"].needs


def test_a_job_builds_the_graph_that_was_submitted(work):
    scope = work.graph("decay").scope
    submission = Submission.new(scope.workspace)
    submission.folder.mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shutil.copytree", lambda *_, **__: None)
        submission.write(scope, [])
    jobs = submission.graph("ranks").nodes_by_job()
    assert "train-main@step-60" in jobs and "train-main" not in jobs


def test_a_step_that_was_passed_is_refused_with_those_that_are_kept(work):
    work.save(50, 70)
    with pytest.raises(MidtrainError, match=r"needs step 60 .* keeps main@step-50 \(50%\), main@step-70 \(70%\)"):
        work.graph()["train-decay"].check_origins()


def test_a_step_that_was_passed_unsaved_is_lost_only_to_a_running_job(work):
    work.save(50)
    (work.root / "stages" / "main" / "metrics.jsonl").write_text('{"step": 65}\n')
    assert work.mark() == {60}
    with work.graph().scope.workspace.claim("stage-main"):
        with pytest.raises(MidtrainError, match=r"has passed it. It keeps main@step-50"):
            work.graph()["train-decay"].check_origins()
        assert work.change(decay={"from": "main@step-66"}).mark() == {66}


def test_marks_follow_the_recipe_until_the_branch_has_started(work):
    assert work.mark() == {60}
    assert work.change(decay={"from": "main@step-70"}).mark() == {70}
    work.save(1, name="decay")
    assert work.change(decay={"from": "main@step-80"}).mark() == {70, 80}
    del work.written["stages"]["decay"]
    assert work.mark() == {70, 80}


def sequences_by_step(run):
    """How many sequences each source has given after each of the run's steps, from step 0 on."""
    batch = run.settings.batch_sequences
    mixture = Mixture({0: run.settings.mix}, run.last_step * batch)
    return [Counter(mixture.counts(step * batch)) for step in range(run.last_step + 1)]


@pytest.mark.parametrize("start", [10, 20, 35, 70])
def test_a_sweeps_branches_follow_the_rest_of_a_moving_mix(work, start):
    work.written["sources"] |= dict.fromkeys(("math", "code"), work.written["sources"]["web"])
    work.written["evals"] = {"code": {"loss": "code"}}
    work.written["stages"]["main"]["mix"] = {
        "20%": {"web": 1},
        "50%": {"web": 1, "math": 1, "hold": True},
        "80%": {"math": 1},
    }
    sweep = {"data": "code", "starts": [f"step-{start}"], "shares": ["25%"]}
    runs = work.change(timing={"from": "main", "sweep": sweep}).runs().training
    parent = sequences_by_step(runs["main"])
    for name, share in (("timing-control", 0), (f"timing-code-step{start}-share25", 0.25)):
        assert (str(runs[name].parent), runs[name].last_step) == (f"main@step-{start}", 100 - start)
        for step, counts in enumerate(sequences_by_step(runs[name])):
            rest = {source: parent[start + step][source] - parent[start][source] for source in ("web", "math")}
            expected = {source: (1 - share) * count for source, count in rest.items()} | {"code": share * 8 * step}
            assert {source: counts[source] for source in expected} == pytest.approx(expected, abs=1.5)
    assert runs["timing-control"].settings.schedule.at(1) == runs["main"].settings.schedule.at(start + 1)


@pytest.mark.parametrize(
    ("starts", "words"), [(["step-100"], "no step left"), (["step-5", "50%"], "all as steps"), (["5"], "step-60")]
)
def test_a_sweeps_starts_are_checked(work, starts, words):
    work.written["sources"]["code"] = work.written["sources"]["web"]
    with pytest.raises(MidtrainError, match=words):
        work.change(timing={"from": "main", "sweep": {"data": "code", "starts": starts, "shares": 0.5}}).runs()


def test_a_rehearsal_takes_steps_as_shares_of_its_shorter_stages(work):
    work.written["sources"]["code"] = work.written["sources"]["web"]
    work.written["evals"] = {"code": {"loss": "code"}}
    sweep = {"data": "code", "starts": ["step-25", "step-75"], "shares": 0.5}
    runs = work.change(both={"soup": ["main@step-50", "decay"]}, timing={"from": "main", "sweep": sweep}).runs()
    small = RunGraph(parse_recipe(work.written | scaled_stages(runs, Scale(512, 20)), expand=False))
    assert small.checkpoints_needed("main") == {5, 10, 12, 15}
