import pytest

from midtrain_common.errors import MidtrainError
from midtrain_common.yaml_files import parse_yaml
from recipes.loading.loader import load_recipe, slurm_settings
from recipes.schema.steps.prompts import read_prompt

RECIPE = "tokenizer: t\nsources: {a: {files: a.jsonl}}\n"


def aliases(first, wrap, levels):
    later = (f"&a{n + 1} " + wrap.replace("*", f"*a{n} ") for n in range(levels))
    return f"[&a0 {first}, {', '.join(later)}]"


UNFIT = {
    "lists": (aliases("[x]", "[*, *, *, *, *, *, *, *, *]", 12), "aliases expand"),
    "merge keys": (aliases("{a: 1}", "{<<: [*, *, *, *, *, *, *, *, *]}", 12), "aliases expand"),
    "one long text": (aliases("x" * 5000, "[*, *, *, *, *, *, *, *, *]", 4), "aliases expand"),
    "a list in itself": ("&a [*a]", "alias to itself"),
    "a mapping in itself": ("&a {b: {<<: *a}}", "alias to itself"),
    "deep": ("[" * 100 + "]" * 100, "nested over"),
    "deep through aliases": (aliases("[x]", "[*]", 100), "nested over"),
    "no such date": ("2024-13-01", "not valid YAML"),
}


@pytest.mark.parametrize("place", ["recipe", "extended", "site", "prompt", "set"])
@pytest.mark.parametrize("kind", UNFIT)
def test_unfit_yaml_gets_one_message_wherever_it_stands(tmp_path, place, kind):
    value, words = UNFIT[kind]
    (unfit := tmp_path / "unfit.yaml").write_text(f"remarks: {value}\n")
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPE + ("extends: unfit.yaml\n" if place == "extended" else ""))
    readers = {
        "recipe": lambda: load_recipe(str(unfit)),
        "extended": lambda: load_recipe(str(recipe)),
        "site": lambda: slurm_settings(load_recipe(str(recipe), [f"slurm.site={unfit}"])),
        "prompt": lambda: read_prompt(None, str(unfit)),
        "set": lambda: load_recipe(str(recipe), [f"remarks={value}"]),
    }
    with pytest.raises(ValueError if place == "prompt" else MidtrainError, match=words) as caught:
        readers[place]()
    assert len(str(caught.value)) < 400


def test_ordinary_aliases_and_merge_keys_work():
    assert parse_yaml("a: &a {x: [1], y: 2}\nb: {<<: *a, y: 3}\nc: *a", "text") == {
        "a": {"x": [1], "y": 2},
        "b": {"x": [1], "y": 3},
        "c": {"x": [1], "y": 2},
    }


def test_an_error_does_not_quote_all_that_aliases_expand_to(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(f"{RECIPE}data: {aliases('[x]', '[*, *, *, *, *, *]', 5)}")
    with pytest.raises(MidtrainError, match="data: expected keys") as caught:
        load_recipe(str(recipe))
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize(("files", "words"), [(3, "extends itself"), (150, "over 100 files")])
def test_a_circle_or_a_long_chain_of_files(tmp_path, files, words):
    for number in range(files):
        (tmp_path / f"{number}.yaml").write_text(f"extends: ../{tmp_path.name}/{(number + 1) % files}.yaml")
    with pytest.raises(MidtrainError, match=words):
        load_recipe(str(tmp_path / "0.yaml"))


def test_a_key_with_a_thousand_dots(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPE)
    with pytest.raises(MidtrainError, match="nested over"):
        load_recipe(str(recipe), ["a." * 1000 + "a=1"])


def test_slurms_texts_stay_as_they_are_written(tmp_path):
    (site := tmp_path / "site.yaml").write_text("account: 0123\nnodes: &n 02\nenv: {<<: {MASK: 0022}, NODES: *n}")
    (recipe := tmp_path / "recipe.yaml").write_text(f"{RECIPE}slurm: {{site: {site}, env: {{V: 1.10, ON: true}}}}")
    settings = slurm_settings(load_recipe(str(recipe), ["slurm.env.KEY=12345e678"]))
    assert (settings.account, settings.nodes) == ("0123", 2)
    assert settings.env == {"MASK": "0022", "NODES": "02", "V": "1.10", "ON": "true", "KEY": "12345e678"}
