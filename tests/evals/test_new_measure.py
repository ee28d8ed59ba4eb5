"""A new kind of measurement is a config, a field of `Capability`, and one file in `evals/measures/`."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from pydantic import PositiveInt, create_model

import evals.measures
from evals.measures.base import ScoreFiles
from evals.measures.kinds import measure_kinds
from evals.suite import stand_in_capability
from midtrain_common.files import digest
from recipes.schema.evals import Capability
from recipes.schema.measures import LossSet, MeasureConfig
from recipes.schema.recipe import Recipe
from tests.support.corpus import EOD, write_documents
from tests.support.models import load, logits_alone


class NextToken(MeasureConfig):
    text: LossSet
    length: PositiveInt = 16

    @property
    def metric_name(self):
        return "next_token"

    @property
    def loss_sets(self):
        return [self.text]


class ExtendedCapability(Capability):
    next_token: NextToken | None = None


THE_ONE_FILE = '''
"""`next_token`: the share of tokens that are the model's first choice."""

import statistics

from data_prep.loader.batch import IGNORE_INDEX, make_batch
from evals.measures.base import GREEDY_HIT, TrainerMeasure
from evals.measures.texts import tokens_digest
from tests.evals.test_new_measure import NextToken


class NextTokenAccuracy(TrainerMeasure):
    config_type = NextToken
    section = "next_token"

    def __init__(self, documents):
        self.documents = documents

    @classmethod
    def build(cls, config, context):
        return cls([ids[: config.length] for ids in context.read_texts(config.text).documents])

    @property
    def key(self):
        return {"next_token": tokens_digest(self.documents)}

    def rows(self):
        return [make_batch([ids], len(ids)) for ids in self.documents]

    def summarize(self, rows, scores):
        items = [float(scored[GREEDY_HIT, row.labels != IGNORE_INDEX].mean()) for row, scored in zip(rows, scores)]
        return {"score": statistics.fmean(items), "items": items}
'''


@pytest.fixture
def with_new_kind(tmp_path, monkeypatch):
    """As if the field were in `Capability`, and the file in `evals/measures/`."""
    (tmp_path / "measures").mkdir()
    (tmp_path / "measures" / "next_token.py").write_text(THE_ONE_FILE)
    monkeypatch.setattr(evals.measures, "__path__", [*evals.measures.__path__, str(tmp_path / "measures")])
    extended_recipe = create_model("Recipe", __base__=Recipe, evals=(dict[str, ExtendedCapability], {}))
    monkeypatch.setattr("recipes.loading.loader.Recipe", extended_recipe)
    yield
    sys.modules.pop("evals.measures.next_token", None)


def test_a_new_kind_is_scored_shown_guarded_and_kept_out_of_training(with_new_kind, project, awkward):
    base = load(awkward["olmo3"])

    def first_choices(ids):
        return logits_alone(base, [ids]).argmax(-1)

    greedy = [5]
    for _ in range(15):
        greedy.append(int(first_choices(greedy)[-1]))
    leaked = max(project.documents["web"], key=len)
    assert EOD not in greedy and len(leaked) >= 16
    hits = first_choices(leaked[:15]) == torch.tensor(leaked[1:16])
    expected = (1 + hits.double().mean().item()) / 2

    files = str(write_documents(project.folder / "scored.jsonl", [greedy, leaked]))
    capability = {"next_token": {"text": {"files": files}}, "guard": {"tolerance": 5, "score_tolerance": 0.75}}
    output = project.change(evals={"recall": capability}).run()

    scores = json.loads((project.stage("base") / "evals.json").read_text())
    assert scores["capabilities"]["recall"]["next_token"]["score"] == pytest.approx(expected)
    for shown in (output, (project.work / "report.html").read_text()):
        assert "recall next_token" in shown and f"{expected:.3f}" in shown
    (guard,) = json.loads((project.stage() / "guards.json").read_text())["guards"]
    assert (guard["reading"], guard["tolerance"]) == ("next_token", 0.75)
    assert json.loads((project.work / "data/web/manifest.json").read_text())["benchmark_overlap"]["recall/scored"] >= 1
    assert "Nothing to do" in project.run()


def test_a_new_kind_is_rehearsed_as_it_is_written(with_new_kind):
    capability = ExtendedCapability(next_token={"text": "web", "length": 8})
    assert ExtendedCapability(**stand_in_capability("recall", capability, None)).next_token == capability.next_token


def test_a_config_without_its_measure_is_not_skipped():
    with pytest.raises(TypeError, match="config_type = NextToken"):
        stand_in_capability("recall", ExtendedCapability(next_token={"text": "web"}), None)


def test_two_kinds_with_the_same_settings_do_not_share_a_result(tmp_path):
    results = ScoreFiles(tmp_path, {"weights": "abc"})
    norm, spread, loss = (SimpleNamespace(section=section, key={"order": 2}) for section in ("norm", "spread", "loss"))
    results.put(norm, {"score": 1})
    assert results.missing([norm, spread, loss]) == [spread, loss]


@pytest.mark.parametrize("section", ["loss", "tasks", "pass_at_k", "commands", "by_position", "probes"])
def test_the_released_kinds_find_their_stored_results(tmp_path, section):
    path = ScoreFiles(tmp_path, {"weights": "abc"}).path(SimpleNamespace(section=section, key={"limit": 2}))
    assert path.stem == digest([{"weights": "abc"}, {"limit": 2}])


@pytest.mark.parametrize(
    ("line", "copied_line"),
    [('section = "next_token"', 'section = "loss"'), ("config_type = NextToken", "config_type = LossSet")],
)
def test_a_kind_cannot_take_the_place_of_another(with_new_kind, tmp_path, line, copied_line):
    code = THE_ONE_FILE.replace("import NextToken", "import LossSet, NextToken").replace(line, copied_line)
    (tmp_path / "measures" / "next_token.py").write_text(code)
    with pytest.raises(TypeError, match=f"have the same {line.split()[0]}"):
        measure_kinds()
