import json
from fractions import Fraction
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from megatron_ext.checkpoint.reader import round_once
from megatron_ext.checkpoint.soup import compiled_mean, greedy_shares, plain_mean
from midtrain.cli import app
from midtrain_common.errors import MidtrainError
from tests.support.corpus import EOD, tagged_documents, write_documents, write_word_tokenizer
from tests.support.in_ranks import Borrowed
from tests.support.models import load, mean_loss, save_awkward


def soup(*arguments):
    result = CliRunner().invoke(app, ["soup", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def tensors(folder):
    return load_file(folder / "model.safetensors")


def nearest_bf16(values):
    """In fp64 alone: scale to eight significant bits, and round half to even."""
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp((mantissa * 256).round() / 256, exponent).bfloat16()


def test_rounding_happens_once():
    just_past_a_tie = torch.tensor([1, -1], dtype=torch.float64) * float(1 + Fraction(1, 2**8) + Fraction(1, 2**40))
    assert round_once(just_past_a_tie, torch.bfloat16).tolist() == [1 + 2**-7, -1 - 2**-7]
    assert just_past_a_tie.float().bfloat16().tolist() == [1, -1]


def test_sixteen_bf16_checkpoints_give_the_fp64_mean_rounded_once(tmp_path):
    folders = [save_awkward(tmp_path / str(seed), "olmo3", seed, torch.bfloat16) for seed in range(16)]
    soup(*folders, "--out", tmp_path / "soup")
    ingredients = [tensors(folder) for folder in folders]
    for name, mean in tensors(tmp_path / "soup").items():
        parts = [ingredient[name] for ingredient in ingredients]
        assert torch.equal(mean, nearest_bf16(torch.stack(parts).double().mean(0)))
    assert not torch.equal(mean, sum(parts) / 16)


def test_weights_formats_and_layouts_mix(project, tmp_path):
    project.change(train={"parallel": {"tensor": 2}}).run(ranks=2)
    base = project.recipe["base"]
    soup(project.stage() / "checkpoints/step-4", base, "--weights", "3,1", "--out", tmp_path / "soup")
    trained = tensors(project.stage() / "hf")
    start = load(base).state_dict()
    for name, tensor in tensors(tmp_path / "soup").items():
        assert torch.equal(tensor, ((3 * trained[name].double() + start[name]) / 4).float())
    record = json.loads((tmp_path / "soup/midtrain.json").read_text())
    assert [entry["weight"] for entry in record["ingredients"]] == [0.75, 0.25]


def test_the_last_checkpoints_of_a_run_in_a_recipe_and_by_command(project, tmp_path):
    stages = {"anneal": {"tokens": 128 * 7, "save_every": 256}, "mean": {"soup": "anneal", "last": 3}}
    table = project.change(stages=stages, data={"holdout_tokens": 100}).run()
    record = json.loads((project.stage("mean") / "hf/midtrain.json").read_text())
    assert [entry["name"] for entry in record["ingredients"]] == ["anneal", "anneal@step-6", "anneal@step-4"]
    assert all(f"{entry['heldout_loss']['web']:.3f}" in table for entry in record["ingredients"])
    soup(project.stage(), "--last", 3, "--out", tmp_path / "soup")
    assert (tmp_path / "soup/model.safetensors").read_bytes() == project.exported("mean")


def test_greedy_takes_the_best_first_and_only_what_helps():
    def loss(shares):
        return abs(sum(share * at for share, at in zip(shares, (9, -2, 1, 5), strict=True)) / sum(shares))

    assert greedy_shares([1, 1, 1, 1], [9, 2, 1, 5], loss) == [0, 1, 1, 0]


def test_greedy_leaves_out_a_spoilt_ingredient(project, pools, tmp_path):
    good = {"tokens": 1024, "lr": {"peak": 3e-3}}
    spoilt = {"tokens": 256, "lr": {"peak": 1.0}, "mix": {"code": 1}}
    stages = {"anneal": good, "spoilt": spoilt, "best": {"soup": ["spoilt", "anneal"], "select": "greedy"}}
    project.change(stages=stages, data={"holdout_tokens": 200}).run()
    assert project.exported("best") == project.exported()
    texts = tagged_documents(8, 9, longest=25)
    loud = load(project.stage() / "hf")
    loud.lm_head.weight.data.mul_(-50)
    loud.save_pretrained(tmp_path / "loud")
    arguments = [tmp_path / "loud", project.stage() / "hf"]
    with mock.patch("midtrain.commands.soup.RankPool", lambda _: Borrowed(pools[1])):
        soup(
            *arguments, "--greedy", "--score", write_documents(tmp_path / "t.jsonl", texts), "--out", tmp_path / "soup"
        )
    record = json.loads((tmp_path / "soup/midtrain.json").read_text())
    assert [entry["weight"] for entry in record["ingredients"]] == [0, 1]
    assert record["loss"] == pytest.approx(
        mean_loss(load(tmp_path / "soup"), [[*ids, EOD] for ids in texts])[0].item(), abs=1e-3
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 2}, "layer_types"),
        ({"rope_theta": 1e6}, "RoPE"),
        ({"rms_norm_eps": 1e-3}, "norm_eps"),
        ({}, "tokenizers"),
    ],
)
def test_unlike_ingredients_are_refused(awkward, tmp_path, changes, words):
    write_word_tokenizer(save_awkward(tmp_path / "other", "olmo2", **changes), 1000 if changes else 900)
    with pytest.raises(MidtrainError, match=words):
        soup(awkward["olmo2"], tmp_path / "other", "--out", tmp_path / "soup")
    assert not (tmp_path / "soup").exists()


def test_runs_with_no_common_ancestor_are_refused(new_project, tmp_path):
    first = new_project()
    sibling = new_project().change(train={"z_loss": 0})
    stranger = new_project().change(base=str(save_awkward(tmp_path / "other", "olmo3", seed=1)))
    for project in (first, sibling, stranger):
        project.run()
    assert "0.500" in soup(first.stage() / "hf", sibling.stage() / "hf", "--out", tmp_path / "a")
    with pytest.raises(MidtrainError, match="share no ancestor"):
        soup(tmp_path / "a", stranger.stage() / "hf", "--out", tmp_path / "b")


@pytest.mark.parametrize("shares", [[1, 1, 1], [1, 1, 2], [0.3, 0.1, 2.7]])
def test_the_compiled_mean_has_every_bit_of_the_plain_one(shares):
    """Over all finite values, subnormal ones too, each beside a near one and a far one."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    values = values[values.isfinite()]
    for shifts in ((0, 1, 2), (0, 3, 131), (0, 1, 32_641)):
        parts = [values.roll(shift) for shift in shifts]
        (fast, plain) = torch.empty(2, len(values), dtype=values.dtype)
        compiled_mean(parts, shares, fast)
        plain_mean(parts, shares, plain)
        assert torch.equal(fast.view(torch.int16), plain.view(torch.int16))
