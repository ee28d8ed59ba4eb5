"""What is derived from a capability's config alone: its metrics, `plan`'s remarks and a rehearsal's stand-ins."""

import json
from pathlib import Path

import pytest

from evals.suite import plan_remarks, stand_in_capability
from recipes.loading.loader import parse_recipe
from recipes.schema.evals import Capability

EVERY_KIND = {
    "loss": ["web", {"files": "here.jsonl", "text": "{answer}"}, {"files": "absent.jsonl"}],
    "tasks": ["mmlu", {"task": "gsm8k", "files": "here.jsonl"}],
    "pass_at_k": {"files": "absent.jsonl", "prompt": "{question}", "tests": "{test}"},
    "commands": [{"name": "dpo", "run": "no-such-program {model}"}],
    "by_position": {"text": "books", "length": 32_000, "cut_to": 4000},
    "probes": {"lengths": [4000, 64_000]},
    "guard": {"tolerance": 0.02, "score_tolerance": 0.1},
}


def test_a_guard_holds_losses_and_scores_to_their_own_tolerances():
    capability = Capability(**EVERY_KIND)
    scores = dict.fromkeys(["score", "pass_at_k", "dpo", "probes"], 0.1)
    assert capability.tolerances() == scores | {"loss": 0.02, "long_loss": 0.02}
    assert capability.tolerances(without=["web", "books"]) == scores | {"loss": 0.02}


@pytest.mark.parametrize("name", ["loss", "score", "long_loss", "probes"])
def test_a_command_cannot_take_a_metrics_name(name):
    with pytest.raises(ValueError, match=f"the name '{name}' is taken"):
        Capability(probes={"lengths": 400}, commands=[{"name": name, "run": "echo {model}"}])


def test_plan_names_a_program_that_is_not_here():
    recipe = {"workdir": "work", "tokenizer": "a/b", "sources": {name: {"files": "a"} for name in ("web", "books")}}
    remarks = plan_remarks(parse_recipe(recipe | {"evals": {"all": EVERY_KIND}}))
    assert remarks == ["evals.all: the program 'no-such-program' is not found here."]


class FakeMaker:
    def __init__(self, folder):
        self.folder = folder
        self.replaced = []

    def is_absent(self, files):
        return "absent.jsonl" in files

    def generated_rows(self, name, count, sentences):
        return [{"text": "A sentence."}] * count

    def generated_file(self, name, reason, count, sentences):
        self.note(reason, name)
        return f"generated-{name}"

    def write_file(self, file_name, content):
        (self.folder / file_name).write_text(content)
        return str(self.folder / file_name)

    def note(self, reason, name):
        self.replaced.append(name)

    def scaled_length(self, tokens, least=128):
        return max(tokens // 100, least)


def test_a_rehearsal_keeps_every_kind_and_replaces_only_what_is_absent_or_large(tmp_path):
    real = Capability(**EVERY_KIND)
    maker = FakeMaker(tmp_path)
    small = Capability(**stand_in_capability("all", real, maker))
    assert small.tolerances() == real.tolerances()
    assert maker.replaced == ["all.2", "mmlu", "all.pass_at_k", "dpo", "all.by_position"]
    assert small.loss[:2] == real.loss[:2] and small.loss[2].files == ["generated-all.2"]
    assert (small.by_position.length, small.by_position.cut_to, small.probes.lengths) == (320, 160, [384, 640])
    local_task, generated_task = small.tasks
    assert (local_task.task, local_task.files) == ("gsm8k", ["here.jsonl"])
    items = Path(json.loads(Path(generated_task.task).read_text())["dataset_kwargs"]["data_files"]["test"])
    assert len(items.read_text().splitlines()) == small.limit == 4
