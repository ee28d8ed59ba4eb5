"""A workdir of the first release opens, nothing in it is redone, and its stopped stage ends as it would have."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.tokenize_task import TokenizeTask
from data_prep.read.documents import each_document
from data_prep.shards.indexed_dataset import Shard
from data_prep.steps.transforms import private
from midtrain.workdir import definitions
from midtrain.workdir.stage_record import with_new_keys
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import FlattenChat
from tests.support.corpus import write_documents

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz"
FINISHED = [
    "first-seed1",
    "first-seed2",
    "merged",
    *(f"screen-{arm}-seed{n}" for arm in ("control", "math") for n in (1, 2)),
]


@pytest.fixture
def released(project, monkeypatch):
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(project.folder, filter="tar")
    # Its recipe finds the inputs through the current folder.
    monkeypatch.chdir(project.folder)
    paths = {"workdir": str(project.work), "base": str(project.folder / "base")}
    project.recipe = json.loads((project.folder / "recipe.yaml").read_text()) | paths
    return project


def stamps(project, *patterns):
    paths = (path for pattern in patterns for path in project.work.glob(pattern))
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_finished_with_the_released_losses(project):
    expected = json.loads((project.folder / "losses.json").read_text())
    assert [row["loss"] for row in project.metrics("stopped")] == pytest.approx(expected, abs=1e-5)


def read_by(project, stage, steps):
    batches = (project.json("explain", stage, "--step", step)["sequences"] for step in steps)
    return [
        (sequence["source"], piece["id"], piece["offset"] + n)
        for batch in batches
        for sequence in batch
        for piece in sequence["documents"]
        for n in range(piece["tokens"])
    ]


def test_commands_that_only_read_work_on_it_as_it_is(released):
    before = stamps(released, "data/**/*", "stages/*/stage.json")
    status = released.command("status")
    assert status.count(" done ") == len(FINISHED) and "has changed since it began" not in status
    assert [step["state"] for step in released.json("plan")["steps"]] == ["done"] * len(FINISHED) + ["started"]
    assert released.json("sources")["math"]["dropped"] == {"contaminated": 1}
    assert len(read_by(released, "stopped", [8])) == 128
    released.command("report")
    assert stamps(released, "data/**/*", "stages/*/stage.json") == before


def test_nothing_is_redone_and_the_stopped_stage_ends_with_the_released_losses(released, monkeypatch):
    monkeypatch.setattr(TokenizeTask, "do", lambda part: pytest.fail(f"{part.output} is tokenized again"))
    data = ("data/*/*/*.bin", "data/*/parts-*/*/*.bin")
    models = [f"stages/{name}/{file}" for name in FINISHED for file in ("hf/*", "metrics.jsonl", "stage.json")]
    before = stamps(released, *data, *models)
    scores = stamps(released, "stages/*/scores/*")
    losses = json.loads((released.stage("merged") / "evals.json").read_text())["heldout_loss"]
    released.run()
    assert_finished_with_the_released_losses(released)
    assert stamps(released, *data, *models) == before
    assert stamps(released, "stages/*/scores/*").items() >= scores.items()
    assert json.loads((released.stage("merged") / "evals.json").read_text())["heldout_loss"] == losses
    assert "Nothing to do" in released.run() and "changed" not in released.command("status")


@pytest.mark.slow
def test_it_can_be_moved_and_its_caches_deleted(released):
    for cache in released.work.glob("data/*/parts-*"):
        shutil.rmtree(cache)
    released.change(
        sources={"web": {"files": shutil.copy("web.jsonl", released.folder / "moved.jsonl").as_posix()}}
    ).run()
    assert_finished_with_the_released_losses(released)


@pytest.mark.slow
def test_a_new_stage_reads_what_the_released_ones_left_and_matches_are_skipped(released):
    to_come = [name for source, name, offset in read_by(released, "stopped", [7, 8]) if (source, offset) == ("web", 20)]
    leaked = [released.documents["web"][int(name[3:])] for name in to_come]
    released.change(evals={"late": {"loss": [{"files": str(write_documents(released.folder / "late.jsonl", leaked))}]}})
    released.change(stages={"next": {"from": "stopped", "tokens": 512, "mix": {"web": 1, "books": 1}}}).command(
        "prepare", "--procs", 1
    )
    foretold = read_by(released, "stopped", range(1, 9))
    released.run("next")
    stopped = read_by(released, "stopped", range(1, 9))
    assert stopped == foretold
    assert to_come and not {("web", name) for name in to_come} & {token[:2] for token in stopped}
    earlier = {*stopped, *read_by(released, "first-seed1", range(1, 5)), *read_by(released, "first-seed2", range(1, 5))}
    assert not earlier & set(read_by(released, "next", range(1, 5)))


@pytest.fixture
def mended_step(monkeypatch):
    """Today's `mask_private` gives every document of `math` another text than the release did."""

    real = private.PrivateDataMasker.apply

    def mended(masker, items, tokenizer):
        return each_document(lambda masked: masked.with_text(f"{masked.text} w7"), real(masker, items, tokenizer))

    monkeypatch.setattr(private.PrivateDataMasker, "apply", mended)
    monkeypatch.setattr("midtrain.runners.local.cpu_count", lambda: 1)


def held_out_ids(project, source):
    folder = project.work / "data" / source
    prefixes = json.loads((folder / "manifest.json").read_text())["heldout"]
    lines = [line for prefix in prefixes for line in Shard.open(folder / prefix).name_lines()]
    return [json.loads(line)["id"] for line in lines]


@pytest.mark.slow
def test_the_same_documents_are_held_out_when_deleted_parts_come_out_otherwise(released, mended_step):
    before = held_out_ids(released, "math")
    shutil.rmtree(next(released.work.glob("data/math/parts-*")))
    printed = released.command("prepare", "--procs", 1)
    assert "'math' was read again" in printed and "'math' keeps" not in printed
    assert held_out_ids(released, "math") == before


@pytest.mark.slow
def test_kept_documents_outlive_a_move_of_their_files_but_not_a_change(released, mended_step):
    released.command("prepare", "--procs", 1)
    moved = Path(shutil.copy("math.jsonl", released.folder / "moved.jsonl"))
    released.change(sources={"math": {"files": str(moved)}}).command("prepare", "--procs", 1)
    assert "has changed since it began" not in released.command("status")
    assert released.json("explain", "stopped", "--step", 1)["remarks"] == []
    moved.write_text(moved.read_text().replace("w100", "w101"))
    released.command("prepare", "--procs", 1)
    assert "sources.math: its training documents changed" in released.command("status")


@pytest.mark.slow
def test_files_moved_before_the_upgrade_get_a_message_that_names_the_cause(released, mended_step):
    Path("math.jsonl").touch()
    released.command("prepare", "--procs", 1)
    with pytest.raises(MidtrainError, match="only moved or touched"):
        released.run()


@pytest.mark.slow
@pytest.mark.parametrize("task_bytes", [None, 3000])
def test_the_released_near_copies_hold_for_touched_files(released, monkeypatch, task_bytes):
    def drop_the_first(searches, run_pass):
        for path in (path for search in searches for path in search.drop_lists):
            write_drop_list(path, [{"number": 0, "reason": "duplicate", "evidence": ""}])

    monkeypatch.setattr("data_prep.build.first_half.find_duplicates", drop_the_first)
    Path("web.jsonl").touch()
    released.change(data={"task_bytes": task_bytes}).command("prepare", "--procs", 1)
    assert "has changed since it began" not in released.command("status")


@pytest.mark.slow
def test_a_stage_goes_on_where_mended_code_makes_other_documents_of_its_input(released, mended_step):
    shutil.rmtree(next(released.work.glob("data/math/parts-*")))
    name = next(
        name for source, name, offset in read_by(released, "stopped", [7, 8]) if (source, offset) == ("math", 15)
    )
    late = write_documents(released.folder / "late.jsonl", [released.documents["math"][int(name[3:])]])
    printed = released.change(evals={"late": {"loss": [{"files": str(late)}]}}).run("stopped")
    assert "from step 5 on, it skips" in printed
    assert ("math", name) not in {token[:2] for token in read_by(released, "stopped", range(5, 9))}


@pytest.mark.slow
def test_a_damaged_released_shard_is_not_given_checksums(released):
    shard = next(released.work.glob("data/web/*/train-00000.bin"))
    shard.write_bytes(bytes(shard.stat().st_size))
    released.run()
    assert_finished_with_the_released_losses(released)


@pytest.mark.slow
def test_damage_to_a_released_held_out_shard_is_found(released):
    shard = next(released.work.glob("data/web/*/heldout-00000.bin"))
    whole = shard.read_bytes()
    shard.write_bytes(bytes(len(whole)))
    released.command("prepare", "--procs", 1)
    source = released.work / "data/web"
    held_out = json.loads((source / "manifest.json").read_text())["heldout"]
    assert b"".join((source / f"{prefix}.bin").read_bytes() for prefix in held_out) == whole


@pytest.mark.slow
def test_damage_to_released_parts_is_not_copied_into_shards(released):
    for path in released.work.glob("data/web/**/t*.bin"):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(MidtrainError, match=r"tokens\.bin is damaged"):
        released.command("prepare", "--procs", 1)


@pytest.mark.slow
def test_shards_are_not_rewritten_where_a_wider_search_finds_nothing(released):
    before = stamps(released, "data/*/*/*.bin")
    late = write_documents(released.folder / "late.jsonl", [list(range(500, 540))])
    released.change(evals={"late": {"loss": [{"files": str(late)}]}}).command("prepare", "--procs", 1)
    assert stamps(released, "data/*/*/*.bin") == before
    assert "late/late" in released.json("sources")["web"]["benchmarks"]


def test_a_new_training_key_locks_it_only_if_the_recipe_sets_that_key(released, monkeypatch):
    real = definitions.settings_of
    value = 0.5

    def with_a_new_key(lineage, run, without_defaults=False):
        return real(lineage, run, without_defaults) | ({} if without_defaults and value == 0.5 else {"dropout": value})

    monkeypatch.setattr(definitions, "settings_of", with_a_new_key)
    assert "has changed since it began" not in released.command("status")
    value = 0.1
    with pytest.raises(MidtrainError, match=r"dropout: was null, now 0\.1"):
        released.run()


def test_a_key_whose_default_changes_results_gets_its_earlier_value():
    stored = {"optimizer": {"eps": 1}}
    current = {"optimizer": {"eps": 2, "kind": "muon", "nesterov": False}}
    completed = with_new_keys(stored, current, {"optimizer": {"eps": 2}}, {"optimizer": {"kind": "adam"}})
    assert completed == {"optimizer": {"eps": 1, "kind": "adam", "nesterov": False}}


def test_steps_are_defined_as_that_release_defined_them():
    """Its builds are recognized by these."""
    assert FlattenChat().definition() == {"messages": "messages", "system": True}
    assert FlattenChat(keep=["notes"]).definition()["keep"] == ["notes"]
