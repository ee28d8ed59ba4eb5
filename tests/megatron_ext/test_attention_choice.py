"""Choosing an attention kernel, with fakes for the GPU's kernels, and FlexAttention as far as a CPU runs it."""

import json

import pytest
import torch
from pydantic import ValidationError

from benchmarks.models import OLMO3_7B
from megatron_ext.config.architecture import Architecture
from recipes.schema.training import RuntimeConfig

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
MODEL = Architecture.from_config(OLMO3_7B | SIZES | {"sliding_window": 300, "max_position_embeddings": 1024})
SEQLENS = [1, 7, 120, 700, 3, 193, 256, 40]
on_cpus = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu` has the check `attention` for a GPU")


@pytest.fixture
def plant(pools):
    """Plants a dict of fakes on each rank, and returns those ranks."""
    used = set()

    def plant(*fakes_by_rank):
        used.add(ranks := pools[len(fakes_by_rank)])
        ranks.call("attention_side:plant", fakes_by_rank)
        return ranks

    yield plant
    for ranks in used:
        ranks.call("attention_side:plant", None)


def choose(ranks, pool="all", earlier=None):
    return ranks.call("attention_side:choices", MODEL, pool, earlier or {})


def both(name):
    return {FULL: name, SLIDING: name}


@pytest.mark.parametrize("fault", ["crashing", "wrong gradient", "not a number", "wrong when long", "wide window"])
def test_a_faulty_kernel_is_never_chosen_however_fast(plant, fault):
    ranks = plant({"torch": ("sound", 0.003), "flex": (fault, 0.001), "cudnn": ("sound", 0.002)})
    (choice,), log = choose(ranks, ["torch", "flex", "cudnn"])
    assert choice == {SLIDING: "cudnn", FULL: "flex" if fault == "wide window" else "cudnn"}
    assert "torch takes 3 ms" in log[0] and ("no kernel image" if fault == "crashing" else "flex is off by") in log[0]


@pytest.mark.slow
def test_the_ranks_agree_by_the_slowest_and_any_of_them_rules_a_kernel_out(plant):
    first = {"torch": ("sound", 3), "flex": ("sound", 1), "cudnn": ("sound", 2), "flash_3": ("sound", 4)}
    second = first | {"flex": ("crashing", 1), "cudnn": ("sound", 5), "flash_3": ("sound", 1)}
    assert choose(plant(first, second), list(first))[0] == [both("torch")] * 2


def test_an_earlier_choice_is_kept_only_while_it_is_sound_and_allowed(plant):
    ranks = plant({"torch": ("sound", 1), "flex": ("sound", 2), "cudnn": ("crashing", 0)})
    earlier = {FULL: "flex", SLIDING: "cudnn"}
    assert choose(ranks, ["torch", "flex", "cudnn"], earlier)[0] == [{FULL: "flex", SLIDING: "torch"}]
    assert choose(ranks, "auto", earlier)[0] == [both("torch")]


def test_without_a_usable_kernel_the_error_gives_each_ones_reason(plant):
    message, _ = choose(plant({"flex": ("crashing", 0)}), ["flex", "flash_3"])
    assert "flex failed with RuntimeError('no kernel image'); flash_3 needs the module flash_attn_interface" in message


@pytest.mark.parametrize(
    "settings", [{"attention": "flash"}, {"attention": []}, {"attention": "flex", "backend": "transformer_engine"}]
)
def test_a_setting_that_cannot_apply_is_refused(settings):
    with pytest.raises(ValidationError, match="attention"):
        RuntimeConfig(**settings)


@pytest.mark.slow
def test_the_kernel_check_runs_the_chosen_kernels(plant):
    ranks = plant({"flex": ("wide window", 0)})
    assert "disagree" in ranks.call("attention_side:verdict", MODEL, {SLIDING: "flex"})


@pytest.mark.slow
@on_cpus
def test_a_stage_trains_with_its_choice_and_resumes_with_it(new_project, plant):
    plain = new_project()
    plain.run()
    project = new_project().change(train={"attention": ["torch", "flex"], "save_every": "2 steps"})
    ranks = plant({"torch": ("sound", 2), "flex": ("sound", 1)})
    project.run()
    stage = project.work / "stages/anneal"
    assert json.loads((stage / "attention.json").read_text())["kernels"] == both("flex")
    calls = ranks.call("attention_side:calls")
    assert calls["flex"] > calls["torch"] and project.curve() == plain.curve()

    for path in (max((stage / "checkpoints").iterdir()), stage / "hf"):
        path.rename(project.folder / path.name)
    plant({"torch": ("sound", 1), "flex": ("sound", 2)})
    project.run()
    assert list(ranks.call("attention_side:calls")) == ["flex"] and project.curve() == plain.curve()


@pytest.mark.slow
@on_cpus
@pytest.mark.parametrize("window", [None, 4, 128, 129, 255, 256, 257, 300])
def test_flex_attentions_blocks_are_those_that_torch_finds(pools, window):
    for seqlens in (SEQLENS, [512, 512], [127, 513]):
        ours, theirs = pools[1].call("attention_side:flex_blocks", seqlens, window)
        assert ours == theirs


@pytest.mark.slow
@on_cpus
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_flex_attention_matches_the_reference(pools, is_compiled):
    for layer in (0, 3):
        errors = pools[1].call("attention_side:flex_errors", MODEL, SEQLENS, layer, is_compiled)
        assert len(errors) == (1 if is_compiled else 4) and all(error < 1e-5 for error in errors), errors
