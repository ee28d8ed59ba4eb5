"""Hugging Face models whose weights are only in `pytorch_model.bin`, as many of Pythia's revisions are."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from midtrain.workdir import hub
from midtrain_common.errors import MidtrainError
from tests.support.models import save_awkward


def save_pickled(folder, shards=1, seed=0):
    """Saves a GPT-NeoX with a causal mask among its tensors, as Pythia has. Returns its parameters."""
    path = save_awkward(folder, "gpt_neox", seed, torch.float16) / "model.safetensors"
    parameters = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    tensors = parameters | {"gpt_neox.layers.0.attention.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)}
    files = [f"pytorch_model-{n}-of-{shards}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    weight_map = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensor for name, tensor in tensors.items() if weight_map[name] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return parameters


@pytest.mark.parametrize(
    ("location", "served", "shards"),
    [("owner/model@step8", "models/owner/model/step8", 2), ("https://files.test/step8", "hosts/files.test/step8", 1)],
)
def test_they_are_fetched_and_read_in_pieces(server, tmp_path, monkeypatch, location, served, shards):
    monkeypatch.setattr("megatron_ext.checkpoint.reader.SLAB_ELEMENTS", 5000)
    parameters = save_pickled(server.root / served, shards)
    export(open_reader(open_checkpoint(hub.fetch(location, weights=True))), tmp_path / "hf", "fp16", None, {})
    exported = load_file(tmp_path / "hf/model.safetensors")
    assert exported.keys() == parameters.keys()
    assert all(torch.equal(exported[name], parameters[name]) for name in parameters)


def test_fetch_counts_them_only_where_there_are_no_safetensors(server, tmp_path):
    save_pickled(only := server.root / "models/owner/only/main")
    save_awkward(shutil.copytree(only, server.root / "models/owner/both/main"), "gpt_neox")
    for name, file in (("owner/only", "pytorch_model.bin"), ("owner/both", "model.safetensors")):
        (download,) = hub.wanted_weights("base", name, hub.fetch(name, weights=False)).downloads
        assert download.file.url.endswith(file)
        assert [path.name for path in open_checkpoint(hub.fetch(name, weights=True)).weight_files()] == [file]
    assert not (hub.fetch("owner/both", weights=True) / "pytorch_model.bin").exists()


def test_two_revisions_are_told_apart(tmp_path):
    for seed in (1, 2):
        save_pickled(tmp_path / str(seed), seed=seed)
    assert open_checkpoint(tmp_path / "1").identity() != open_checkpoint(tmp_path / "2").identity()


def test_a_pickle_is_not_run_and_a_cut_one_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "pytorch_model.bin"
    torch.save(save_pickled(tmp_path) | {"more": MakesAFolder()}, path)
    with pytest.raises(MidtrainError, match="something other than tensors"):
        open_reader(open_checkpoint(tmp_path))
    assert not (tmp_path / "ran").exists()
    os.truncate(path, 1000)
    with pytest.raises(MidtrainError, match="is damaged"):
        open_reader(open_checkpoint(tmp_path))
