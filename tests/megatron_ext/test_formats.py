import json
import os
import pickle
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.checkpoint import export as export_module
from megatron_ext.checkpoint import reader as reader_module
from megatron_ext.checkpoint.formats.megatron_names import param_mappings
from megatron_ext.checkpoint.formats.olmo_core import hugging_face_config
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.config.architecture import FINAL_NORM
from midtrain.checkpoint_io import OutputOptions
from midtrain.commands.convert import convert as convert_with
from midtrain_common.errors import MidtrainError
from recipes.schema.training import ParallelConfig
from tests.support.models import FAMILIES, load, logits_alone, read_whole, save_awkward
from tests.support.shared import ORACLE

TOKENS = list(range(3, 600, 37))
STEP8 = ORACLE / "checkpoint/step8"


def convert(source, to, out, architecture=None):
    convert_with(str(source), OutputOptions(out, to, architecture=architecture and str(architecture)))
    return out


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for path in (target, *target.rglob("*")):
        path.chmod(0o755)
    return target


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(reader_module, "SLAB_ELEMENTS", 500)
    monkeypatch.setattr(export_module, "FILE_BYTES", 200_000)


@pytest.fixture
def untied_llama(tmp_path):
    return save_awkward(tmp_path / "llama", "llama", tie_word_embeddings=False, vocab_size=1024)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_round_trip_in_small_pieces_changes_nothing(awkward, tmp_path, small_slabs, family):
    back = convert(convert(awkward[family], "megatron", tmp_path / "megatron"), "hf", tmp_path / "hf")
    before = load(awkward[family]).state_dict()
    after = load(back).state_dict()
    assert len(list(back.glob("*.safetensors"))) > 1 and (back / "tokenizer.json").is_file()
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_stock_megatron_loads_a_conversion_and_a_stage(pools, project, untied_llama, tmp_path):
    architecture = open_checkpoint(untied_llama).architecture
    project.change(base=str(untied_llama), train={"parallel": {"tensor": 2}}).run(ranks=2)
    converted = convert(untied_llama, "megatron", tmp_path / "megatron")
    for ours, reference in [
        (converted, untied_llama),
        (project.stage() / "checkpoints/step-4", project.stage() / "hf"),
    ]:
        actual = pools[1].call("load_in_stock_megatron", architecture, str(ours), TOKENS)
        assert np.abs(actual - logits_alone(load(reference), [TOKENS]).numpy()).max() < 1e-4


OLMO_ONLY_KEYS = {
    f"decoder.layers.{module}.weight"
    for module in ("self_attention.post_norm", "mlp.post_norm", "self_attention.q_norm", "self_attention.k_norm")
}


@pytest.mark.parametrize("family", FAMILIES)
def test_only_olmos_norms_have_keys_that_stock_megatron_lacks(pools, awkward, family):
    architecture = open_checkpoint(awkward[family]).architecture
    keys = [mapping.key for mapping in param_mappings(architecture)]
    expected = OLMO_ONLY_KEYS if family.startswith("olmo") else set()
    assert pools[1].call("keys_not_in_stock_megatron", architecture, keys) == expected


def test_a_checkpoint_of_stock_megatron_is_read_with_its_moments(pools, project, untied_llama, tmp_path):
    folder = tmp_path / "run"
    config = untied_llama / "config.json"
    saved = (str(folder / "iter_0000002"), TOKENS, ParallelConfig(tensor=2, sequence=False))
    logits, moment = pools[2].call("save_as_megatron_lm", open_checkpoint(untied_llama).architecture, *saved)
    (folder / "latest_checkpointed_iteration.txt").write_text("2\n")
    with pytest.raises(MidtrainError, match="does not hold its architecture"):
        convert(folder, "hf", tmp_path / "hf")
    exported = load(convert(folder, "hf", tmp_path / "hf", config))
    assert np.abs(logits - logits_alone(exported, [TOKENS]).numpy()).max() < 1e-4
    project.change(base={"path": str(folder), "architecture": str(config)}, tokenizer=str(untied_llama)).run()
    weights = open_reader(open_checkpoint(folder, json.loads(config.read_text())))
    assert weights.adam_step == 2 and np.array_equal(read_whole(weights, FINAL_NORM, "exp_avg"), moment)
    assert open_reader(open_checkpoint(project.stage() / "checkpoints/step-4")).adam_step == 6


def test_olmo_core_converts_to_its_own_export_and_keeps_its_moments(tmp_path, small_slabs):
    theirs = load_file(ORACLE / "hf/model.safetensors")
    ours = load(convert(STEP8, "hf", tmp_path / "hf")).state_dict()
    assert all(torch.equal(ours[name][: len(tensor)], tensor) for name, tensor in theirs.items())
    before, after = (open_reader(open_checkpoint(path)) for path in (STEP8, convert(STEP8, "megatron", tmp_path / "m")))
    assert before.adam_step == after.adam_step == 8
    assert all(
        torch.equal(read_whole(before, name, "exp_avg_sq"), read_whole(after, name, "exp_avg_sq")) for name in theirs
    )


def test_olmo_cores_config_spellings():
    newer, older = (json.loads((STEP8 / "config.json").read_text()) for _ in range(2))
    attention = older["model"]["block"]["attention"] = older["model"]["block"].pop("sequence_mixer")
    for key in ("type", "backend", "use_head_qk_norm", "scalable_softmax", "attention_sinks"):
        del attention[key]
    attention["use_flash"] = True
    assert hugging_face_config(older) == hugging_face_config(newer)
    scaled = json.loads(json.dumps(older["model"]["block"]))
    scaled["attention"]["rope"]["scaling"] = {"factor": 4, "_CLASS_": "olmo_core.nn.rope.YaRNRoPEScalingConfig"}
    older["model"]["block_overrides"] = {"3": scaled}
    ropes = hugging_face_config(older)["rope_parameters"]
    assert (ropes["full_attention"]["factor"], ropes["sliding_attention"]["rope_type"]) == (4, "default")
    del attention["sliding_window"], older["model"]["block_overrides"]
    assert hugging_face_config(older)["model_type"] == "olmo2"
    attention["clip_qkv"] = 8.0
    with pytest.raises(MidtrainError, match="clip_qkv"):
        hugging_face_config(older)


def test_an_adam_count_that_never_advanced_gives_way_to_the_trainers(tmp_path):
    weights = open_reader(open_checkpoint(writable_copy(STEP8, tmp_path / "step8")))
    (chunk,) = weights.dcp.index.tensors["optim.state.embeddings.weight.step"].chunks
    with chunk.archive.path.open("r+b") as file:
        file.seek(chunk.archive.unpack()[1]["0"])
        file.write(bytes(4))
    reopened = open_reader(open_checkpoint(tmp_path / "step8"))
    assert (weights.note, reopened.adam_step) == (None, 8) and "never advanced" in reopened.note


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["index", "tensor"])
def test_a_pickle_in_a_checkpoint_never_runs(tmp_path, place):
    folder = writable_copy(STEP8, tmp_path / "step8")
    payload = MakesAFolder(tmp_path / "ran")
    if place == "index":
        (folder / "model_and_optim/.metadata").write_bytes(pickle.dumps(payload))
    else:
        saved = open_reader(open_checkpoint(folder)).dcp.index.tensors["model.embeddings.weight"].chunks[0].archive
        torch.save(payload, tmp_path / "payload")
        with saved.path.open("r+b") as file:
            file.seek(saved.offset)
            file.write((tmp_path / "payload").read_bytes().rjust(saved.length, b"\0"))
    with pytest.raises(MidtrainError, match=r"no whole checkpoint index|other than a tensor|damaged"):
        convert(folder, "hf", tmp_path / "hf")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop("model.layers.2.mlp.up_proj.weight"), "layers.2.mlp.up_proj.weight' is missing"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.zeros(1003)}), "holds 'lm_head.bias'"),
        (lambda tensors: tensors.update({FINAL_NORM: torch.zeros(3)}), r"has shape \(3,\)"),
        (lambda tensors: tensors[FINAL_NORM].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors["model.layers.1.self_attn.q_norm.weight"].zero_(), "q_norm.weight' ends in nothing"),
    ],
)
def test_unfit_weights_are_named(awkward, tmp_path, change, words):
    folder = writable_copy(awkward["olmo2"], tmp_path / "base")
    change(tensors := {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MidtrainError, match=words):
        convert(folder, "hf", tmp_path / "hf")


@pytest.mark.parametrize(("zero_rows", "is_refused"), [(99, False), (100, True)])
def test_zeros_beyond_any_padding_are_a_broken_download(awkward, tmp_path, monkeypatch, zero_rows, is_refused):
    monkeypatch.setattr(reader_module, "MOST_PADDING_ROWS", 100)
    folder = writable_copy(awkward["olmo2"], tmp_path / "base")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][-zero_rows:] = 0
    for name in ("mlp.down_proj", "post_feedforward_layernorm"):
        tensors[f"model.layers.1.{name}.weight"].zero_()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MidtrainError, match="is damaged") if is_refused else nullcontext():
        open_reader(open_checkpoint(folder))


def test_convert_never_writes_over_a_folder(awkward):
    with pytest.raises(MidtrainError, match="exists already"):
        convert(awkward["llama"], "hf", awkward["olmo2"])
