import pytest

from midtrain_common.errors import MidtrainError
from recipes.expand.run_graph import RunGraph
from recipes.expand.runs import CheckpointRef
from recipes.loading.loader import SHIPPED, load_recipe
from recipes.schema.units import parse_count

RECIPE = """
base: some/model
sources:
  web: {files: web.jsonl, bucket: anchor}
  math: {files: math.jsonl, text: "{question} costs ${price}"}
train: {seq_len: 512, batch_tokens: 2Ki, lr: {peak: 2e-4, warmup: 0}}
stages:
  anneal:
    tokens: 20K
    seeds: [1, 2]
    lr: {decay: cosine}
    mix:
      0%: {anchor: 9, math: 1}
      12.5%: {anchor: 1, math: 1}
"""


@pytest.fixture
def load(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(RECIPE)
    return lambda *overrides: load_recipe(str(path), overrides)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("20K", 20_000),
        ("2Ki", 2048),
        ("1.5M", 1_500_000),
        ("2mi", 2**21),
        ("100 B", 10**11),
        (1e12, 10**12),
        ("1_000", 1000),
    ],
)
def test_counts(text, count):
    assert parse_count(text) == count


def test_a_stage_merges_over_the_defaults_and_rounds_up(load):
    stage = load().stages["anneal"]
    assert (stage.lr.peak, stage.lr.decay, stage.steps) == (2e-4, "cosine", 10)
    assert stage.mix[0].weights == {"anchor": 0.9, "math": 0.1}


def test_extends_merges_deeply_but_replaces_mix_rope_and_lists(tmp_path, load):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a.yaml").write_text("extends: ../recipe.yaml\nstages: {anneal: {rope: {type: yarn, factor: 2}}}")
    (tmp_path / "b.yaml").write_text(
        "extends: inner/a.yaml\nstages: {anneal: {seeds: [7], mix: {web: 1}, rope: {theta: 5e6}, lr: {final: 1e-5}}}"
    )
    stage = load_recipe(str(tmp_path / "b.yaml")).stages["anneal"]
    assert (stage.seeds, len(stage.mix), stage.rope.type, stage.rope.factor) == ([7], 1, "default", None)
    assert (stage.lr.decay, stage.lr.final) == ("cosine", 1e-5)


def test_set_changes_one_key_even_inside_a_mix(load):
    recipe = load("stages.anneal.mix.12.5%.math=3", "train.lr.peak=1e-3", "sources.web.text={a}\\n{b}")
    assert [point.weights["math"] for point in recipe.stages["anneal"].mix] == [0.1, 0.75]
    assert (recipe.stages["anneal"].lr.peak, recipe.sources["web"].text) == (1e-3, "{a}\n{b}")
    assert load("stages.anneal.seeds=null").stages["anneal"].seeds is None


def test_variables_are_expanded_but_not_in_templates(load, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    recipe = load("sources.web.files=${DATA}/web.jsonl")
    assert (recipe.sources["web"].files, recipe.sources["math"].text) == (
        ["/data/web.jsonl"],
        "{question} costs ${price}",
    )


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, load):
    clean = load()
    (tmp_path / "recipe.yaml").write_bytes(b"\xef\xbb\xbf" + RECIPE.replace("\n", "\r\n").encode())
    assert load() == clean


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.seq_length=8", "train: unknown key 'seq_length'. Did you mean 'seq_len'"),
        ("stages.anneal.optimizer.beta=1", "stages.anneal.optimizer: unknown key 'beta'"),
        ("stages.anneal.tokens=null", "stages.anneal.tokens: required"),
        ("train.lr.peak=null", "stages.anneal.lr.peak: required"),
        ("train.batch_tokens=2K", "multiple of seq_len"),
        ("train.lr.warmup=200", "write '200 steps'"),
        ("train.save_every=1000", "write '1000 steps'"),
        ("train.lr=1e-3", "such as {peak: ...}"),
        ("train.lr.peak=true", "peak is a number"),
        ("train.lr.cooldown=5%", "only with decay: wsd"),
        ("sources.web.text='{a}\\n{b}'", "double quotes"),
        ("train.lr.warmup=11 steps", "do not fit"),
        ("stages.anneal.mix={mth: 1}", "no source 'mth'. Did you mean 'math'"),
        ("stages.anneal.mix={math: -1}", "zero or more"),
        ("stages.anneal.mix={math: 0}", "above zero"),
        ("stages.anneal.mix={0.5: {math: 1}}", "not a percentage"),
        ("stages.anneal.rope={type: linear, factor: 2, beta_fast: 8}", "no use for beta_fast"),
        ("sources.web.bucket=math", "both a source and a bucket"),
        ("sources.web.files=${NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("sources.web.text=text", "names no field"),
        ("sources={../up: {files: a}}", "a name has"),
        ("base={init: config.json}", "tokenizer: required"),
        ("train.precision", "key.path=value"),
        ("train.precision=fp7", "train.precision: expected 'fp32', 'bf16' or 'fp8', found 'fp7'"),
        ("train.micro_batch=1.5", "train.micro_batch: expected a whole number, found 1.5"),
        ("train.micro_batch=0", "train.micro_batch: expected a value above 0, found 0"),
        ("train.seq_len=1", "train.seq_len: expected a value of at least 2, found 1"),
        ("train.lr.peak=2e-4x", "train.lr.peak: expected a number, such as"),
        ("train.recompute=full", "train.recompute: expected true, false, or a list from core_attn, "),
        ("train.optimizer.betas=[0.9]", "train.optimizer.betas.1: required. The list has only 1"),
        ("train.save_every=1d", "nor a time"),
        ("train.warmup=5%", "'warmup' is a key of 'train.lr'"),
        ("seq_len=512", "'seq_len' is a key of 'train'"),
        ("stages.anneal.seeds=3", "stages.anneal.seeds: expected a list, such as .*, found a number"),
        ("stages.anneal.seeds=[]", "stages.anneal.seeds: give at least 1, not 0"),
        ("stages.anneal.mix=null", "stages.anneal: nothing says what this stage does. Give it one of mix, "),
        ("stages.merged={sop: [anneal]}", "stages.merged: unknown key 'sop'. Did you mean 'soup'"),
        ("sources.web={text: {content}}", "sources.web.text: expected text, found keys with values. .* in quotes"),
        ("sources.web.text='{text'", "sources.web.text: a brace has no partner"),
        ("base={path: null, init: 5}", "^base.init: give the path of a Hugging Face config[^\n]*$"),
        ("evals.math={loss: math, limit: true}", "evals.math: limit is a number, not true"),
        ("stages.anneal.seeds=[0, true]", "seeds is a number, not true"),
        ("sources.web=web.jsonl", "sources.web: expected keys with values, such as {files: "),
        ("base.init=config.json", "base: .* not both"),
        ("slurm.gpus=8", "Did you mean 'gpus_per_node'"),
        ("workdir=[a]", "workdir: expected the path of one folder"),
    ],
)
def test_mistakes_name_their_key(load, override, words):
    with pytest.raises(MidtrainError, match=words):
        load(override)


@pytest.mark.parametrize(
    ("text", "words"), [("a: 1\na: 2", "duplicate key"), ("extends: x.yaml", "extends itself"), ("", "expected keys")]
)
def test_broken_files(tmp_path, text, words):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(MidtrainError, match=words):
        load_recipe(str(tmp_path / "x.yaml"))


@pytest.mark.parametrize(
    ("lr", "rates"),
    [
        ("{decay: linear}", {1: 0.9, 5: 0.5, 10: 0}),
        ("{decay: linear, warmup: 2 steps, final: 0.2}", {1: 0.5, 2: 1, 6: 0.6, 10: 0.2}),
        ("{decay: cosine, warmup: 4Ki}", {1: 0.5, 4: 0.853553, 6: 0.5, 10: 0}),
        ("{decay: constant, warmup: 40%}", {1: 0.25, 4: 1, 10: 1}),
        ("{decay: wsd, warmup: 2 steps, cooldown: 40%}", {1: 0.5, 6: 1, 7: 0.75, 10: 0}),
    ],
)
def test_learning_rates(load, lr, rates):
    schedule = load("train.lr.peak=1", f"stages.anneal.lr={lr}").stages["anneal"].schedule
    assert {step: schedule.at(step) for step in rates} == pytest.approx(rates, abs=1e-6)


def test_seeds_pair_and_a_soup_takes_them_all(load):
    steps = RunGraph(load("stages.soup={soup: [next]}", "stages.next={from: anneal@45%, tokens: 2Ki, mix: {web: 1}}"))
    assert list(steps.by_name) == ["anneal-seed1", "anneal-seed2", "next-seed1", "next-seed2", "soup"]
    assert steps.by_name["next-seed2"].parent == CheckpointRef("anneal-seed2", 5)
    assert steps.by_name["soup"].origins == (CheckpointRef("next-seed1"), CheckpointRef("next-seed2"))
    assert steps.checkpoints_needed("anneal-seed1") == {5}
    assert [step.name for step in steps.needed_for(["next-seed2"])] == ["anneal-seed2", "next-seed2"]


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("x={from: x, tokens: 2Ki, mix: {web: 1}}", "circle"),
        ("x={from: aneal, tokens: 2Ki, mix: {web: 1}}", "Did you mean 'anneal'"),
        ("x={from: anneal, seeds: [3], tokens: 2Ki, mix: {web: 1}}", "no seed 3"),
        ("x={soup: [anneal-seed1]}", "two or more"),
        ("x={soup: [anneal, anneal-seed1]}", "each once"),
        ("anneal-seed1={tokens: 2Ki, mix: {web: 1}}", "is taken"),
        ("base={tokens: 2Ki, mix: {web: 1}}", "is taken"),
    ],
)
def test_broken_graphs(load, stage, words):
    with pytest.raises(MidtrainError, match=words):
        RunGraph(load(f"stages.{stage}"))


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_load_by_name(path, monkeypatch):
    monkeypatch.setenv("MIDTRAIN_DATA", "data")
    assert RunGraph(load_recipe(path.stem)).by_name
