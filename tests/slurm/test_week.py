"""The week of docs/operating.md, on Slurm. The ranks record what they train on, and `explain` is held to that."""

import json
import random
import shlex
import sys
from collections import Counter
from itertools import accumulate, chain
from pathlib import Path

import pytest
import torch

from megatron_ext.checkpoint.stage_folder import last_metrics, saved_steps
from megatron_ext.curves.eval_rows import read_eval_rows
from slurm import commands
from tests.slurm.test_cluster import TWO_NODES, drain, jobs, until
from tests.support.corpus import EOD, tagged_documents, write_documents
from tests.support.models import load, save_awkward

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
BATCH = 256
SEED = 3
BAD_STEP = 27
"""The step that reads the garbage. The order of `web` follows from its content, and so from that seed."""
WORDS = range(100, 160)
BAD_WORDS = range(300, 800)
"""The words of the garbage, which no other document has."""
STAND_IN_TASK = """
import json, sys
from safetensors.numpy import load_file
print(json.dumps({"score": float(load_file(f"{sys.argv[1]}/model.safetensors")["lm_head.weight"].std())}))
"""


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def corpus():
    """Each web document fills one sequence, and the last is garbage. The math counts upward, which can be learned."""
    rng = random.Random(0)
    web = [[*tags[:3], *rng.choices(WORDS, k=28)] for tags in tagged_documents(0, 500)]
    math = []
    for number, document in enumerate(tagged_documents(1, 500)):
        counts = accumulate(rng.choices(range(1, 6), k=len(document)), initial=number)
        math.append([*document[:3], *(WORDS[count % len(WORDS)] for count in counts)])
    return {"web": [*web, random.Random(SEED).sample(BAD_WORDS, 31)], "math": math, "code": tagged_documents(2, 100)}


def pretrained(folder):
    """A base that knows the web's words, so that its loss is level until it meets the garbage."""
    model = load(save_awkward(folder, "olmo3", num_hidden_layers=2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for ids in torch.tensor([[*document, EOD] for document in corpus()["web"][:480]]).repeat(2, 1).split(16):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


class Week:
    """A user's project, with what its ranks have recorded."""

    def __init__(self, project):
        self.project = project
        self.records = project.folder / "records"
        self.records.mkdir()
        self.told = project.folder / "told.jsonl"
        project.documents = corpus()
        for name, documents in project.documents.items():
            write_documents(project.folder / f"{name}.jsonl", documents)
        env = {"RECORDS": str(self.records), "PYTHONPATH": str(Path(__file__).parent / "recorder")}
        lr = {"peak": 3e-3, "warmup": "4 steps", "decay": "constant"}
        mix = {"0%": {"web": 2, "math": 1}, "100%": {"web": 1, "math": 1}}
        project.change(
            base=str(pretrained(project.folder / "base")),
            notify=f"cat >> {shlex.quote(str(self.told))}",
            slurm=TWO_NODES | {"nodes": 1, "env": env},
            data={"holdout_tokens": 600},
            train={"batch_tokens": BATCH, "save_every": "8 steps", "keep_checkpoints": 9, "eval_every": "4 steps"},
            evals={"math": {"loss": "math"}, "general": {"loss": "web", "guard": {"tolerance": 0.5}}},
            stages={"anneal": None, "main": {"tokens": 48 * BATCH, "mix": mix, "lr": lr, "slurm": {"nodes": 2}}},
        )

    def spans(self, run, step):
        """What `explain` says of a step: a source, a document's number and its offsets, for each piece."""
        return [
            (
                sequence["source"],
                int(piece["id"].removeprefix("doc")),
                range(piece["offset"], piece["offset"] + piece["tokens"]),
            )
            for sequence in self.project.json("explain", run, "--step", step)["sequences"]
            for piece in sequence["documents"]
        ]

    def trained_on(self, run):
        """By step, the sequences that the ranks last trained on."""
        by_step = {}
        for path in self.records.glob(f"{run}.*.jsonl"):
            for step, tokens in {row["step"]: row["tokens"] for row in read_lines(path)}.items():
                by_step.setdefault(step, []).extend(tokens[start : start + 32] for start in range(0, len(tokens), 32))
        return by_step

    def places_read(self, run, last_step):
        """By step, the places in the input files that a run has read. It checks `explain` against the record."""
        trained_on = self.trained_on(run)
        places = {}
        for step in range(1, last_step + 1):
            places[step] = [(source, number, at) for source, number, offsets in self.spans(run, step) for at in offsets]
            tokens = [[*self.project.documents[source][number], EOD][at] for source, number, at in places[step]]
            assert sorted(tokens[start : start + 32] for start in range(0, BATCH, 32)) == sorted(trained_on[step]), step
        return places

    def status(self, run):
        return self.project.json("status")["stages"][run]

    def suggested(self, status, command):
        """Runs the line for that command which `status` has printed."""
        (line,) = (line for line in status.splitlines() if line.strip().startswith(f"midtrain {command} "))
        _, _, recipe, *arguments = shlex.split(line)
        assert recipe == str(self.project.path)
        return self.project.command(command, *arguments)

    def submit_until(self, step, *arguments):
        """Submits, and returns while `main` is about to take that step."""
        (self.records / f"hold-{step}").touch()
        self.project.command("submit", *arguments)
        until(lambda: (last_metrics(self.project.stage("main")) or {}).get("step") == step - 1)

    def go_on(self):
        for hold in self.records.glob("hold-*"):
            hold.unlink()

    def events(self):
        return [(event["event"], event["stage"]) for event in read_lines(self.told)]


def see_a_spike_and_rewind(week):
    """Returns the places that the abandoned steps had read."""
    project = week.project
    week.submit_until(35)
    until(lambda: 32 in saved_steps(project.stage("main")))
    status = project.command("status")
    assert "main: running, at step 34 of 48" in status and "main@step-24, main@step-32" in status
    assert "(Slurm job " in status and "main: the newest scores along the way" in status
    assert [spike["first_step"] for spike in week.status("main")["odd_steps"]["spikes"]] == [BAD_STEP]
    batch = week.suggested(status, "explain")
    assert f"Step {BAD_STEP} of main" in batch and " doc500 " in batch
    project.command("cancel")
    drain(project)
    week.go_on()
    abandoned = week.places_read("main", 34)
    garbled = [step for step, rows in week.trained_on("main").items() if set(BAD_WORDS).intersection(chain(*rows))]
    assert garbled == [BAD_STEP]
    assert "back to step 24" in week.suggested(status, "rewind")
    return abandoned


def lengthen_and_score_tasks_beside(week):
    project = week.project
    project.change(
        stages={"main": {"tokens": 64 * BATCH, "tasks_every": "40 steps"}},
        evals={"spread": {"commands": [{"name": "weights", "run": [sys.executable, "-c", STAND_IN_TASK, "{model}"]}]}},
    )
    week.submit_until(43, "--amend")

    def has_task_score():
        # The job that found nothing saved yet would come back only after minutes.
        if (
            40 in saved_steps(project.stage("main"))
            and (job := jobs(project).get("tasks-main"))
            and job.state == "PENDING"
        ):
            commands.call_once("scontrol", "update", f"JobId={job.id}", "StartTime=now")
        return [row["step"] for row in read_eval_rows(project.stage("main")) if "spread" in row["capabilities"]]

    assert until(has_task_score) == [40]
    main = week.status("main")
    assert (main["state"], main["last_step"], main["odd_steps"]["spikes"]) == ("running", 64, [])
    assert "spread weights" in [score["name"] for score in main["scores"]]
    week.go_on()


def branch_and_compare(week):
    """Returns the name of the better model."""
    project = week.project
    decay = {
        "from": "main@step-56",
        "tokens": 24 * BATCH,
        "mix": {"web": 1, "math": 3},
        "lr": {"peak": 3e-3, "warmup": 0},
        "tasks_every": False,
    }
    until(lambda: 56 in saved_steps(project.stage("main")))
    project.change(stages={"decay": decay}).command("submit", "decay")
    followed = project.command("status", "--follow", "--every", 2)
    assert " decay: done\n" in followed and followed.endswith("Nothing is running or queued.\n")
    math = next(row for row in project.json("compare", "main", "decay")["measures"] if row["name"].startswith("math"))
    last_scores = [read_eval_rows(project.stage(run))[-1]["capabilities"]["math"]["loss"] for run in ("main", "decay")]
    assert math["paired"] and [math["a"], math["b"]] == pytest.approx(last_scores, abs=1e-5)
    return "decay" if math["difference"] < 0 else "main"


def extend_behind_a_gate(week, parent):
    project = week.project
    settings = {"tokens": 4 * BATCH, "mix": {"web": 1, "code": 1}, "lr": {"peak": 5e-4, "warmup": 0}}
    long = {"from": parent, "seq_len": 64, "rope": {"type": "yarn", "factor": 2}, **settings}
    gate = {"scores": [{"capability": "math", "min_gain": 1}]}
    project.change(stages={"long": long | {"gate": gate}, "final": {"from": "long", **settings}}).command("submit")
    assert "train-final" in jobs(project)
    assert "'long' did not pass its gate" in drain(project)
    assert [week.status(run)["state"] for run in ("long", "final")] == ["done", "held back"]
    assert not week.trained_on("final")


@pytest.mark.timeout(1800)
def test_a_week_reads_no_token_twice_and_explains_every_step(project):
    week = Week(project)
    project.command("prepare")
    abandoned = see_a_spike_and_rewind(week)
    lengthen_and_score_tasks_beside(week)
    better = branch_and_compare(week)
    assert better == "decay"
    extend_behind_a_gate(week, better)

    main, decay, long = (week.places_read(*run) for run in (("main", 64), ("decay", 24), ("long", 4)))
    assert all(main[step] == abandoned[step] for step in range(1, 25))
    left_out = [abandoned[BAD_STEP - 1], abandoned[BAD_STEP]]
    for lineage in (main.values(), [*(main[step] for step in range(1, 57)), *decay.values(), *long.values()]):
        times_read = Counter(place for places in (*lineage, *left_out) for place in places)
        assert set(times_read.values()) == {1}
    assert week.events() == [("finished", "main"), ("finished", "decay"), ("finished", "long"), ("gate_failed", "long")]
    page = (project.work / "report.html").read_text()
    for part in (
        "Rewound from step 3",
        "Changed from here on: tokens 12,288 to 16,384, the mix.",
        "is the start of decay",
        "spread weights",
        "did not pass",
    ):
        assert part in page
    assert page.index("Rewound from step 3") < page.index("Changed from here on")
