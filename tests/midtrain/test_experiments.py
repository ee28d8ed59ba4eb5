import json
import math
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from data_prep.shards.dataset import TokenizedDataset
from midtrain.cli import open_workspace
from midtrain.experiments.decisions import all_decisions
from midtrain.experiments.saved import read_decisions
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.lineage import Lineage
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import load_recipe
from tests.support.corpus import EOD, words, write_documents, write_jsonl
from tests.support.models import load, mean_loss, save_awkward


def drawn(seed, count, low, high, length=20):
    rng = random.Random(seed)
    return [[rng.randrange(low, high) for _ in range(length)] for _ in range(count)]


def phrases(seed, count, low=200):
    """Ten words from `low` on, with a grammar: one of the first five, then one of the last five, and so on."""
    return [[word + 5 * (at % 2) for at, word in enumerate(ids)] for ids in drawn(seed, count, low, low + 5)]


def with_candidates(project):
    """The benchmark is made of phrases, and so is `useful`. `useless` has words of its own."""
    folder = project.folder
    benchmark = phrases(0, 40)
    pairs = [{"q": words(ids[:12]) + " ", "a": words(ids[12:])} for ids in drawn(4, 120, 200, 210)]
    return project.change(
        sources={
            "web": {"role": "anchor"},
            "math": None,
            "code": None,
            "useful": {"files": str(write_documents(folder / "a.jsonl", [*phrases(1, 150), benchmark[0]]))},
            "useless": {"files": str(write_documents(folder / "b.jsonl", phrases(2, 150, 300)))},
            "pairs": {"files": str(write_jsonl(folder / "c.jsonl", pairs)), "prompt": "{q}", "text": "{a}"},
        },
        data={"holdout_tokens": 150},
        train={"lr": {"peak": 1e-2}, "micro_batch": 4},
        stages={"anneal": None},
        evals={
            "math": {"loss": [{"files": str(write_documents(folder / "test.jsonl", benchmark))}]},
            "general": {"loss": "web", "guard": {"tolerance": 2}},
        },
    ).change(sources={name: {"bucket": "math"} for name in ("useful", "useless")})


@pytest.fixture
def lab(project):
    return with_candidates(project)


def read(project, stage, file="verdicts.json"):
    return json.loads((project.stage(stage) / file).read_text())


SCREEN = {"microanneal": {"anchor": "web", "candidates": ["useful", "useless"]}, "tokens": 1024, "seeds": [1, 2, 3]}
TUNE = {"sft": {"data": "pairs", "gradient_sequences": 4}, "tokens": 256, "lr": {"peak": 1e-3, "warmup": 0}}


def test_a_microanneal_keeps_what_helps_on_the_benchmark_and_not_what_helps_on_itself(lab):
    own_text = [*lab.recipe["evals"]["math"]["loss"], "useless"]
    # The test of word order compares the winner and the control alone, where three seeds give two degrees of freedom.
    seeds = [1, 2, 3, 4, 5]
    printed = lab.change(stages={"screen": SCREEN | {"seeds": seeds}}, evals={"math": {"loss": own_text}}).run()
    verdicts = read(lab, "screen")
    assert verdicts["useful"]["verdict"] == "keep" and verdicts["useless"]["verdict"] != "keep" and "keep" in printed
    on_benchmark = {
        arm: [
            read(lab, f"screen-{arm}-seed{n}", "evals.json")["capabilities"]["math"]["loss_by_set"]["test"]
            for n in seeds
        ]
        for arm in ("control", "useless")
    }
    (target,) = verdicts["useless"]["targets"]
    assert target["gain"] == pytest.approx(np.mean(on_benchmark["control"]) - np.mean(on_benchmark["useless"]))
    assert verdicts["useful"]["contamination"] == [
        "'useful' lost 1 documents that match 'math/test', and may hold rewordings too"
    ]
    control, arm = (lab.metrics(f"screen-{name}-seed1") for name in ("control", "useful"))
    assert [row["lr"] for row in control] == [row["lr"] for row in arm]
    assert (control[-1]["sequences"], arm[-1]["sequences"]) == ({"web": 32}, {"useful": 16, "web": 16})
    assert not (lab.stage("screen-useful-seed1") / "checkpoints").exists()
    assert "Nothing to do" in lab.run()

    # Under a stricter guard the verdicts are outdated, and only `write` replaces them.
    lab.change(evals={"general": {"guard": {"tolerance": 0}}})
    workspace = open_workspace(str(lab.path), [])
    scores = ScoreStore(Lineage(workspace))
    (decision,) = [decision for decision in all_decisions(workspace) if decision.name == "screen"]
    files = {path: path.stat().st_mtime_ns for path in lab.work.rglob("*.json")}
    assert decision.decide(scores)["useful"].verdict != "keep" and not decision.is_done(scores)
    lab.command("status")
    assert {path: path.stat().st_mtime_ns for path in lab.work.rglob("*.json")} == files
    lab.command("report")
    assert decision.is_done(scores) and read_decisions(workspace).verdicts["screen"] == decision.decide(scores)
    assert read(lab, "screen")["useful"]["verdict"] != "keep"
    lab.change(stages={"screen": {"microanneal": {"share": 0.3}}}).command("report")
    assert not (lab.stage("screen") / "verdicts.json").exists()
    assert "Outdated:</b> stages.screen was changed after it was drawn." in (lab.work / "report.html").read_text()


@pytest.mark.slow
def test_one_seed_and_several_bases(lab, tmp_path):
    second = save_awkward(tmp_path / "second", "llama", seed=1)
    screen = SCREEN | {"seeds": None, "tokens": 256, "from": ["base", "other"]}
    printed = lab.change(bases={"other": str(second)}, stages={"screen": screen}).run()
    useful = read(lab, "screen")["useful"]
    assert (useful["verdict"], useful["bases_agree"], list(useful["by_base"])) == ("unclear", True, ["base", "other"])
    assert "noise is unknown" in printed and "The bases agree on 2 of 2" in printed
    assert load(lab.stage("screen-other-useful") / "hf").config.model_type == "llama"


@pytest.mark.slow
def test_a_sweep_keeps_its_parents_schedule_and_total(lab):
    trunk = {"tokens": 1024, "mix": {"web": 1}, "lr": {"warmup": "3 steps", "decay": "cosine"}}
    sweep = {"sweep": {"data": "useful", "starts": ["25%", "75%"], "shares": [0.25, "50%"]}, "from": "trunk"}
    lab.change(stages={"trunk": trunk, "timing": sweep}).run()
    rates = [row["lr"] for row in lab.metrics("trunk")]
    verdicts = read(lab, "timing")
    assert {(verdict["start"], verdict["share"]) for verdict in verdicts.values()} == {
        *((start, share) for start in ("25%", "75%") for share in (0.25, 0.5)),
        ("75%", 1.0),
    }
    for arm, taken, sequences in (
        ("control", 2, {"web": 24}),
        ("useful-at25-share25", 2, {"useful": 6, "web": 18}),
        ("useful-at75-pure", 6, {"useful": 8}),
    ):
        rows = lab.metrics(f"timing-{arm}")
        assert [row["lr"] for row in rows] == rates[taken:] and rows[-1]["sequences"] == sequences
    card = (lab.stage("timing-useful-at75-pure") / "hf" / "README.md").read_text()
    assert (
        "768 tokens at a length of 32, from base" in card and "256 tokens at a length of 32, from trunk@step-6" in card
    )


def masked_loss(model, documents, given=12):
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, given - 1 : -1], ids[given:], reduction="none")
        for ids in map(torch.as_tensor, documents)
    ]
    return torch.cat(losses).mean()


def flat_gradient(model, loss):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))]).double()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_sft_probe_masks_prompts_and_is_the_same_for_every_model(lab, ranks):
    anneal = {"tokens": 256, "mix": {"pairs": 1, "web": 1}}
    lab.change(train={"micro_batch": 1}, data={"holdout_tokens": 60})
    lab.change(stages={"anneal": anneal, "tune": TUNE | {"from": ["base", "anneal"], "sft": {"data": "pairs"}}})
    lab.run("--procs", ranks, ranks=ranks)
    batches = [
        [lab.json("explain", f"tune-{name}", "--step", n)["sequences"] for n in (1, 2)] for name in ("base", "anneal")
    ]
    assert batches[0] == batches[1]
    rows = [int(sequence["documents"][0]["id"].rpartition(":")[2]) - 1 for batch in batches[0] for sequence in batch]
    examples = [[*drawn(4, 120, 200, 210)[row], EOD] for row in rows]
    model = load(lab.stage() / "hf")
    assert lab.metrics("tune-anneal")[0]["loss"] == pytest.approx(masked_loss(model, examples[:4]).item(), abs=1e-4)

    held_out = {
        name: [ids.astype(int) for ids in TokenizedDataset(lab.work / "data" / name).held_out()]
        for name in ("web", "pairs")
    }
    anchor = [ids[at : at + 32] for ids in held_out["web"] for at in range(0, len(ids), 32)]
    gradients = [flat_gradient(model, loss) for loss in (masked_loss(model, examples), mean_loss(model, anchor)[0])]
    probe = read(lab, "tune", "probe.json")["models"]["anneal"]
    tuned = load(lab.stage("tune-anneal") / "hf")
    assert probe["gradient_cosine"] == pytest.approx(torch.cosine_similarity(*gradients, dim=0).item(), abs=1e-4)
    assert probe["target_loss"] == pytest.approx(masked_loss(tuned, held_out["pairs"]).item(), abs=1e-4)
    assert probe["anchor_loss"] == pytest.approx(mean_loss(tuned, anchor)[0].item(), abs=1e-4)


@pytest.mark.slow
def test_an_integration_test_can_be_judged_after_sft(lab):
    mixes = {"now": {"web": 1}, "new": {"0%": {"web": 1}, "100%": {"useful": 1}}}
    trial = {"integration": {"mixes": mixes}, "tokens": 256, "seeds": [1, 2], "judge_after": "tune"}
    lab.change(stages={"trial": trial, "tune": TUNE}).run("trial")
    (target,) = read(lab, "trial")["new"]["targets"]
    after = [read(lab, f"tune-trial-new-seed{n}", "evals.json")["capabilities"]["math"]["loss"] for n in (1, 2)]
    assert target["by_seed"] == pytest.approx(after)
    lab.change(stages={"trial": {"integration": {"objective": {"math": 3, "general": 1}}}}).command("report")
    (both,), (guard,) = (read(lab, "trial")["new"][key] for key in ("targets", "guards"))
    assert both["gain"] == pytest.approx(0.75 * target["gain"] - 0.25 * guard["forgetting"])


@pytest.mark.slow
def test_a_proposal_keeps_to_its_limits_runs_and_is_never_overwritten(lab):
    design = {"anchor": "web", "candidates": ["useful", "useless"], "runs": 6, "for_tokens": 4096, "min_anchor": 0.3}
    lab.change(stages={"search": {"fit_mix": design, "tokens": 768}}, sources={"useful": {"max_epochs": 0.4}}).run()
    fit = read(lab, "search", "fit.json")
    path = lab.stage("search") / "proposal.yaml"
    assert fit["at_their_limit"][0] == "useful" and fit["mix"]["web"] >= 0.3
    assert f"off by {fit['fits'][0]['held_out_error']:.4f}" in path.read_text()
    lab.recipe = load_recipe(str(path)).written
    epochs = lab.json("plan")["steps"][-1]["sources"]["useful"]["epochs"]
    assert 0.3 < epochs <= 0.4 and lab.recipe["stages"]["search-mix"]["mix"] == fit["mix"]
    path.write_text(edited := path.read_text() + "# mine\n")
    lab.command("report")
    assert path.read_text() == edited
    lab.change(stages={"search": {"fit_mix": {"for_tokens": 5000}}}).command("report")
    assert [backup.read_text() for backup in path.parent.glob("proposal-before-*")] == [edited]
    lab.change(stages={"search": {"fit_mix": {"for_tokens": "1M"}}}).command("report")
    assert "cannot fill" in read(lab, "search", "fit.json")["reason"] and not path.exists()
    for tokens in (1024, 1280):
        lab.change(stages={"search": {"fit_mix": {"for_tokens": tokens}}})
        assert "Outdated: search: stages.search was changed" in lab.command("status")
        lab.command("report")
        assert load_recipe(str(path)).stages["search-mix"].tokens == tokens and "proposed mix" in lab.command("status")


def test_guards_report_forgetting_against_the_parent_and_losses_come_in_bits_per_byte(lab):
    stages = {
        "anneal": {"tokens": 4096, "mix": {"web": 1}},
        "drift": {"from": "anneal@75%", "tokens": 2048, "mix": {"useless": 1}},
    }
    printed = lab.change(stages=stages, evals={"general": {"guard": {"tolerance": 0.1}}}).run()
    before = read(lab, "anneal", "evals-step-24.json")
    after = read(lab, "drift", "evals.json")
    (guard,) = read(lab, "drift", "guards.json")["guards"]
    assert guard["forgetting"] == pytest.approx(after["heldout_loss"]["web"] - before["heldout_loss"]["web"])
    assert not guard["holds"] and "BROKEN" in printed and read(lab, "anneal", "guards.json")["guards"][0]["holds"]
    # Twenty tokens are predicted: nineteen words of four letters with spaces between, and the end.
    math_scores = after["capabilities"]["math"]
    assert math_scores["bits_per_byte"] == pytest.approx(math_scores["loss"] * 20 / math.log(2) / (19 * 5 - 1))


def test_arms_go_to_slurm_like_any_stage(lab, monkeypatch):
    monkeypatch.setenv("PATH", "")
    stages = {"screen": SCREEN | {"seeds": [1], "judge_after": "tune"}, "tune": TUNE}
    lines = lab.change(stages=stages).command("submit", "--dry-run").splitlines()
    assert any(
        "train-tune-screen-useful-seed1.sbatch" in line and "export-screen-useful-seed1" in line for line in lines
    )
    assert sum(line.strip().startswith("score-") for line in lines) == 7


@pytest.mark.slow
def test_an_arm_that_a_stage_starts_from_keeps_its_masters(lab):
    onward = {"from": "screen-useful", "tokens": 128, "mix": {"web": 1}, "lr": {"peak": 0}}
    lab.change(stages={"onward": onward, "screen": SCREEN | {"seeds": [1], "tokens": 256}}).run("onward")
    a, b = (load_file(lab.stage(name) / "hf" / "model.safetensors") for name in ("onward-seed1", "screen-useful-seed1"))
    assert all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evals": {"math": None}}, "nothing says what 'useful' should improve"),
        ({"evals": {"math": {"loss": "useful"}}}, "only the held-out text of 'useful' itself"),
        ({"stages": {"screen": {"microanneal": {"anchor": "math"}}}}, "'useful' is under test, and part of the anchor"),
        ({"stages": {"screen": {"microanneal": {"candidates": ["usefull"]}}}}, "Did you mean 'useful'"),
        ({"stages": {"screen": {"judge_after": "screen"}}}, "there is no probe 'screen'"),
        ({"stages": {"next": {"from": "screen", "tokens": 128, "mix": {"web": 1}}}}, "makes several models"),
        ({"stages": {"screen-control": {"tokens": 128, "mix": {"web": 1}}}}, "is taken"),
        ({"stages": {"tune": TUNE | {"sft": "useful"}}}, "has no 'prompt' to mask"),
        ({"stages": {"tune": {"sft": "pairs", "tokens": 128}}}, "tune.lr.peak: required"),
        (
            {"stages": {"s": {"sweep": {"data": "useful", "starts": "50%", "shares": 0.5}, "from": "base"}}},
            "whole training",
        ),
        ({"evals": {"math": {"suite": "maths"}}}, "Did you mean 'math'"),
        ({"evals": {"math": {"commands": {"name": "rl", "run": "probe"}}}}, "every model would get the same score"),
    ],
)
def test_what_could_end_in_no_decision_is_refused_by_plan(lab, changes, message):
    with pytest.raises(MidtrainError, match=message):
        lab.change(stages={"screen": SCREEN}).change(**changes).command("plan")
