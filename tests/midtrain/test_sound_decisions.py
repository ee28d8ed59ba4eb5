"""What experiments must not reward: word salad and noise. And what they leave behind."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from midtrain.cli import open_workspace
from midtrain.experiments.criteria import criteria_digests, stated_keys
from midtrain.experiments.proposer import Proposer
from recipes.schema.evals import Capability
from tests.midtrain.test_experiments import SCREEN, phrases, read, with_candidates
from tests.support.corpus import write_documents


@pytest.fixture
def lab(project):
    """With the words of `useful` in no order as `salad`, and in another order than the benchmark's as `sorted`."""
    rng = random.Random(0)
    documents = phrases(5, 150)
    reordered = {"salad": [rng.sample(ids, len(ids)) for ids in documents], "sorted": list(map(sorted, documents))}
    files = {name: str(write_documents(project.folder / f"{name}.jsonl", texts)) for name, texts in reordered.items()}
    sources = {name: {"files": path, "bucket": "math"} for name, path in files.items()}
    return with_candidates(project).change(sources=sources)


def score_files(lab):
    return {path: path.stat().st_mtime_ns for path in lab.work.glob("stages/*/scores/*.json")}


@pytest.mark.slow
def test_the_right_words_in_the_wrong_order_gain_and_are_not_kept(lab):
    lab.change(
        stages={"screen": SCREEN | {"microanneal": {"anchor": "web", "candidates": ["useful", "salad", "sorted"]}}}
    )
    lab.run()
    verdicts = read(lab, "screen")
    assert all(arm["targets"][0]["interval"][0] > 0 for arm in verdicts.values())
    assert {name: arm["verdict"] for name, arm in verdicts.items()} == {
        "useful": "keep",
        "salad": "unclear",
        "sorted": "unclear",
    }
    assert (
        "'salad' is word salad" in verdicts["salad"]["reasons"][0]
        and "shuffled words" in verdicts["sorted"]["reasons"][0]
    )
    assert "more than on shuffled words" in (lab.work / "report.html").read_text()

    # As a workdir from before these tests has it: the scores that `evals.json` names, and a digest of another kind.
    for model in lab.work.glob("stages/screen-*"):
        score_file = read(lab, model.name, "evals.json")["capabilities"]["math"]["sets"]["test"]["file"]
        tokens = json.loads((model / score_file).read_text())["weights"]
        for path in model.glob("scores/*.json"):
            if path != model / score_file and json.loads(path.read_text())["weights"] == tokens:
                path.unlink()
    (lab.work / "criteria.json").write_text('{"format": 1, "digest": "0123456789abcdef"}')
    before = score_files(lab)
    status = lab.command("status")
    assert "keep" in status and "an earlier version drew these" in status and "Outdated" not in status
    lab.command("report")
    unscored = read(lab, "screen")
    assert unscored["salad"] == verdicts["salad"] and "has yet to be scored" in unscored["useful"]["reasons"][-1]
    assert {arm["verdict"] for arm in unscored.values()} == {"unclear"}
    assert "score-screen-sorted-seed3.sbatch" in lab.command("submit", "--dry-run")
    assert "earlier version" not in lab.command("status") and "trained" not in lab.run()
    assert read(lab, "screen") == verdicts and before.items() < score_files(lab).items()


@pytest.mark.slow
def test_a_mix_does_not_win_by_salad_and_a_stage_goes_on_from_the_winner(lab):
    mixes = {"now": {"web": 1}, "real": {"web": 1, "useful": 1}, "tossed": {"web": 2, "useful": 1, "salad": 1}}
    trial = {"integration": {"mixes": mixes, "objective": {"math": 1}}, "tokens": 1536, "seeds": [1, 2, 3]}
    lab.change(stages={"trial": trial}).run()
    verdicts = read(lab, "trial")
    assert verdicts["real"]["verdict"] == "keep" and verdicts["real"]["targets"][0]["word_order"]["gain"] > 0
    assert verdicts["tossed"]["reasons"] == ["'salad' is word salad: its words stand in no order"]
    onward = {"from": "trial-real-seed2", "tokens": 128, "mix": {"web": 1}, "lr": {"peak": 0}}
    lab.change(stages={"onward": onward}).run("onward")
    a, b = (load_file(lab.stage(name) / "hf" / "model.safetensors") for name in ("onward", "trial-real-seed2"))
    assert all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.slow
def test_a_proposal_has_no_salad_and_needs_fits_that_are_trusted(lab, monkeypatch):
    design = {"anchor": "web", "candidates": ["useful", "salad"], "runs": 6, "for_tokens": 1024}
    lab.change(stages={"search": {"fit_mix": design, "tokens": 128}}).run()
    noise = np.array([0.3, -0.9, 0.5, 0.8, -0.2, -0.7, 0.4])

    def propose(math, general):
        """From these readings in place of the runs' own. The guard allows a fall of 2."""
        laws = {"math": math, "general": general}
        monkeypatch.setattr(Proposer, "_values", lambda self, target: laws[target.name](self.weights))
        lab.command("report")
        fit = read(lab, "search", "fit.json")
        assert (lab.stage("search") / "proposal.yaml").exists() == bool(fit["mix"])
        return fit

    def salad_helps_most(weights):
        return np.log(weights + 0.1) @ [0, 1, 2]

    proposal = propose(salad_helps_most, lambda weights: weights[:, 0])
    assert set(proposal["mix"]) == {"web", "useful"} and "'salad' gets no weight" in lab.command("status")
    assert "the fit of math loss is not to be trusted" in propose(lambda _: noise, lambda w: w[:, 0])["reason"]
    assert "proposed mix" not in lab.command("status")
    assert propose(salad_helps_most, lambda _: noise)["mix"] == proposal["mix"]
    assert "is left out" in lab.command("status")
    assert "the fit of general loss is not to be trusted" in propose(salad_helps_most, lambda _: 9 * noise)["reason"]


def test_criteria_follow_what_the_recipe_states_and_no_new_key(lab):
    def criteria(**changes):
        return criteria_digests(open_workspace(str(lab.change(**changes).path), []))

    mixes = {"a": {"web": 1}, "b": {"useful": 1}}
    first = criteria(stages={"trial": {"integration": {"mixes": mixes}, "tokens": 128}})
    assert criteria(stages={"trial": {"integration": {"min_gain": 0}}}) == first
    lab.recipe["stages"]["trial"]["integration"]["mixes"] = dict(reversed(mixes.items()))
    assert first != criteria() != criteria(evals={"general": {"guard": {"tolerance": 1}}})

    class LaterCapability(Capability):
        new_key: int = 3

    assert stated_keys(LaterCapability(loss="web")) == stated_keys(Capability(loss="web"))
