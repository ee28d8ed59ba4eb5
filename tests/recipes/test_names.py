"""A name is just a name, even if it holds a dot or is also a key of the schema."""

import json

import pytest

from midtrain.commands.rehearsal.miniature import scaled_stages
from midtrain.commands.rehearsal.scale import Scale
from midtrain_common.errors import MidtrainError
from recipes.expand.run_graph import RunGraph
from recipes.loading.loader import load_recipe

NAMES = ["v1.5", "1.5", "2024", "a.mix", "code", "text", "prompt", "mix", "rope", "mixes", "sft", "data", "files"]
NAMES += ["steps", "slurm", "env", "api_key_env", "extends", "tokenizer", "fit_mix", "anchor", "objective"]
RECIPE = """
base: some/model
sources:
  web: {files: web.jsonl}
  math: {files: math.jsonl}
  NAME: {files: "${DATA}/a.jsonl", text: "${price}", max_epochs: 2}
train: {seq_len: 512, batch_tokens: 2Ki, lr: {peak: 2e-4, warmup: 0}}
stages:
  NAME: {tokens: "${TOKENS}", mix: {web: 1, math: 1}, rope: {type: yarn, factor: 2}, lr: {decay: cosine}}
  trial:
    tokens: 2Ki
    integration: {mixes: {plain: {web: 1}, NAME: {web: 1, math: 1}}}
evals:
  NAME: {loss: {files: "${DATA}/b.jsonl"}, limit: 5}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    monkeypatch.setenv("TOKENS", "4Ki")

    def load(name, *overrides, child=""):
        (tmp_path / "parent.yaml").write_text(RECIPE.replace("NAME", name))
        (tmp_path / "child.yaml").write_text("extends: parent.yaml\n" + child.replace("NAME", name))
        return load_recipe(str(tmp_path / "child.yaml"), [text.replace("NAME", name) for text in overrides])

    return load


@pytest.mark.parametrize("name", NAMES)
def test_in_extends_and_variables(load, name):
    child = """
sources: {NAME: {max_epochs: 3}}
stages:
  NAME: {mix: {web: 1, NAME: 3}, rope: {theta: 5e6}, lr: {final: 1e-5}}
  trial: {integration: {mixes: {NAME: {math: 1}}}}
evals: {NAME: {limit: 7}}
"""
    recipe = load(name, child=child)
    source = recipe.sources[name]
    stage = recipe.stages[name]
    capability = recipe.evals[name]
    assert (source.files, source.text, source.max_epochs) == (["/data/a.jsonl"], "${price}", 3)
    assert (stage.mix[0].weights, stage.rope.factor) == ({"web": 0.25, name: 0.75}, None)
    assert (stage.tokens, stage.lr.decay, stage.lr.final) == (4096, "cosine", 1e-5)
    assert (capability.loss[0].files, capability.limit) == (["/data/b.jsonl"], 7)
    mixes = recipe.stages["trial"].integration.mixes
    assert {label: mix[0].weights for label, mix in mixes.items()} == {"plain": {"web": 1}, name: {"math": 1}}
    assert json.loads(json.dumps(recipe.written)) == recipe.written


@pytest.mark.parametrize("name", NAMES)
def test_in_set(load, name):
    recipe = load(
        name,
        "sources.NAME={files: b.jsonl}",
        "sources.NAME.text={a}",
        "stages.NAME={mix: {web: 1}}",
        "stages.NAME.mix.NAME=3",
        "stages.trial.integration.mixes.NAME.math=null",
    )
    source = recipe.sources[name]
    stage = recipe.stages[name]
    assert (source.files, source.text, source.max_epochs) == (["b.jsonl"], "{a}", 2)
    assert (stage.mix[0].weights, stage.rope.factor) == ({"web": 0.25, name: 0.75}, 2)
    assert recipe.stages["trial"].integration.mixes[name][0].weights == {"web": 1}


def test_set_adds_dotted_names_beside_the_names_that_they_start_with(load):
    recipe = load(
        "v1",
        "sources.web.v2.files=b.jsonl",
        "stages.v1.5={tokens: 2Ki, mix: {0%: {web: 1}}}",
        "stages.v1.5.mix.37.5%.web.v2=1",
        "stages.v1.mix.web.v2=2",
        "stages.trial.integration.mixes.v1.5={math: 1}",
        "bases.v2.5=${DATA}/model",
        "bases.v2.5.shape=config.json",
    )
    assert (recipe.sources["web"].files, recipe.sources["web.v2"].files) == (["web.jsonl"], ["b.jsonl"])
    assert [(point.at, point.weights) for point in recipe.stages["v1.5"].mix] == [
        (0, {"web": 1}),
        (0.375, {"web.v2": 1}),
    ]
    assert recipe.stages["v1"].mix[0].weights == {"web": 0.25, "math": 0.25, "web.v2": 0.5}
    assert list(recipe.stages["trial"].integration.mixes) == ["plain", "v1", "v1.5"]
    assert (recipe.bases["v2.5"].path, recipe.bases["v2.5"].shape) == ("/data/model", "config.json")


@pytest.mark.parametrize("override", ["stages.v1.5.tokns=2Ki", "stages.v1.5.optimzer={clip: 1}"])
def test_a_misspelt_key_is_not_taken_for_part_of_a_name(load, override):
    with pytest.raises(MidtrainError, match=r"stages.v1.5: unknown key '\w+'. Did you mean"):
        load("v1.5", override)


def test_only_templates_keep_their_dollar_signs(load):
    python = "{python: {file: f.py, function: f, options: {code: '${DATA}', slurm: '${DATA}'}}}"
    recipe = load(
        "a",
        "bases.code=${DATA}/model",
        f"sources.a.steps=[{python}, {{join_repository: {{repo: '${{DATA}}'}}}}]",
        "evals.a.by_position={length: 64}",
        "evals.a.by_position.text={files: '${DATA}/long.jsonl'}",
    )
    python, join = recipe.sources["a"].steps
    assert (python.options, join.repo) == ({"code": "/data", "slurm": "/data"}, "${DATA}")
    assert recipe.bases["code"].path == "/data/model"
    assert recipe.evals["a"].by_position.text[0].files == ["/data/long.jsonl"]


@pytest.mark.parametrize("name", ["1.5", "mix", "slurm"])
def test_in_a_rehearsal(load, name):
    recipe = load(name, "stages.trial=null", "stages.NAME.slurm.env.TOKEN=canary")
    stage = scaled_stages(RunGraph(recipe), Scale(512, 6))["stages"][name]
    assert (stage["mix"], stage["lr"]["decay"], stage["seq_len"]) == ({"web": 1, "math": 1}, "cosine", 128)
    assert "slurm" not in stage
