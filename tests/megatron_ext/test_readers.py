"""Exports in other programs: each computes what midtrain's reference does, or fails, as the export's card says.

`make readers` installs those programs, each in a folder of its own that goes in front of this environment.
"""

import json
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from data_prep.tokenization.tokenizer import SAMPLE_TEXTS, Tokenizer, TokenizerFile
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.record import read_record
from megatron_ext.config import serving
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.families import model_types
from megatron_ext.config.sizes import FULL_ATTENTION
from megatron_ext.ops.reference import reference_logits
from megatron_ext.ops.rope import rope_cos_sin
from midtrain_common.errors import MidtrainError
from recipes.schema.rope import Rope
from tests.support.models import FAMILIES, awkward_config, read_whole, save_awkward
from tests.support.shared import TESTS
from tests.support.tokenizer_kinds import KINDS, LINES, make_tokenizer

INSTALLED = Path(os.environ.get("MIDTRAIN_READERS", TESTS.parent / ".readers"))
# Each reader's mode, its folders, and the version of transformers that it must then find.
PROGRAMS = {
    serving.TRANSFORMERS_4: ("transformers", ["transformers-4.57"], "4.57."),
    serving.EARLY_TRANSFORMERS_5: ("transformers", ["transformers-5.12"], "5.12."),
    serving.TRANSFORMERS_5: ("transformers", [], "5."),
    serving.OLD_VLLM: ("vllm", ["vllm-0.19", "transformers-4.57"], "4.57."),
    serving.VLLM: ("vllm", ["vllm-0.36"], "5."),
    serving.SGLANG: ("sglang", ["sglang-1.0"], "5.19."),
}
ORIGINAL_LENGTH = 32
SIZES = {"hidden_size": 32, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
FACTORS = {"long_factor": [1, 1.2, 1.5, 2, 3, 3.5, 4, 4.2], "short_factor": [1.1] * 8}
# All are trained at 96 tokens, which is more than a factor of 2 covers.
ROPES = {
    "unscaled": {},
    "raised base": {"theta": 8e6},
    "linear": {"type": "linear", "factor": 4},
    "llama3": {"type": "llama3", "factor": 4},
    "yarn": {"type": "yarn", "factor": 4},
    "odd yarn": {"type": "yarn", "factor": 2, "attention_factor": 1.4, "beta_fast": 3},
    "longrope": {"type": "longrope", "factor": 4, **FACTORS},
    "short longrope": {"type": "longrope", "factor": 2, **FACTORS},
}
CASES = {f"{family}, {name}": (family, {}, rope) for family in FAMILIES for name, rope in ROPES.items()}
OTHER_THETA = {"rope_theta": 3e4}
CASES |= {
    "llama, longrope with its own scaling": ("llama", {}, ROPES["longrope"] | {"attention_factor": 1.5}),
    "olmo3, yarn on all layers": ("olmo3", {}, ROPES["yarn"] | {"layers": "all"}),
    "olmo3, raised base on all layers": ("olmo3", {}, {"theta": 8e6, "layers": "all"}),
    "olmo3 of another theta, yarn": ("olmo3", OTHER_THETA, ROPES["yarn"]),
    "olmo2 with wide heads": ("olmo2", {"hidden_size": 24}, {}),
}
# These families get RoPE as Llama does, so CI takes only the cases in which they differ.
PARTIAL_FACTORS = {
    share: {key: factors[: int(8 * share)] for key, factors in FACTORS.items()} for share in (0.25, 0.75)
}
PARTIAL_PHI3 = {"partial_rotary_factor": 0.75}
CASES |= {
    "qwen2 with wide heads": ("qwen2", {"hidden_size": 24}, {}),
    "mistral, raised base": ("mistral", {}, ROPES["raised base"]),
    "smollm3, yarn": ("smollm3", {}, ROPES["yarn"]),
    "phi3, short longrope": ("phi3", {}, ROPES["short longrope"]),
    "phi3 with partial RoPE, longrope": ("phi3", PARTIAL_PHI3, ROPES["longrope"] | PARTIAL_FACTORS[0.75]),
    "gpt_neox, raised base": ("gpt_neox", {}, ROPES["raised base"]),
    "gpt_neox, yarn": ("gpt_neox", {}, ROPES["yarn"]),
    "olmoe, raised base": ("olmoe", {}, ROPES["raised base"]),
    "qwen3_moe, yarn": ("qwen3_moe", {}, ROPES["yarn"]),
    "olmo_hybrid without RoPE": ("olmo_hybrid", {}, {"type": "none"}),
}
ALL_CASES = CASES | {
    f"{family}, {name}": (family, {}, rope | (PARTIAL_FACTORS[0.25] if family == "gpt_neox" and "long" in name else {}))
    for family in ("qwen2", "mistral", "smollm3", "phi3", "gpt_neox", "olmoe", "qwen3_moe", "olmo_hybrid")
    for name, rope in ROPES.items()
    if family != "phi3" or rope.get("type") in (None, "longrope")
}
ALL_CASES |= {
    "mistral with wide heads and no window": ("mistral", {"hidden_size": 24, "sliding_window": None}, {}),
    "olmo_hybrid with wide heads": ("olmo_hybrid", {"hidden_size": 24}, {}),
    "qwen3_moe with wide heads": ("qwen3_moe", {"hidden_size": 24}, {}),
    "smollm3 with wide heads": ("smollm3", {"hidden_size": 24}, {}),
    "phi3 with partial RoPE, raised base": ("phi3", PARTIAL_PHI3, ROPES["raised base"]),
    "phi3, longrope with its own scaling": ("phi3", {}, ROPES["longrope"] | {"attention_factor": 1.5}),
    "gpt_neox with whole RoPE, yarn": ("gpt_neox", {"rotary_pct": 1.0}, ROPES["yarn"]),
}
TOKENIZERS = [*KINDS, "saved by transformers 5"]
TEXTS = [*SAMPLE_TEXTS, LINES[0], " the", "the</s>the <|fim_prefix|>a"]


def extended(architecture, changes, rope):
    if "rope_theta" in changes:
        architecture = architecture.with_config(rope_parameters=None, **changes)
    return architecture.with_rope(Rope(**rope), 96)


def base_fields(changes):
    return SIZES | {key: value for key, value in changes.items() if key != "rope_theta"}


def write_tokenizer(folder, kind):
    if kind in KINDS:
        return make_tokenizer(folder, kind)
    from transformers import PreTrainedTokenizerFast

    path = make_tokenizer(folder, "byte_level").file.path
    saved = PreTrainedTokenizerFast(tokenizer_file=str(path), eos_token="</s>", extra_special_tokens=["<tool_call>"])
    saved.save_pretrained(folder)
    return Tokenizer(TokenizerFile(path))


@pytest.fixture(
    scope="module", params=[CASES, pytest.param(ALL_CASES, marks=pytest.mark.exhaustive)], ids=["ci", "all"]
)
def exports(request, tmp_path_factory):
    """Each case's request to the readers, and the architecture and weights that were exported."""
    folder = tmp_path_factory.mktemp("exports")
    base = cache(lambda family, **sizes: save_awkward(folder / f"{family}{sizes}", family, **sizes))
    cases = {}
    for name, (family, changes, rope) in request.param.items():
        reader = open_reader(open_checkpoint(base(family, **base_fields(changes))))
        reader.architecture = architecture = extended(reader.architecture, changes, rope)
        export(reader, folder / name, "fp32", None, {})
        config = json.loads((folder / name / "config.json").read_text())
        lengths = [ORIGINAL_LENGTH, config.get("model_max_length", architecture.max_length)]
        documents = [list(range(3, 1000, 7))[:length] for length in (ORIGINAL_LENGTH, ORIGINAL_LENGTH + 1, 96)]
        asked = {"folder": folder / name, "documents": documents, "lengths": lengths}
        cases[name] = (asked, architecture, {key: read_whole(reader, key) for key in reader.shapes})
    return cases


@pytest.fixture(scope="module")
def tokenizer_exports(tmp_path_factory, awkward):
    """Each kind of tokenizer, and an export that holds it."""
    folder = tmp_path_factory.mktemp("tokenizers")
    bases = {(kind, kind): awkward["llama"] for kind in TOKENIZERS}
    # transformers has rules of its own for the tokenizers of these families.
    for family in ("qwen2", "mistral", "phi3", "gpt_neox"):
        bases[f"{family}'s", "byte_level"] = save_awkward(folder / family, family, **SIZES)
    cases = {}
    for (name, kind), base in bases.items():
        tokenizer = write_tokenizer(folder / name, kind)
        (saved := folder / name / "saved").mkdir()
        tokenizer.save(saved)
        export(open_reader(open_checkpoint(base)), folder / name / "hf", "fp32", saved, {})
        cases[name] = (tokenizer, folder / name / "hf")
    return cases


@pytest.fixture(scope="module")
def answers_of(exports, tokenizer_exports, tmp_path_factory):
    """A function that gives a reader's answers to all requests. Each reader runs once."""

    @cache
    def ask(reader):
        mode, names, version = PROGRAMS[reader]
        if not all((INSTALLED / name).is_dir() for name in names):
            pytest.skip("needs `make readers`")
        requests = {name: request for name, (request, _, _) in exports.items()}
        if mode == "transformers":
            requests |= {kind: {"folder": folder, "texts": TEXTS} for kind, (_, folder) in tokenizer_exports.items()}
        folder = tmp_path_factory.mktemp("reader")
        (folder / "requests").write_bytes(pickle.dumps(requests))
        environment = {"PYTHONPATH": os.pathsep.join(str(INSTALLED / name) for name in names), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, TESTS / "readers/read_exports.py", mode, "requests", "answers"]
        subprocess.run(command, cwd=folder, env=os.environ | environment, check=True)
        answers = pickle.loads((folder / "answers").read_bytes())
        assert answers["version"].startswith(version)
        return answers

    return ask


def trained_cos_sin(architecture, length):
    positions = torch.arange(length)
    lengths = torch.full_like(positions, length)
    ropes = [architecture.rope_of(n) for n in range(architecture.num_layers)]
    if architecture.spec.model_type == "olmo_hybrid":
        ropes = filter(None, ropes)
    else:
        # Servers run a model with layers that have no RoPE through transformers, which hands those the tables too.
        ropes = [rope or architecture.ropes[FULL_ATTENTION] for rope in ropes]
    return [torch.cat(rope_cos_sin(rope, architecture.head_dim, positions, lengths), 1) for rope in ropes]


def outcome(mode, answer, request, architecture, weights):
    """Returns what a reader did with an export: `fails`, `agrees` or `differs`."""
    if isinstance(answer, str):
        return "fails"
    if mode == "transformers":
        expected = [reference_logits(architecture, weights, torch.tensor(ids)) for ids in request["documents"]]
    else:
        answer = [table for layers in answer for table in layers]
        expected = [table for length in request["lengths"] for table in trained_cos_sin(architecture, length)]
    errors = [(ours - theirs).abs().max() for ours, theirs in zip(expected, answer, strict=True)]
    return "agrees" if all(error < 2e-4 for error in errors) else "differs"


@pytest.mark.slow
@pytest.mark.parametrize("reader", serving.READERS)
def test_each_reader_does_what_the_card_says(exports, answers_of, reader):
    surprises = {}
    for name, (request, architecture, weights) in exports.items():
        verdict = read_record(request["folder"])["readers"][reader]
        assert f"| {reader} | {verdict} |" in (request["folder"] / "README.md").read_text()
        if verdict == serving.UNCHECKED:
            continue
        promised = {serving.FAILS: "fails", serving.MISREADS: "differs"}.get(verdict, "agrees")
        answer = answers_of(reader)[name]
        if (actual := outcome(PROGRAMS[reader][0], answer, request, architecture, weights)) != promised:
            surprises[name] = answer if actual == "fails" else actual
    assert surprises == {}


@pytest.mark.slow
@pytest.mark.parametrize("reader", [reader for reader, (mode, _, _) in PROGRAMS.items() if mode == "transformers"])
def test_each_transformers_gives_the_ids_of_training(tokenizer_exports, answers_of, reader):
    for kind, (tokenizer, _) in tokenizer_exports.items():
        assert not isinstance(answers_of(reader)[kind], str), (kind, answers_of(reader)[kind])
        encodings, eos = answers_of(reader)[kind]
        assert eos == tokenizer.eod
        assert all(encoding.keys() == {"input_ids", "attention_mask"} for encoding in encodings), kind
        ids = [encoding["input_ids"] for encoding in encodings]
        # Training spells out a control token that a text holds, and a prompt does not. There, compare the readers.
        assert ids[:-1] == [document[:-1] for document in tokenizer.encode_documents(TEXTS[:-1])], kind
        assert encodings[-1] == answers_of(serving.TRANSFORMERS_5)[kind][0][-1], kind


def test_every_family_is_tested_with_the_readers():
    assert set(serving.TESTED_FAMILIES) == set(model_types()) == {family for family, _, _ in CASES.values()}


@pytest.mark.parametrize("name", ALL_CASES)
def test_midtrain_reads_the_same_model_back_and_leaves_no_stale_field(name):
    family, changes, rope = ALL_CASES[name]
    base = Architecture.from_config(json.loads(awkward_config(family, **base_fields(changes)).to_json_string()))
    architecture = extended(base, changes, rope)
    read_back = Architecture.from_config(json.loads(json.dumps(serving.served_config(architecture))))
    assert (read_back, read_back.max_length) == (architecture, architecture.max_length)
    again = Rope(type="longrope" if family == "phi3" else "yarn", factor=16, original_length=16)
    if rope.get("type") == "none":
        again = again.model_copy(update={"theta": 5e5})
    assert serving.served_config(read_back.with_rope(again, 96)) == serving.served_config(
        architecture.with_rope(again, 96)
    )


@pytest.mark.parametrize(
    ("scaling", "fields", "words"),
    [
        ({"attn_factor": 0.9}, {}, "attn_factor is 0.9"),
        ({"long_mscale": 1.2}, {}, "long_mscale is 1.2"),
        ({"original_max_position_embeddings": 16}, {"original_max_position_embeddings": 8}, "both 8 and 16"),
    ],
)
def test_a_config_that_readers_would_disagree_on_is_refused(scaling, fields, words):
    config = json.loads(awkward_config("llama").to_json_string()) | fields
    with pytest.raises(MidtrainError, match=words):
        Architecture.from_config(config | {"rope_scaling": {"rope_type": "yarn", "factor": 2} | scaling})
