"""`fit_mix` with `method: merge`: soups of one run for each source, in place of a run for each mix."""

import json
import sys
from unittest import mock

import numpy as np
import pytest

from midtrain.cli import open_workspace
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import load_recipe
from recipes.schema.fit_mix import FitMix
from tests.midtrain.test_experiments import TUNE, phrases, read, with_candidates
from tests.support.corpus import EOD, write_documents
from tests.support.harness import write_tasks
from tests.support.models import load, mean_loss

DESIGN = {"method": "merge", "anchor": "web", "candidates": ["useful", "useless"], "for_tokens": 4096, "runs": 8}
WEIGHS_THE_NORM = """
import json, sys
from safetensors.numpy import load_file
print(json.dumps({"sum": float(load_file(sys.argv[1] + "/model.safetensors")["model.norm.weight"].sum())}))
"""


@pytest.fixture
def lab(project):
    return with_candidates(project).change(stages={"search": {"fit_mix": DESIGN, "tokens": 768}})


def soup_by_hand(lab, shares, suffix=""):
    """Returns the mean of the arms' exports, made with transformers. `shares` is by arm."""
    arms = {arm: load(lab.stage(f"search-{arm}{suffix}") / "hf").state_dict() for arm in shares}
    model = load(lab.stage(f"search-control{suffix}") / "hf")
    model.load_state_dict({key: sum(shares[arm] * arms[arm][key] for arm in arms) for key in model.state_dict()})
    return model


def soup_scores(lab, label):
    return [json.loads(path.read_text()) for path in (lab.stage("search") / "soups" / label / "scores").glob("*.json")]


@pytest.mark.parametrize("min_anchor", [0, 0.1, 0.4, 0.9])
def test_the_arms_mixes_average_to_the_mix_that_a_soup_stands_for(min_anchor):
    keys = {"anchor": {"web": 3, "books": 1}, "candidates": ["a", "b", "c"], "for_tokens": 1, "min_anchor": min_anchor}
    design = FitMix(method="merge", **keys)
    assert [arm.label for arm in design.arms()] == ["control", "a", "b", "c"]
    assert design.mixes() == FitMix(**keys).arms()
    for mix in design.mixes():
        shares = design.soup_shares(mix)
        assert min(shares) >= 0
        for source in ("web", "books", "a", "b", "c"):
            of_arms = [arm.mix[0].weights.get(source, 0) for arm in design.arms()]
            assert np.dot(shares, of_arms) == pytest.approx(mix.mix[0].weights.get(source, 0), abs=1e-9)


def test_plan_counts_only_the_arms_and_each_soup_is_a_job_after_their_exports(lab, monkeypatch):
    monkeypatch.setenv("PATH", "")
    plan = lab.change(stages={"search": {"seeds": [1, 2]}}).json("plan")
    assert len(plan["steps"]) == 6 and any("trains 6 runs, and scores 16 soups" in note for note in plan["remarks"])
    jobs = [line for line in lab.command("submit", "--dry-run").splitlines() if line.strip().startswith("merge-")]
    (job,) = [line for line in jobs if "merge-search-mix3-seed2" in line]
    assert len(jobs) == 16 and "seed1" not in job
    assert all(f"export-search-{arm}-seed2" in job for arm in ("control", "useful", "useless"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages": {"search": {"judge_after": "tune"}, "tune": TUNE}}, "method: merge keeps none"),
        ({"stages": {"search": {"fit_mix": {"candidates": ["control"]}}}}, "names the anchor-only arm"),
        (
            {
                "lm_eval": {"backend": "server", "url": "http://server.invalid/v1"},
                "evals": {"general": {"tasks": ["gsm8k"]}},
            },
            "no server can have the soups",
        ),
    ],
)
def test_what_needs_a_lasting_model_is_refused(lab, changes, message):
    with pytest.raises(MidtrainError, match=message):
        lab.change(**changes).command("plan")


@pytest.mark.slow
def test_soups_are_scored_unwritten_and_a_new_candidate_costs_one_run(lab):
    lab.change(sources={"useful": {"max_epochs": 0.4}})
    lab.change(sources={"later": {"files": str(write_documents(lab.folder / "d.jsonl", phrases(3, 150, 400)))}})
    with mock.patch("midtrain.scoring.evaluator.Evaluator._temporary_export", side_effect=AssertionError):
        printed = lab.run()
    arms = ["search-control", "search-useful", "search-useless"]
    assert sorted(path.parts[-3] for path in lab.work.rglob("*.safetensors")) == arms
    assert not list(lab.work.rglob("*.distcp"))
    assert lab.metrics("search-useful")[-1]["sequences"] == {"useful": 14, "web": 10}

    mix = open_workspace(str(lab.path), []).recipe.stages["search"].fit_mix.mixes()[4]
    shares = {name: share / 0.6 for name, share in mix.candidate_shares.items()}
    model = soup_by_hand(lab, shares | {"control": 1 - sum(shares.values())})
    expected = mean_loss(model, [[*ids, EOD] for ids in phrases(0, 40)])[0].item()
    # One score is of the objective, and one of the guard.
    losses = sorted(score["loss"] for score in soup_scores(lab, mix.label))
    assert len(losses) == 2 and any(loss == pytest.approx(expected, abs=1e-4) for loss in losses)

    fit = read(lab, "search", "fit.json")
    assert fit["at_their_limit"][0] == "useful" and fit["mix"]["web"] >= 0.4 and fit["fits"][0]["runs"] == 9
    proposal = lab.stage("search") / "proposal.yaml"
    assert load_recipe(str(proposal)).written["stages"]["search-mix"]["mix"] == fit["mix"]
    for text in (printed, proposal.read_text(), (lab.work / "report.html").read_text()):
        assert "Soups stood in for the runs" in text
    assert "Nothing to do" in lab.run()

    exports = {arm: (lab.stage(arm) / "hf" / "model.safetensors").stat().st_mtime_ns for arm in arms}
    lab.change(stages={"search": {"fit_mix": {"candidates": ["later", "useful", "useless"]}}})
    assert "Outdated: search" in lab.command("status")
    printed = lab.run()
    assert printed.count(": trained ") == 1 and "later" in read(lab, "search", "fit.json")["uniform"]
    assert exports == {arm: (lab.stage(arm) / "hf" / "model.safetensors").stat().st_mtime_ns for arm in arms}


@pytest.mark.slow
def test_a_guard_that_needs_an_export_gets_one_for_the_time_being(lab):
    (program := lab.folder / "weigh.py").write_text(WEIGHS_THE_NORM)
    weigh = {"name": "norm", "run": [sys.executable, str(program), "{model}"], "metric": "sum"}
    search = {"fit_mix": {"candidates": ["useful"], "runs": 5}, "tokens": 256, "seeds": [1, 2]}
    lab.change(stages={"search": search}, evals={"weights": {"commands": [weigh], "guard": {"tolerance": 100}}})
    (left_by_a_kill := lab.stage("search") / "soups" / "uniform-seed2" / ".export-x.partial").mkdir(parents=True)
    lab.run()
    assert not list(lab.stage("search").rglob("*.safetensors")) and not left_by_a_kill.exists()
    model = soup_by_hand(lab, {"control": 1 / 6, "useful": 5 / 6}, "-seed2")
    (score,) = [score["score"] for score in soup_scores(lab, "uniform-seed2") if "score" in score]
    assert score == pytest.approx(model.model.norm.weight.sum().item(), abs=1e-4)

    # A soup of a damaged arm is not scored.
    export = lab.stage("search-useful-seed1") / "hf" / "model.safetensors"
    export.write_bytes(export.read_bytes()[:-1] + b"\x01")
    with pytest.raises(MidtrainError, match="has changed since it was written"):
        lab.change(stages={"search": {"fit_mix": {"runs": 6}}}).run()


@pytest.mark.exhaustive
def test_soups_are_fitted_by_their_tasks_and_scored_on_nothing_else(lab):
    (folder := lab.folder / "tasks").mkdir()
    choose, _ = write_tasks(folder, count=6)
    design = {"candidates": ["useful"], "runs": 5, "by": "score", "objective": {"skill": 1}}
    lab.change(stages={"search": {"fit_mix": design, "tokens": 256}}, evals={"skill": {"tasks": [choose]}}).run()
    assert [fit["capability"] for fit in read(lab, "search", "fit.json")["fits"]] == ["skill", "general"]
    scores = soup_scores(lab, "mix2")
    (of_task,) = [score for score in scores if "score" in score]
    assert len(scores) == 2 and len(of_task["items"]) == 6
    assert not list(lab.stage("search").rglob("*.safetensors"))


@pytest.mark.exhaustive
def test_a_screen_and_word_salad_take_candidates_out_of_a_merged_mix(lab):
    screen = {"microanneal": {"anchor": "web", "candidates": ["useless"], "min_gain": 5}, "seeds": [1, 2, 3]}
    lab.change(stages={"screen": screen | {"tokens": 512}, "search": {"fit_mix": {"screened_by": "screen"}}})
    lab.run("search", "--procs", 2, "--set", "train.micro_batch=2", ranks=2)
    fit = read(lab, "search", "fit.json")
    assert fit["dropped"] == ["useless"] and fit["mix"].keys() == {"useful", "web"}
    with mock.patch("midtrain.experiments.word_salad.SaladSources.among", lambda _, names, mix: names == ["useful"]):
        lab.command("report")
    fit = read(lab, "search", "fit.json")
    assert fit["salad"] == ["useful"] and not (fit["mix"] or {}).get("useful")


@pytest.mark.exhaustive
def test_merges_and_conflicts_are_rehearsed(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    rate = {"peak": 1e-3, "warmup": "2 steps", "decay": "wsd", "cooldown": "2 steps"}
    trial = {"mixes": {"a": {"web": 1}, "b": {"useful": 1}}, "gradient_sequences": 1024}
    stages = {
        "main": {"tokens": 20 * 128, "mix": {"web": 1}, "lr": rate, "save_every": "2 steps"},
        "tail": {"soup": ["main@step-18"], "last": 8, "weights": "linear_decay"},
        "trial": {"integration": trial, "tokens": 128},
    }
    printed = lab.change(stages=stages).run("--rehearse")
    assert all(words in printed for words in ("Soups stood in", "stands in for a linear decay", "gradient cosines"))
