"""Which ingredients a soup takes for one model, and whose moments it passes on."""

import shutil
from contextlib import nullcontext

import pytest
import tokenizers
import torch

from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.same_model import refuse_repeats
from megatron_ext.checkpoint.soup import Soup, check_compatible
from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM
from midtrain.checkpoint_io import OutputOptions
from midtrain.commands.soup import SoupOptions, soup
from midtrain_common.errors import MidtrainError, Stopped
from tests.megatron_ext.test_exports import converted, edit_json, edit_tensors
from tests.support.models import read_whole
from tests.support.project import Project


@pytest.fixture(scope="module")
def run(tmp_path_factory, awkward, pools):
    project = Project(tmp_path_factory.mktemp("run"), awkward["llama"], pools)
    project.change(train={"save_every": "1 step", "keep_checkpoints": 4}).run()
    return project


def check(*folders):
    refuse_repeats([open_checkpoint(folder) for folder in folders])


def test_one_model_is_refused_in_every_guise(run, tmp_path):
    checkpoint = run.stage() / "checkpoints/step-4"
    export = run.stage() / "hf"
    (tmp_path / "link").symlink_to(export)
    bare = shutil.copytree(export, tmp_path / "bare", ignore=shutil.ignore_patterns("midtrain.json"))
    bf16, fp16 = (converted(bare, tmp_path / precision, precision=precision) for precision in ("bf16", "fp16"))
    guises = [checkpoint, export, tmp_path / "link", bare, bf16, fp16, converted(bf16, tmp_path / "back", "megatron")]
    for number, first in enumerate(guises):
        for second in guises[number:]:
            with pytest.raises(MidtrainError, match="hold the same model"):
                check(first, second)
    with pytest.raises(MidtrainError, match="each once"):
        soup([str(export), run.recipe["base"], str(checkpoint)], SoupOptions(), OutputOptions(tmp_path / "soup"))


def test_steps_of_one_run_are_different_models_even_where_the_rate_was_zero(run):
    steps = [run.stage() / f"checkpoints/step-{step}" for step in (3, 4)]
    assert torch.equal(*(read_whole(open_reader(open_checkpoint(step)), EMBEDDING) for step in steps))
    check(run.stage() / "checkpoints/step-2", steps[0], run.stage() / "hf")


@pytest.mark.parametrize(("dtype", "change"), [(torch.float32, 1e-6), (torch.bfloat16, 0.05)])
def test_one_number_tells_two_models_apart(awkward, tmp_path, dtype, change):
    first = shutil.copytree(awkward["llama"], tmp_path / "first")
    edit_tensors(first, lambda tensors: tensors.update({name: tensors[name].to(dtype) for name in tensors}))
    second = shutil.copytree(first, tmp_path / "second")
    with pytest.raises(MidtrainError, match="hold the same model"):
        check(first, second)
    edit_tensors(second, lambda tensors: tensors[EMBEDDING][-1, -1].add_(change))
    check(first, second)


def test_an_amended_run_is_another_model_with_the_same_ancestors(run, new_project):
    amended = new_project("llama")
    with pytest.raises(Stopped):
        amended.run(stop_after=1)
    amended.change(stages={"anneal": {"mix": {"web": 1}}}).run("--amend")
    exports = [project.stage() / "hf" for project in (run, amended)]
    assert open_checkpoint(exports[0]).ancestors == open_checkpoint(exports[1]).ancestors
    check(*exports)


def test_a_recipe_cannot_soup_a_base_with_its_copy(project, tmp_path):
    copy = converted(project.recipe["base"], tmp_path / "copy", "megatron")
    project.change(bases={"copy": str(copy)}, stages={"anneal": None, "mean": {"soup": ["base", "copy"]}})
    with pytest.raises(MidtrainError, match=r"stages\.mean: .* hold the same model"):
        project.run()


@pytest.mark.parametrize(
    ("first", "second", "are_same"),
    [([], ["enzyme"], False), (["<|tool|>"], ["<|fim|>"], False), ([], ["<|tool|>"], True), (["cell"], ["cell"], True)],
)
def test_tokens_listed_beside_the_tokenizer_must_agree(awkward, tmp_path, first, second, are_same):
    checkpoints = []
    for name, tokens in {"first": first, "second": second}.items():
        folder = shutil.copytree(awkward["llama"], tmp_path / name)
        size = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
        listed = {size + number: {"content": token} for number, token in enumerate(tokens)}
        edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, chat_template=name)
        checkpoints.append(open_checkpoint(folder))
    with nullcontext() if are_same else pytest.raises(MidtrainError, match="have different tokenizers"):
        check_compatible(checkpoints)


@pytest.mark.slow
def test_another_runs_export_in_a_stages_place_is_damage(run, new_project):
    other = new_project("llama").change(data={"holdout_tokens": 50})
    other.run()
    shutil.copytree(run.stage() / "hf", other.stage() / "hf", dirs_exist_ok=True)
    assert "is the export of another run" in " ".join(other.command("status").split())
    shutil.rmtree(other.stage() / "scores")
    for command in ("run", "eval"):
        with pytest.raises(MidtrainError, match="is the export of another run"):
            other.command(command)
    shutil.rmtree(other.stage() / "hf")
    other.run()
    assert other.exported() != run.exported()


@pytest.mark.slow
def test_a_checkpoint_of_another_run_or_step_is_not_trained_from(run, new_project):
    other = new_project("llama").change(
        data={"holdout_tokens": 50}, train={"save_every": "1 step", "keep_checkpoints": 4}
    )
    other.run()
    shutil.rmtree(other.stage() / "hf")
    last = max((other.stage() / "checkpoints").glob("step-*"))
    for stranger, words in (
        (run.stage() / "checkpoints" / last.name, "is a checkpoint of another run"),
        (other.stage() / "checkpoints/step-1", "is the checkpoint of step 1"),
    ):
        shutil.rmtree(last)
        shutil.copytree(stranger, last)
        with pytest.raises(MidtrainError, match=words):
            other.run()


def test_moments_come_from_the_first_ingredient_with_a_share(run):
    early, late = (open_checkpoint(run.stage() / f"checkpoints/step-{step}") for step in (1, 3))
    base = open_checkpoint(run.stage() / "hf")
    mean = Soup([early, late], [0, 1])
    assert mean.adam_step == 3
    assert torch.equal(read_whole(mean, FINAL_NORM, "exp_avg"), read_whole(open_reader(late), FINAL_NORM, "exp_avg"))
    assert Soup([early, base], [0, 1]).adam_step is None and Soup([base, early, late], [0, 1, 1]).adam_step == 1
