"""What a workdir saves to spare later commands some work is used, and never outlives what it was made from."""

import json
import shutil

import pytest

from data_prep.tokenization import tokenizer
from midtrain.cli import open_workspace
from midtrain.graph.build import build_graph
from midtrain.graph.scope import Scope
from tests.support.corpus import write_word_tokenizer


def workspace_of(project):
    return open_workspace(str(project.path), None)


def prepare(project):
    return project.command("prepare", "--procs", 1)


def test_a_prepare_with_nothing_to_do_loads_no_tokenizer(project, monkeypatch):
    prepare(project)
    tokenizer._load_cached.cache_clear()
    monkeypatch.setattr(tokenizer, "load_codec", None)
    assert "Nothing to do" in prepare(project)
    # Nor does `job-progress`.
    workspace = workspace_of(project)
    graph = build_graph(Scope(workspace, workspace.runs.needed_for([])))
    assert graph["shards-web"].progress() > 0


@pytest.mark.parametrize("change", ["vocabulary", "settings", "eod", "damage"])
def test_the_saved_identity_follows_the_tokenizer(project, change):
    path = write_word_tokenizer(project.folder / "tokenizer").file.path
    project.change(base=None, stages=None, tokenizer={"path": str(path)})
    workspace = workspace_of(project)
    with workspace.locked():
        before = workspace.tokenizer_identity
    other_token = workspace.tokenizer.codec.token(20)
    if change == "vocabulary":
        shutil.copy(write_word_tokenizer(project.folder / "other", words=950).file.path, path)
    elif change == "settings":
        path.with_name("tokenizer_config.json").write_text(json.dumps({"eos_token": other_token}))
    elif change == "eod":
        project.change(tokenizer={"path": str(path), "eod": other_token})
    else:
        saved = workspace.layout.tokenizer_identity
        saved.write_text(saved.read_text().replace(before.fingerprint, "0" * 16))
    workspace = workspace_of(project)
    identity, loaded = workspace.tokenizer_identity, workspace.tokenizer
    assert (identity.fingerprint, identity.revision, identity.size) == (
        loaded.fingerprint,
        loaded.revision,
        loaded.size,
    )
    assert (identity.fingerprint == before.fingerprint) == (change == "damage")


def test_held_out_texts_follow_parts_that_a_random_step_makes_again(project):
    step = project.folder / "step.py"
    step.write_text(
        "import random\n\ndef shuffled(text, fields):\n"
        "    words = text.split()\n    return ' '.join(random.sample(words, len(words)))\n"
    )
    source = {
        "files": str(project.folder / "web.jsonl"),
        "steps": [{"python": {"file": str(step), "function": "shuffled"}}],
    }
    project.change(sources={"web": source}, data={"holdout_tokens": 200})
    prepare(project)
    folder = project.work / "data/web"
    for path in folder.iterdir():
        if path.name not in ("protected", "step-inputs"):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    prepare(project)
    build = workspace_of(project).build("web")
    texts = {text for part in build.parts.finished(build.cache).parts for text in part.texts()}
    held_out = {document.text for document in build._saved_protected().held_out}
    assert held_out
    assert held_out <= texts
