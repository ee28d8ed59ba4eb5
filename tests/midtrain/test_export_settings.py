"""Files beside a base's weights that are edited after a run, or that transformers would read otherwise."""

import json
import shutil

import pytest

from midtrain.checkpoint_io import OutputOptions
from midtrain.commands.convert import convert
from midtrain_common.errors import MidtrainError


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.is_file() else {}) | changes))


@pytest.fixture
def base(awkward, tmp_path):
    return shutil.copytree(awkward["llama"], tmp_path / "model")


def add_adapter(base):
    edit_json(base / "adapter_config.json", peft_type="LORA")


def name_another_eos(base):
    edit_json(base / "special_tokens_map.json", eos_token="<|pad|>")


def add_token(base, token_id):
    edit_json(base / "added_tokens.json", apples=token_id)


def test_edits_after_a_run_are_noticed_and_lock_nothing(project, base):
    project.change(base=str(base), stages={"anneal": {"tokens": 128}})
    assert "were edited" not in project.run()
    edit_json(base / "generation_config.json", do_sample=True, temperature=0.3)
    name_another_eos(base)
    add_adapter(base)
    for output in (project.command("status"), project.run()):
        assert "generation settings were edited after these were exported: anneal" in output
        assert "tokenizer's files were edited" in output and "adapter_config.json is passed over" in output
    shutil.rmtree(project.stage() / "hf")
    assert "were edited" not in project.run()
    assert json.loads((project.stage() / "hf/generation_config.json").read_text())["temperature"] == 0.3

    # An ordinary token may change the ids of documents, so the sources are not those that the stage read.
    add_token(base, len(json.loads((base / "tokenizer.json").read_text())["model"]["vocab"]))
    assert set(project.json("status")["sources"].values()) == {"changed"}


@pytest.mark.slow
def test_a_corrected_licence_is_noticed_in_every_card_that_states_the_old_one(project, base):
    stages = {"anneal": {"tokens": 512}, "merged": {"soup": ["anneal", "base"]}}
    project.change(base=str(base), stages=stages, sources={"web": {"license": "MIT", "origin": "/old/crawl"}}).run()
    assert "were edited" not in project.change(sources={"web": {"origin": "/moved/crawl"}}).command("status")
    project.change(sources={"web": {"license": "CC-BY-NC-4.0"}})
    for output in (project.command("status"), project.run()):
        assert "labels were edited after these were exported: anneal, merged" in output
    for name in stages:
        shutil.rmtree(project.stage(name) / "hf")
    assert "were edited" not in project.run()
    assert all("CC-BY-NC-4.0" in (project.stage(name) / "hf/README.md").read_text() for name in stages)


@pytest.mark.parametrize(("edit", "words"), [(add_adapter, "holds an adapter"), (name_another_eos, "it is unclear")])
def test_a_folder_that_transformers_reads_otherwise_is_refused(project, base, tmp_path, edit, words):
    edit(base)
    with pytest.raises(MidtrainError, match=words):
        convert(str(base), OutputOptions(tmp_path / "out"))
    with pytest.raises(MidtrainError, match=words):
        project.change(base=str(base)).command("prepare", "--procs", 1)


def test_a_models_own_tokenizer_must_fit_its_embedding(base, tmp_path):
    stored = len(json.loads((base / "tokenizer.json").read_text())["model"]["vocab"])
    rows = json.loads((base / "config.json").read_text())["vocab_size"]
    edit_json(base / "added_tokens.json", **{f"new{token_id}": token_id for token_id in range(stored, rows + 1)})
    with pytest.raises(MidtrainError, match=f"tokenizer.json: it has {rows + 1:,} ids"):
        convert(str(base), OutputOptions(tmp_path / "out"))


def test_generation_settings_lose_paths_and_keep_stop_strings(base, tmp_path):
    edit_json(base / "generation_config.json", assistant_model="/home/ann/draft", stop_strings=["/end/here"])
    convert(str(base), OutputOptions(tmp_path / "out"))
    settings = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (settings["assistant_model"], settings["stop_strings"]) == ("draft", ["/end/here"])
