"""The graph and both runners, on fake nodes: no model, no data and no cluster."""

from pathlib import Path

import pytest

from midtrain.graph.build import Graph
from midtrain.graph.node import HeldBack, Node, Resources, RunContext
from midtrain.graph.scope import Scope
from midtrain.runners.execution import Execution
from midtrain.runners.slurm_plan import missing_jobs
from midtrain.runners.submission import frozen_recipe
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import parse_recipe
from recipes.schema.steps.filters import Unsafe
from recipes.schema.training import RuntimeConfig

TENSOR_4 = RuntimeConfig(parallel={"tensor": 4})


class Fake(Node):
    def __init__(self, lab, name, needs, done=False, light=False, error=None, closing=False, attributes=(), **options):
        super().__init__(lab.scope, name, needs.split(), **options)
        self.log = lab.log
        self.done = done
        self.light = light
        self.error = error
        self.IS_CLOSING = closing
        vars(self).update(attributes)

    def is_done(self):
        return self.done

    def is_light(self):
        return self.light

    def run(self, context):
        self.log.append(self.name)
        if self.error:
            raise self.error


class Lab:
    """Collects fake nodes, and runs them or plans their jobs."""

    def __init__(self, folder):
        slurm = {"nodes": 8, "gpus_per_node": 2, "cpu": {"cpus": 4}, "array_limit": 10}
        written = {"workdir": str(folder), "tokenizer": "none", "sources": {"web": {"files": "none"}}, "slurm": slurm}
        self.scope = Scope(Workspace(parse_recipe(written)), [])
        self.nodes = []
        self.log = []

    def add(self, name, needs="", **options):
        self.nodes.append(Fake(self, name, needs, **options))
        return self.nodes[-1]

    def graph(self):
        return Graph(self.scope, self.nodes)

    def runtime_config(self, **options):
        graph = self.graph()
        return Execution(graph, RunContext(graph.nodes, **options))

    def run(self, **options):
        execution = self.runtime_config(**options)
        execution.run(execution.graph)
        return execution

    def jobs(self, queued=(), largest_array=None):
        jobs = missing_jobs(self.graph(), queued, largest_array, lambda node: self.log.append(node.name))
        return {job.name: job for job in jobs}

    def dependencies(self, queued=()):
        return [(name, " ".join(job.after)) for name, job in self.jobs(queued).items()]


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def test_nodes_run_in_the_order_given_after_their_needs_and_closing_nodes_last(lab):
    lab.add("report", closing=True)
    lab.add("score", "model")
    lab.add("other")
    lab.add("train", "data", provides=["model"])
    lab.add("data")
    assert [node.name for node in lab.graph().up_to("model")] == ["data", "train"]
    assert lab.run().has_worked and lab.log == ["data", "train", "score", "other", "report"]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [({"a": "b"}, "no node provides"), ({"a": "b", "b": "a"}, "needs itself"), ({"a": "", "a ": ""}, "Two nodes")],
)
def test_a_malformed_graph_is_refused(lab, nodes, words):
    for name, needs in nodes.items():
        lab.add(name.strip(), needs)
    with pytest.raises(ValueError, match=words):
        lab.graph()


def test_what_is_done_is_skipped_and_bookkeeping_is_no_work(lab):
    lab.add("train", done=True)
    lab.add("check", "train", light=True)
    execution = lab.run()
    execution.run(execution.graph)
    assert lab.log == ["check"] and not execution.has_worked


def test_an_error_stops_everything(lab):
    lab.add("data", error=MidtrainError("malformed"))
    lab.add("unrelated")
    with pytest.raises(MidtrainError, match="malformed"):
        lab.run()
    assert lab.log == ["data"]


def test_a_failed_gate_holds_back_its_dependants_alone_and_the_report_is_still_written(lab):
    lab.add("gate", error=HeldBack("too short"))
    lab.add("child", "gate", done=True)
    lab.add("grandchild", "child")
    lab.add("unrelated")
    lab.add("report", closing=True)
    execution = lab.run()
    assert lab.log == ["gate", "unrelated", "report"]
    with pytest.raises(MidtrainError, match="too short"):
        execution.raise_if_held_back()


def test_a_node_is_claimed_and_not_repeated_after_another_process_has_done_it(lab):
    node = lab.add("train")
    with lab.scope.workspace.claim("train"):
        with pytest.raises(MidtrainError, match=r"'train' of .* is in use"):
            lab.run(claim_timeout=0)
        # Elements of an array run side by side.
        lab.run(claim_timeout=0, share=1, num_shares=2)
    node.is_done = iter([False, True]).__next__
    lab.run()
    assert lab.log == ["train"]


def test_jobs_wait_only_for_what_is_missing_or_queued(lab):
    lab.add("done", done=True)
    lab.add("queued")
    lab.add("missing")
    lab.add("last", "done queued missing")
    assert lab.dependencies(queued=["queued"]) == [("missing", ""), ("last", "queued missing")]


def test_a_light_node_runs_at_once_unless_it_waits_for_a_job(lab):
    shards = lab.add("shards")
    lab.add("prepared", "shards", light=True, attributes={"job": None})
    lab.add("check", "prepared", light=True)
    lab.add("train", "check")
    assert lab.dependencies() == [("shards", ""), ("check", "shards"), ("train", "check")]
    assert lab.dependencies(queued=["shards"]) == [("check", "shards"), ("train", "check")] and not lab.log
    shards.done = True
    assert lab.dependencies() == [("train", "")] and lab.log == ["prepared", "check"]


def test_a_job_is_queued_for_any_of_its_nodes_after_the_needs_of_all(lab):
    score = lab.add("score")
    lab.add("reference")
    lab.add("gate", "score reference", attributes={"job": "score"})
    lab.add("child", "gate")
    expected = [("reference", ""), ("score", "reference"), ("child", "score")]
    assert lab.dependencies() == expected
    score.done = True
    assert lab.dependencies() == expected


def test_a_job_waits_for_a_gate_also_behind_a_node_that_is_done(lab):
    gate = lab.add("gate", attributes={"IS_GATE": True})
    lab.add("child", "gate", done=True)
    lab.add("grandchild", "child")
    lab.add("export", "grandchild")
    lab.add("unrelated")
    assert lab.dependencies() == [("gate", ""), ("grandchild", "gate"), ("export", "grandchild"), ("unrelated", "")]
    gate.why_held_back = lambda: "too short"
    assert lab.dependencies() == [("unrelated", "")] and lab.log == ["gate"]


def test_passes_are_not_queued_again_while_the_job_that_completes_them_is(lab):
    lab.add("read", attributes={"completed_by": "shards"})
    lab.add("shards", "read")
    assert lab.dependencies() == [("read", ""), ("shards", "read")]
    assert lab.dependencies(queued=["shards"]) == []


def test_a_decision_gets_a_job_only_if_it_needs_ranks(lab):
    lab.add("score", done=True)
    decision = lab.add("verdicts", closing=True, light=True, attributes={"job": "score"})
    assert lab.dependencies() == [] and not lab.log
    decision.light = False
    assert lab.dependencies() == [("score", "")]


def test_resources_become_requests(lab):
    lab.add("export")
    lab.add("score", resources=Resources(TENSOR_4))
    lab.add("few", resources=Resources(tasks=9))
    lab.add("many", resources=Resources(tasks=900))
    jobs = lab.jobs()
    assert [job.kind for job in jobs.values()] == ["cpu", "ranks", "cpu", "cpu"]
    assert jobs["score"].slurm.nodes == 2
    assert [job.array for job in jobs.values()] == [None, None, 3, 10] and lab.jobs(largest_array=5)["many"].array == 5


@pytest.mark.parametrize(("ranks", "words"), [(6, "multiple of 4 ranks"), (12, "does not divide among 3")])
def test_ranks_must_hold_whole_models_and_divide_the_batch(ranks, words):
    resources = Resources(TENSOR_4, batch_sequences=8, stage="long")
    resources.check_ranks(8)
    with pytest.raises(MidtrainError, match=f"stages.long: .*{words}"):
        resources.check_ranks(ranks)


def test_a_job_reads_a_copy_of_the_file_that_a_step_names_in_shorthand(tmp_path, monkeypatch):
    monkeypatch.setattr(Unsafe, "SHORTHAND_KEY", "words")
    words = tmp_path / "words.txt"
    words.write_text("before")
    sources = {"web": {"files": "none", "steps": [{"unsafe": str(words)}]}}
    workspace = Workspace(parse_recipe({"workdir": str(tmp_path / "work"), "tokenizer": "none", "sources": sources}))
    (step,) = parse_recipe(frozen_recipe(workspace)).sources["web"].steps
    words.write_text("after")
    assert Path(step.words).read_text() == "before"
