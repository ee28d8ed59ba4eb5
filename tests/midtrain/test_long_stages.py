import json
import shutil
from itertools import pairwise

import pytest

from data_prep.tokenization.tokenizer import train_tokenizer
from megatron_ext.jobs.longrope import evolve
from midtrain_common.errors import MidtrainError
from recipes.schema.rope import LongRopeSearch
from tests.support.corpus import tagged_documents, words, write_documents
from tests.support.models import load, mean_loss, save_awkward


def long_stage(project, **settings):
    project.documents["web"] = tagged_documents(0, 60, longest=250)
    write_documents(project.folder / "web.jsonl", project.documents["web"])
    stage = {"tokens": 512, "seq_len": 128, "batch_tokens": 256, "packing": "best_fit", "mix": {"web": 1}}
    return project.change(stages={"anneal": stage | {"rope": {"type": "yarn", "factor": 4}} | settings})


def with_english(project):
    """The tagged words have no tokens for the probes' text."""
    base = shutil.copytree(project.recipe["base"], project.folder / "base")
    train_tokenizer([words(ids) for ids in project.documents["web"]], 400, "<|endoftext|>", base)
    return project.change(base=str(base), sources={"web": {"max_epochs": 9}})


def test_probes_refuse_a_tokenizer_without_english(project):
    with pytest.raises(MidtrainError, match="would measure nothing"):
        long_stage(project, gate={"retrieval": 1}).run()


def test_a_factor_that_falls_short_is_remarked_on_and_the_tokenizers_limit_follows(project):
    settings = (
        with_english(long_stage(project, rope={"type": "linear", "factor": 2})).folder / "base/tokenizer_config.json"
    )
    settings.write_text(json.dumps({"eos_token": "<|endoftext|>", "model_max_length": 32}))
    assert "rope.factor 2 covers 64" in project.command("plan") and "covers 64" in project.run()
    assert json.loads((project.stage() / "hf/tokenizer_config.json").read_text())["model_max_length"] == 128


def test_the_search_keeps_its_constraints_and_finds_a_planted_optimum():
    target = (100, 100, 130, 200, 210, 390, 400, 480)
    tried = []

    def loss(factors):
        tried.append(factors)
        return sum(abs(a - b) for a, b in zip(factors, target, strict=True))

    start = [1, 1, 1.1, 1.5, 2.5, 3, 4, 4]
    assert loss(evolve([start], 4, LongRopeSearch(), loss)) < 25 < loss([round(100 * value) for value in start]) / 10
    assert all(
        factors[0] >= 100 and factors[-1] <= 500 and all(a <= b for a, b in pairwise(factors)) for factors in tried
    )


@pytest.mark.slow
def test_searched_factors_are_shared_by_seeds_and_served_as_trained(project):
    rope = {"type": "longrope", "factor": 4, "search": {"population": 24, "generations": 6, "samples": 2}}
    long_stage(project, rope=rope, seeds=[1, 2], lr={"peak": 0}).change(stages={"mean": {"soup": "anneal"}})
    assert project.run().count("the search lowered") == 1
    searched = json.loads((project.stage("anneal-seed2") / "longrope.json").read_text())
    model = load(project.stage("mean") / "hf")
    assert searched["loss"] < searched["yarn_loss"]
    assert model.config.rope_parameters["full_attention"]["long_factor"] == searched["long_factor"]
    expected = mean_loss(model, project.pieces(1, "anneal-seed2"))[0].item()
    assert project.metrics("anneal-seed2")[0]["loss"] == pytest.approx(expected, abs=1e-4)
    assert "Nothing to do" in project.run()


def test_a_mixed_window_cuts_its_share_of_sequences(project):
    long_stage(project, short_context={"share": 0.5, "seq_len": 16}, lr={"peak": 0}).run()
    cut = len(project.json("explain", "anneal", "--step", 1)["sequences"][0]["documents"])
    pieces = project.pieces(1)
    pieces = [*(piece[at : at + 16] for piece in pieces[:cut] for at in range(0, len(piece), 16)), *pieces[cut:]]
    assert project.metrics()[0]["loss"] == pytest.approx(
        mean_loss(load(project.stage() / "hf"), pieces)[0].item(), abs=1e-4
    )


def test_plan_shows_padding_and_how_much_is_long(project):
    long_stage(project, tokens=2048).command("prepare")
    plan = project.json("plan")
    lengths = [len(piece) for step in range(1, 9) for piece in project.pieces(step)]
    far = sum(position > 32 for length in lengths for position in range(length))
    assert plan["steps"][0]["context"]["beyond_window"] == pytest.approx(far / sum(lengths))
    assert plan["steps"][0]["sources"]["web"]["padding"] == pytest.approx(1 - sum(lengths) / 2048)
    assert not any("short texts" in remark for remark in plan["remarks"])
    project.change(
        sources={"math": {"steps": [{"length": {"max": 30}}]}}, stages={"anneal": {"mix": {"math": 2, "web": 1}}}
    )
    project.command("prepare")
    assert "mostly short texts joined" in project.command("plan")


def test_long_text_is_counted_from_the_length_of_the_stages_own_base(project):
    longer = save_awkward(project.folder / "longer", "llama", max_position_embeddings=256)
    long_stage(project).change(bases={"shorter": project.recipe["base"]}, base=str(longer))
    project.change(stages={"anneal": {"from": "shorter"}}).command("prepare")
    assert project.json("plan")["steps"][0]["context"]["beyond_window"] > 0


@pytest.mark.parametrize(
    ("family", "window", "is_remarked"), [("mistral", 16, True), ("mistral", 128, False), ("olmo3", 16, False)]
)
def test_plan_remarks_on_an_extension_that_no_layer_can_attend_across(project, family, window, is_remarked):
    base = save_awkward(project.folder / "windowed", family, sliding_window=window)
    remarks = long_stage(project).change(base=str(base)).json("plan")["remarks"]
    assert any(f"every layer attends to only {window} tokens" in remark for remark in remarks) == is_remarked


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        ({"short_loss": 0.05}, "above that of 'base'"),
        pytest.param({"retrieval": 1.0}, "needles that it finds is 0,", marks=pytest.mark.slow),
    ],
)
def test_a_gate_holds_back_what_follows_until_it_is_relaxed(project, gate, cause):
    later = {
        "from": "anneal",
        "tokens": 256,
        "seq_len": 256,
        "batch_tokens": 256,
        "rope": {"type": "yarn", "factor": 8},
    }
    apart = {"tokens": 128, "mix": {"math": 1}}
    with_english(long_stage(project, gate=gate, lr={"peak": 5}, seq_len=256)).change(data={"holdout_tokens": 100})
    project.change(stages={"longer": later | {"mix": {"web": 1}}, "apart": apart})
    with pytest.raises(MidtrainError, match=f"'anneal' did not pass its gate.*{cause}"):
        project.run()
    assert (project.stage("apart") / "hf").is_dir() and not project.stage("longer").exists()
    assert "'anneal' did not pass its gate" in project.command("status")
    project.change(stages={"anneal": {"gate": {"short_loss": 1e9, "retrieval": 0}}}).run()
    assert "did not pass" not in project.command("status")
    config = json.loads((project.stage("longer") / "hf/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_scaling"]["original_max_position_embeddings"]) == (256, 32)


@pytest.mark.slow
def test_long_evaluations_reach_the_table_and_the_file(project):
    long = {
        "by_position": {"text": "web", "length": 128, "bins": 4, "cut_to": 32},
        "probes": {"lengths": [512], "samples": 1},
    }
    table = with_english(long_stage(project)).change(data={"holdout_tokens": 1500}, evals={"long": long}).run()
    scores = json.loads((project.stage() / "evals.json").read_text())["capabilities"]["long"]
    assert scores["by_position"]["loss"][0] == pytest.approx(scores["by_position"]["cut_loss"][0], abs=0.05)
    assert f"{scores['by_position']['loss'][3]:.3f}" in table and "variable_tracking" in table
    assert "Nothing to do" in project.run()
