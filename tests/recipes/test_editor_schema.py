"""The JSON Schema for editors agrees with the loader, on what it accepts and on what it refuses."""

import subprocess
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

from midtrain_common.errors import MidtrainError
from recipes.loading.loader import SHIPPED, load_recipe, slurm_settings
from recipes.reference import json_schema

PARENT = """
base: some/model
sources: {web: {files: web.jsonl}, math: {files: math.jsonl, prompt: "{q}"}}
train: {seq_len: 512, batch_tokens: 2Ki, lr: {peak: 2e-4, warmup: 0}}
stages:
  anneal: {tokens: 20K, mix: {web: 1, math: 1}}
  trial: {tokens: 20K, integration: {mixes: {a: {web: 1}, b: {math: 1}}}}
evals: {math: {loss: [math]}}
"""
ACCEPTED = [
    "stages: {anneal: {tokens: 100B}}",
    "stages: {anneal: {tokens: 1e9, seq_len: 1ki, batch_tokens: 1.024 M}}",
    "stages: {anneal: {tokens: '${COUNT}', seeds: ['${COUNT}'], precision: '${PRECISION}'}}",
    "train: {micro_batch: '2', recompute: yes, z_loss: '1e-4', lr: {peak: '${COUNT}'}}",
    "train: {lr: {warmup: 2 steps, decay: wsd, cooldown: 12.5%}, save_every: 30min, timeout: 2h}",
    "train: {instance_filter: true, optimizer: {skip_step: {sigma: 4}, betas: [0.8, 0.9]}}",
    "train: {instance_filter: false, lr: {warmup: null}}",
    "stages: {anneal: null, trial: {integration: {mixes: {c: {web: 2}}}}}",
    "stages: {anneal: {mix: {0%: {web: 1, hold: true}, 37.5%: {math: 1}}}}",
    "stages: {merged: {soup: anneal, last: 2}}",
    "stages: {tune: {sft: math, from: anneal, tokens: 2Ki, lr: {peak: 1e-5}}}",
    "stages: {screen: {microanneal: {anchor: web, candidates: math, share: 20%}, tokens: 2Ki}}",
    "stages: {timing: {from: anneal, sweep: {data: math, starts: 20%, shares: [0.25, 50%]}}}",
    "base: {init: {model_type: llama}}\ntokenizer: some/tokenizer\nbases: {other: some/other}",
    "sources: {web: {files: [a, b], steps: [gzip_ratio, length: {min: 8Ki}, mask_private: null]}}",
    "evals: {math: {loss: math, tasks: [gsm8k, {task: mmlu, num_fewshot: 5}]}}",
    "evals: {math: {loss: {files: a.jsonl}, commands: {name: mine, run: 'score {model}'}}}",
    "slurm: {time: 240, account: 123, nodes: '${COUNT}', env: {DEBUG: true, N: 1}, modules: cuda}",
    "stages: {anneal: {slurm: {time: '2-00:00:00'}}}",
]
REFUSED = [
    "train: {seq_len: banana}",
    "train: {precision: fp7}",
    "train: {seq_length: 8}",
    "train: {seq_len: 1}",
    "train: {micro_batch: 0}",
    "train: {micro_batch: 1.5}",
    "train: {recompute: full}",
    "train: {timeout: 600}",
    "train: {lr: 1e-3}",
    "train: {lr: {warmup: 5 epochs}}",
    "train: {optimizer: {betas: [0.9, 1.5]}}",
    "train: {instance_filter: {repeats: many}}",
    "stages: {anneal: {seq_len: banana}}",
    "stages: {anneal: {tokens: 100GB}}",
    "stages: {anneal: {seeds: 3}}",
    "stages: {anneal: {mix: {web: lots}}}",
    "stages: {anneal: {mix: {web: -1}}}",
    "stages: {anneal: {mix: {half: {web: 1}}}}",
    "stages: {anneal: {rope: {type: ntk}}}",
    "stages: {merged: {soup: [anneal], tokens: 2Ki}}",
    "stages: {screen: {microanneal: {anchor: web, candidates: math, share: 20}, tokens: 2Ki}}",
    "stages: {screen: {microanneal: {anchor: 3, candidates: math}, tokens: 2Ki}}",
    "sources: {web: {files: 3}}",
    "sources: {web: {text: {content: 1}}}",
    "sources: {web: {steps: [gzip]}}",
    "sources: {web: {steps: [length: {min: long}]}}",
    "sources: {web: {steps: [{gzip_ratio: {}, repetition: {}}]}}",
    "evals: {math: {tasks: [{task: mmlu, shots: 5}]}}",
    "slurm: {nodes: many}",
    "slurm: {time: 4h}",
]


@pytest.fixture(scope="module")
def editor():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    return jsonschema.Draft202012Validator(json_schema())


@pytest.fixture
def child(tmp_path, monkeypatch):
    """Writes a recipe that extends PARENT with this text, and returns its path."""
    monkeypatch.setenv("COUNT", "4096")
    monkeypatch.setenv("PRECISION", "fp32")
    (tmp_path / "parent.yaml").write_text(PARENT)

    def write(text):
        path = tmp_path / "child.yaml"
        path.write_text(f"extends: parent.yaml\n{text}")
        return path

    return write


@pytest.mark.parametrize("text", ACCEPTED)
def test_both_accept(editor, child, text):
    path = child(text)
    slurm_settings(load_recipe(str(path)))
    editor.validate(YAML(typ="safe").load(path))


@pytest.mark.parametrize("text", REFUSED)
def test_both_refuse(editor, child, text):
    path = child(text)
    with pytest.raises(MidtrainError):
        slurm_settings(load_recipe(str(path)))
    assert not editor.is_valid(YAML(typ="safe").load(path))


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_accepted(editor, path):
    editor.validate(YAML(typ="safe").load(path))


def test_every_default_is_spelled_as_a_recipe_may_write_it(editor):
    assert "AdamW" in editor.schema["$defs"]["OptimizerSettings"]["properties"]["betas"]["description"]
    for section in (editor.schema, *editor.schema["$defs"].values()):
        for schema in section["properties"].values():
            if "default" in schema:
                editor.evolve(schema=schema).validate(schema["default"])


def test_loading_a_recipe_reads_no_docstrings():
    code = "from recipes.schema.recipe import Recipe; print(Recipe.model_fields['base'].description)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "None\n"
