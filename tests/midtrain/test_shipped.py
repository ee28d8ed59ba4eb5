import hashlib
import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from braceexpand import braceexpand
from ruamel.yaml import YAML
from typer.testing import CliRunner

from midtrain.cli import app
from midtrain_common.errors import MidtrainError, NotFound
from recipes.loading.loader import SHIPPED, load_recipe
from recipes.reference import json_schema
from tests.support.corpus import write_jsonl
from tests.support.shared import DATA

NAMES = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
# Billions of tokens, from table 5 of arXiv 2512.13961.
DOLMINO = {
    **{"tinymath-mind": 0.898, "tinymath-pot": 0.241, "cranemath": 5.62, "megamatt": 1.73, "dolmino-math": 10.7},
    **{"stackedu-fim": 10.0, "cranecode": 10.0, "reddit-flashcards": 5.9, "wiki-rcqa": 3.0, "nemotron-qa": 5.0},
    **{"math-meta-reasoning": 0.381, "code-meta-reasoning": 0.459, "program-verifiable": 0.159, "qwq": 1.87},
    **{"omr-fullthoughts": 0.85, "general-reasoning": 1.87, "gemini": 0.246, "llama-nemotron": 1.25, "flan": 5.0},
    **{"openthoughts2": 1.25, "tulu3-sft": 1.1, "olmocr-hq": 4.99, "stem-crawl": 4.99, "common-crawl-hq": 22.4},
}
# How the SHA-256 begins of the distinct `data.paths` in allenai/OLMo's stage 2 configs: sorted, a line each, no scheme.
ARRAY_LISTS = {
    ("olmo2-1b", "anneal"): "201c16d7e4212309",
    ("olmo2-7b", "anneal"): "201c16d7e4212309",
    ("olmo2-13b", "anneal"): "490da32bd472ed70",
    ("olmo2-13b", "longer"): "0f757b83644a1755",
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """An empty folder, with no hub: a machine that has one must not fetch these bases."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIDTRAIN_DATA", str(DATA))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("slurm.queue.answers", lambda: False)


def midtrain(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(("name", "steps", "long"), [("olmo3-7b", 47_684, 11_921), ("olmo3-32b", 23_842, 11_921)])
def test_olmo3_has_its_published_steps_and_shares(name, steps, long):
    stages = {stage["name"]: stage for stage in json.loads(midtrain("plan", name, "--json"))["steps"]}
    first = next(iter(stages.values()))
    assert (first["steps"], stages["long"]["steps"]) == (steps, long)
    shares = {source: 100 * share for source, share in first["mix"]["0%"].items()}
    sizes = dict(DOLMINO)
    if name == "olmo3-32b":
        # Its edition has one folder for these traces.
        for traces in ("qwq", "gemini", "llama-nemotron", "openthoughts2"):
            sizes["general-reasoning"] += sizes.pop(traces)
    assert shares == pytest.approx({key: 100 * size / sum(sizes.values()) for key, size in sizes.items()}, abs=0.1)


def test_olmo_hybrid_has_its_published_steps_and_drops_rope_after_the_soup():
    stages = {stage["name"]: stage for stage in json.loads(midtrain("plan", "olmo-hybrid-7b", "--json"))["steps"]}
    assert list(stages) == ["midtrain-seed1337", "midtrain-seed683", "merged", "long"]
    assert [stages[name]["steps"] for name in stages if name != "merged"] == [23_842] * 3
    long = load_recipe("olmo-hybrid-7b", ()).stages["long"]
    assert (long.parent, long.rope.type, long.seq_len, long.schedule.warmup_steps) == ("merged", "none", 65_536, 200)


@pytest.mark.parametrize(("name", "stage"), ARRAY_LISTS)
def test_olmo2_names_exactly_the_arrays_of_ai2s_config(name, stage):
    recipe = load_recipe(name, ())
    sources = [recipe.sources[source] for source in recipe.sources_in(recipe.stages[stage])]
    urls = sorted(url for source in sources for pattern in source.indexed for url in braceexpand(pattern))
    lines = "".join(f"{url.removeprefix('https://')}\n" for url in urls)
    assert hashlib.sha256(lines.encode()).hexdigest().startswith(ARRAY_LISTS[name, stage])


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("olmo")])
def test_an_olmo_recipe_keeps_ai2s_moments_and_fits_a_gpu_of_80_gb(name):
    recipe = load_recipe(name, ())
    assert recipe.base.path.startswith("https://olmo-checkpoints.org/")
    first = next(iter(recipe.stages.values()))
    assert (first.optimizer.state, first.schedule.warmup_steps) == ("keep", 0)
    assert bool(first.instance_filter) == (name not in ("olmo2-32b", "olmo3-7b", "olmo3-screen"))
    estimates = [step.get("estimate") or {} for step in json.loads(midtrain("plan", name, "--json"))["steps"]]
    assert 0 < max(estimate.get("memory_per_gpu", 0) for estimate in estimates) < 72e9


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_recipe_fits_the_schema_and_passes_a_dry_run(name, tmp_path):
    jsonschema.validate(YAML(typ="safe").load(SHIPPED / f"{name}.yaml"), json_schema())
    midtrain("submit", name, "--dry-run")
    assert list(tmp_path.glob("runs/*/slurm/*-dry-run/train-*.sbatch"))


def test_a_dry_run_needs_no_weights_where_only_the_config_is_cached(project, monkeypatch):
    snapshot = Path(project.recipe["base"])

    def download(name, _revision, patterns):
        if any("safetensors" in pattern for pattern in patterns):
            raise NotFound(f"'{name}' has no cached weights.")
        return snapshot

    monkeypatch.setattr("midtrain.workdir.hub.download", download)
    printed = project.change(base="someone/model").command("submit", "--dry-run")
    assert "train-anneal.sbatch" in printed and "has no cached weights" in printed


def test_the_schema_knows_a_wrong_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"train": {"seq_length": 8}}, json_schema())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "last"),
    [
        pytest.param("olmo2-13b", "merged", marks=pytest.mark.exhaustive),
        pytest.param("olmo3-7b", "long", marks=pytest.mark.exhaustive),
        pytest.param("olmo-hybrid-7b", "long", marks=pytest.mark.exhaustive),
        ("llama3", "final"),
        ("phi35", "long"),
        ("starter", "merged"),
        pytest.param("bridges-c4", "pretrain-seed2", marks=pytest.mark.exhaustive),
        ("bridges", "mathematics-control-at83.916084-seed2"),
    ],
)
def test_a_rehearsal_runs_to_the_end_and_says_what_it_made_up(name, last, tmp_path):
    command = [sys.executable, "-m", "midtrain", "run", name, "--rehearse"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    folder = tmp_path / "runs" / "rehearsals" / name
    assert (folder / "stages" / last / "hf" / "model.safetensors").is_file()
    assert "Generated text stands in for sources that are not here" in (folder / "report.html").read_text()
    assert not (tmp_path / "runs" / name / "stages").exists()


def test_a_rehearsal_deletes_no_other_folder(tmp_path):
    (mine := tmp_path / "runs/rehearsals/quickstart/mine.txt").parent.mkdir(parents=True)
    mine.touch()
    with pytest.raises(MidtrainError, match="is no rehearsal"):
        midtrain("run", "quickstart", "--rehearse")
    assert mine.exists()


def test_init_reads_each_kind_of_file_and_overwrites_nothing(tmp_path):
    rows = {
        "anchor": {"Content": "Some text. " * 90},
        "math": {"question": "One and one? " * 40, "answer": "Two."},
        "tools": {"messages": [{"role": "user", "content": "Hello. " * 40}]},
    }
    kinds = [f"{kind}={write_jsonl(tmp_path / f'{kind}: a.jsonl', [row] * 400)}" for kind, row in rows.items()]
    midtrain("init", *kinds, "--base", "some/model")
    recipe = load_recipe("recipe.yaml", ())
    assert (recipe.sources["anchor1"].text, recipe.sources["math1"].text) == ("{content}", "{question}\n{answer}")
    assert recipe.sources["tools1"].instruction and len(recipe.sources["tools1"].steps) == 1
    assert recipe.evals.keys() == {"math", "general"} and recipe.stages["anneal"].tokens < 100_000
    assert json.loads((tmp_path / "midtrain.schema.json").read_text()) == json_schema()
    for arguments, message in (
        (kinds, "exists already"),
        ([kinds[1], "--out", "b.yaml"], "Give anchor=FILES"),
        (["maths=a.jsonl", "--out", "b.yaml"], "Did you mean 'math'"),
    ):
        with pytest.raises(MidtrainError, match=message):
            midtrain("init", *arguments, "--base", "some/model")
