"""The data jobs of a submission, run one element after another in this process, with no cluster."""

import json
import os
import pickle
import re

import pytest

from data_prep.build.passes import PassRunner, PassUnfinished
from data_prep.parts import source_parts
from data_prep.read.tasks import missing_paths
from data_prep.shards.manifest import Manifest
from midtrain.cli import open_workspace
from midtrain.graph.build import build_graph
from midtrain.graph.scope import Scope
from midtrain.runners.local import prepare_sources
from midtrain.runners.slurm_job import run_nodes
from midtrain.runners.slurm_plan import missing_jobs
from midtrain.runners.submission import Submission
from midtrain_common.errors import MidtrainError
from tests.support.corpus import tagged_documents, write_documents

DOCUMENTS = tagged_documents(0, 400, longest=40)


class Cluster:
    """Runs jobs as Slurm does at its slowest: no element ever finds that the others have finished its pass."""

    def __init__(self, folder, tokenizer, monkeypatch):
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.recipe = {
            "tokenizer": str(tokenizer.file.path),
            "sources": {
                "a": {"files": str(write_documents(folder / "a.jsonl", DOCUMENTS[:250] + DOCUMENTS[:5]))},
                "b": {"files": str(write_documents(folder / "b.jsonl", DOCUMENTS[200:]))},
            },
            "data": {"task_bytes": 2000},
            "slurm": {"cpu": {"cpus": 1}, "array_limit": 2},
        }
        self.left_to_serial_jobs = []
        self.largest_task = 0
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")

    def workspace(self, name="work"):
        (path := self.folder / "recipe.yaml").write_text(json.dumps(self.recipe | {"workdir": str(self.folder / name)}))
        return open_workspace(path, [])

    def jobs(self, **limits):
        return missing_jobs(build_graph(Scope(self.workspace(), [])), (), None, lambda _node: None, **limits)

    def run(self):
        real = PassRunner.__call__

        def run_pass(runner, tasks, label):
            is_shared = len(tasks) > 1 and missing_paths(task.output for task in tasks)
            if is_shared and runner.num_shares == 1:
                self.left_to_serial_jobs.append(label)
            real(runner, tasks, label)
            if is_shared and runner.num_shares > 1:
                self.largest_task = max(self.largest_task, len(pickle.dumps(tasks[-1])))
                raise PassUnfinished

        workspace = self.workspace()
        submission = Submission.new(workspace)
        jobs = self.jobs()
        with self.monkeypatch.context() as patch:
            patch.setattr("shutil.copytree", lambda *_, **__: None)
            submission.write(Scope(workspace, []), jobs)
            patch.setattr(PassRunner, "__call__", run_pass)
            for job in jobs:
                for share in range(job.array or 1):
                    patch.setitem(os.environ, "SLURM_ARRAY_TASK_ID", str(share))
                    run_nodes(submission, "cpu", job.name, None, job.array or 1)


@pytest.fixture
def jobs_here(tmp_path, tokenizer, monkeypatch):
    return Cluster(tmp_path, tokenizer, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "data"),
    [
        ({}, {"dedup": "exact", "dedup_across": ["a", "b"]}),
        ({"dedup": "exact"}, {"dedup": "near", "dedup_across": ["a", "b"]}),
        ({"steps": ["gzip_ratio", "templates"]}, {"task_bytes": 1000}),
        ({"max_tokens": 3000}, {"holdout_tokens": 0}),
    ],
)
def test_arrays_leave_the_serial_jobs_no_pass_and_give_a_local_build(jobs_here, monkeypatch, keys, data):
    jobs_here.recipe["sources"]["b"] |= keys
    jobs_here.recipe["data"] |= data
    prepare_sources(jobs_here.workspace("local"), 1)
    listed = []
    real = source_parts.find_inputs
    monkeypatch.setattr(source_parts, "find_inputs", lambda patterns: listed.append(patterns) or real(patterns))
    jobs_here.run()
    assert not jobs_here.left_to_serial_jobs
    # Each source once for the plan, and once by the first job.
    assert len(listed) == 4 and jobs_here.largest_task < 10_000
    for name in "ab":
        ours, local = (Manifest.read(jobs_here.folder / work / "data" / name) for work in ("work", "local"))
        assert ours == local and len(ours.train) > 5
    assert not jobs_here.jobs()


def test_a_source_that_fits_one_element_has_few_jobs(jobs_here):
    jobs_here.recipe["data"] = {"dedup": "near", "dedup_across": ["a", "b"]}
    assert {job.name: job.after for job in jobs_here.jobs()} == {
        "read1-a": (),
        "read1-b": (),
        "holdout-a": ("read1-a",),
        "holdout-b": ("read1-b", "read1-a"),
        "shards-a": ("holdout-a", "holdout-b"),
        "shards-b": ("holdout-a", "holdout-b"),
    }


def test_a_source_is_written_after_those_before_it_in_dedup_across(jobs_here):
    jobs_here.recipe["data"] = {"dedup_across": ["b", "a"], "holdout_tokens": 0}
    after = {job.name: job.after for job in jobs_here.jobs()}
    assert "shards-b" in after["shards-a"] and list(after).index("shards-b") < list(after).index("shards-a")


def test_arrays_shrink_until_the_cluster_has_room_for_all(jobs_here):
    jobs_here.recipe["slurm"]["array_limit"] = 1000
    wanted = sum(job.array or 0 for job in jobs_here.jobs())
    for room in (wanted, wanted - 1, wanted // 2):
        assert room - 6 < sum(job.array or 0 for job in jobs_here.jobs(most_elements=room)) <= room


@pytest.mark.slow
def test_parts_that_exist_get_no_arrays(jobs_here):
    jobs_here.recipe["data"]["holdout_tokens"] = 0
    prepare_sources(jobs_here.workspace(), 1)
    jobs_here.recipe["data"]["dedup"] = "exact"
    assert [job.name for job in jobs_here.jobs() if re.match(r"read.*-a", job.name)] == ["read3-a"]


def test_one_element_reports_the_bad_lines_of_all(jobs_here):
    path = jobs_here.folder / "a.jsonl"
    path.write_text("{bad\n" + path.read_text() + "{bad\n")
    with pytest.raises(MidtrainError, match=r"(?s)2 bad lines.*line 1:.*line 257:"):
        jobs_here.run()
    assert not jobs_here.left_to_serial_jobs
