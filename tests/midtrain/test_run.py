import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from data_prep.shards.dataset import TokenizedDataset
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from midtrain.cli import open_workspace
from midtrain.commands import doctor
from midtrain_common.errors import MidtrainError
from tests.support.corpus import EOD, tagged_documents, write_documents, write_word_tokenizer
from tests.support.models import load, mean_loss, read_whole, save_awkward

CHAIN = {
    "anneal": {"seeds": [1, 2]},
    "merged": {"soup": ["anneal"]},
    "long": {"from": "merged", "tokens": 256, "seq_len": 64, "rope": {"type": "yarn", "factor": 2}, "mix": {"web": 1}},
    "after": {"from": "long", "tokens": 128, "mix": {"code": 1}},
}


def modified(folder):
    return {
        path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts
    }


def test_the_whole_chain(project):
    tests = tagged_documents(5, 6, longest=25)
    evals = {"math": {"loss": [{"files": str(write_documents(project.folder / "test.jsonl", tests))}], "limit": 4}}
    project.change(stages=CHAIN, data={"holdout_tokens": 300}, evals=evals, train={"precision": "bf16"})
    project.change(train={"precision": "fp32"}, stages={"anneal": {"precision": "bf16"}})
    table = project.run()
    held_out = TokenizedDataset(open_workspace(str(project.path), []).shards("web")).held_out()
    pieces = [ids[at : at + 32].tolist() for ids in held_out for at in range(0, len(ids), 32)]
    for name in ("base", "merged", "after"):
        model = load(project.recipe["base"] if name == "base" else project.stage(name) / "hf")
        results = json.loads((project.stage(name) / "evals.json").read_text())
        assert results["heldout_loss"]["web"] == pytest.approx(mean_loss(model, pieces)[0].item(), abs=1e-4)
        expected = mean_loss(model, [[*ids, EOD] for ids in tests[:4]])[0].item()
        assert results["capabilities"]["math"]["loss"] == pytest.approx(expected, abs=1e-4)
        assert f"{results['heldout_loss']['web']:.3f}" in table
    config = json.loads((project.stage("after") / "hf/config.json").read_text())
    assert (config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (2, 64)

    first, second, soup, long = (
        open_reader(open_checkpoint(project.stage(name) / f"checkpoints/step-{step}"))
        for name, step in [("anneal-seed1", 4), ("anneal-seed2", 4), ("merged", 0), ("long", 2)]
    )
    name = "model.layers.1.self_attn.k_proj.weight"
    assert not torch.equal(read_whole(first, name), read_whole(second, name))
    assert torch.equal(
        read_whole(soup, name), ((read_whole(first, name).double() + read_whole(second, name)) / 2).float()
    )
    assert torch.equal(read_whole(soup, name, "exp_avg"), read_whole(first, name, "exp_avg")) and long.adam_step == 6
    assert load_file(project.stage("merged") / "hf/model.safetensors")[name].dtype == torch.bfloat16

    before = modified(project.work)
    assert "Nothing to do" in project.run() and modified(project.work) == before
    assert project.command("status").count(" done ") == 5


def test_two_stages_equal_one_when_moments_are_kept(new_project):
    whole = new_project()
    halves = new_project()
    for project in (whole, halves):
        write_documents(project.folder / "web.jsonl", [list(range(31))] * 40)
        project.change(train={"lr": {"decay": "constant"}, "precision": "bf16"}, stages={"anneal": {"mix": {"web": 1}}})
    whole.run()
    halves.change(stages={"rest": {"from": "anneal@50%", "tokens": 256, "mix": {"web": 1}}}).run()
    assert halves.curve("rest") == whole.curve()[4:] and halves.exported("rest") == whole.exported()


def test_plan_works_before_the_data_and_counts_epochs_along_the_lineage(project):
    project.change(stages={"more": {"from": "anneal", "tokens": 6400, "mix": {"web": 1}}})
    os.rename(project.folder / "web.jsonl", project.folder / "later")
    plan = project.json("plan")
    assert plan["steps"][1]["sources"]["web"] == {"sequences": 200, "tokens": 6400, "epochs": None}
    assert "No file matches" in plan["remarks"][0] and not project.work.exists()
    os.rename(project.folder / "later", project.folder / "web.jsonl")
    project.command("prepare")
    available = sum(len(ids) + 1 for ids in project.documents["web"])
    project.change(stages={"more": {"tokens": available // 128 * 128}})
    for command in ("plan", "run"):
        with pytest.raises(MidtrainError, match=r"stages.more: .* epochs of 'web'"):
            project.command(command)
    assert not project.stage().exists()
    epochs = project.change(sources={"web": {"max_epochs": 2}}).json("plan")["steps"][1]["sources"]["web"]["epochs"]
    # The epoch that the first stage began ends in a padded sequence.
    padding = -(available - 256) % 32
    assert epochs == pytest.approx((256 + available // 128 * 128 - padding) / available)


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"optimizer": {"state": "keep"}}, "has no Adam moments"),
        ({"lr": {"warmup": None}}, "lr.warmup must be stated"),
        ({"seq_len": 64}, "past the model's 32 positions"),
        ({"parallel": {"tensor": 4}}, "key-value heads"),
        ({"parallel": {"pipeline": 5}}, "more than the model's layers"),
    ],
)
def test_plan_refuses_what_cannot_run(project, train, words):
    with pytest.raises(MidtrainError, match=words):
        project.change(train=train).command("plan")


def test_ranks_must_divide_the_batch(project):
    with pytest.raises(MidtrainError, match="does not divide among 2"):
        project.change(train={"micro_batch": 4}).run(ranks=2)


def test_a_tokenizer_that_is_not_the_bases_is_refused(project, tmp_path):
    write_word_tokenizer(tmp_path / "other", 500)
    with pytest.raises(MidtrainError, match="other ids than the base's"):
        project.change(tokenizer=str(tmp_path / "other")).run()


def test_a_tokenizer_that_differs_in_two_rare_ids_is_refused(project, tmp_path):
    path = write_word_tokenizer(tmp_path / "other").file.path
    content = json.loads(path.read_text())
    content["model"]["vocab"] |= {"w998": 999, "w999": 998}
    path.write_text(json.dumps(content))
    with pytest.raises(MidtrainError, match="other ids than the base's"):
        project.change(tokenizer=str(path)).run()


def test_a_changed_definition_is_shown_and_restart_moves_the_work_aside(project):
    project.change(stages={"next": {"from": "anneal", "tokens": 128, "mix": {"web": 1}}}).run()
    first = project.exported()
    project.change(stages={"anneal": {"lr": {"peak": 2e-3}}})
    with pytest.raises(MidtrainError, match=r"(?s)lr.peak: was 0.001, now 0.002.*--restart anneal"):
        project.run()
    with pytest.raises(MidtrainError, match="other settings"):
        project.pieces(1)
    assert " changed " in project.command("status") and "needs --restart: lr.peak" in project.command("plan")
    with pytest.raises(MidtrainError, match="does not divide"):
        project.run("--restart", "anneal", "--set", "train.micro_batch=4", ranks=2)
    assert project.exported() == first
    project.run("--restart", "anneal")
    (aside,) = (project.work / "restarted").iterdir()
    assert (aside / "anneal/hf/model.safetensors").read_bytes() == first != project.exported()
    assert (aside / "next").is_dir()


def test_changed_text_stops_a_started_stage_whose_explanation_stays_true(project):
    project.run()
    pieces = project.pieces(2)
    write_documents(project.folder / "web.jsonl", tagged_documents(7, 200))
    with pytest.raises(MidtrainError, match=r"sources.web: its training documents changed"):
        project.run()
    assert project.pieces(2) == pieces


def test_changes_that_alter_no_result_just_continue(project, tmp_path):
    project.run()
    trained = modified(project.stage() / "checkpoints")
    shutil.move(project.folder / "web.jsonl", tmp_path / "moved.jsonl")
    project.change(
        base=str(shutil.copytree(project.recipe["base"], tmp_path / "moved")),
        sources={"web": {"files": str(tmp_path / "moved.jsonl"), "license": "MIT"}},
        train={"micro_batch": 2, "save_every": "5min", "recompute": True},
        stages={"anneal": {"tokens": 500, "mix": {"math": 0.5, "web": 0.5, "code": 0}}},
    ).run()
    assert modified(project.stage() / "checkpoints") == trained
    shutil.move(project.work, tmp_path / "elsewhere")
    assert "Nothing to do" in project.change(workdir=str(tmp_path / "elsewhere")).run()


def test_a_damaged_export_is_named_and_can_be_redone(project):
    project.run()
    whole = project.exported()
    os.truncate(project.stage() / "hf/model.safetensors", 1000)
    with pytest.raises(MidtrainError, match=r"wrong size. Delete .*hf"):
        project.run()
    shutil.rmtree(project.stage() / "hf")
    project.run()
    assert project.exported() == whole


def test_text_that_the_tokenizer_does_not_know_is_refused(project):
    (project.folder / "web.jsonl").write_text('{"text": "plain English, w1"}')
    with pytest.raises(MidtrainError, match=r"sources.web: 50% of its tokens are the unknown token"):
        project.command("prepare")


def test_a_second_writer_is_locked_out(project):
    with (
        open_workspace(str(project.path), []).locked(),
        pytest.raises(MidtrainError, match=f"in use by process {os.getpid()}"),
    ):
        project.run()


def test_doctor(project):
    words = project.command("doctor")
    assert "agree with a plain fp32 model" in words and "in transformers" in words and "All checks passed" in words


def test_doctor_compares_each_base_that_a_stage_starts_from(project, monkeypatch):
    other = save_awkward(project.folder / "other", "qwen2", num_hidden_layers=1)
    project.change(bases={"other": str(other)}, stages={"anneal": {"from": "other"}})
    true_loss = doctor.transformers_loss
    monkeypatch.setattr(doctor, "transformers_loss", lambda folder, *rest: true_loss(folder, *rest) + (folder == other))
    with pytest.raises(MidtrainError, match=r"other: it has a loss of .* They should agree"):
        project.command("doctor")
