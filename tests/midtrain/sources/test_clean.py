import json
import shutil
from pathlib import Path

import pytest

from data_prep.shards.dataset import TokenizedDataset
from midtrain.cli import open_workspace
from midtrain.commands.cleaning import clean
from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.files import write_json
from slurm.queue import QueuedJob
from tests.support.corpus import tagged_documents, training_documents, words, write_documents, write_jsonl

OTHER_USERS = ("submission", "recipe", "workdir")


def prepare(project):
    return project.command("prepare", "--procs", 1)


def build_of(project, name="web"):
    return open_workspace(str(project.path), None).shards(name)


def documents_of(build):
    return training_documents(TokenizedDataset(build))


def files(folder):
    return {path for path in folder.rglob("*") if not path.is_dir() and ".locks" not in path.parts}


def tasks_done(project):
    return sum(path.stat().st_size for path in project.work.glob("data/*/.tasks-done"))


def protect(project, count):
    items = [ids for ids in project.documents["web"] if len(ids) > 45][:count]
    path = write_jsonl(project.folder / "test.jsonl", [{"question": words(ids)} for ids in items])
    return project.change(data={"decontaminate": [{"name": "test", "files": str(path)}]})


def move_on(project):
    """Prepares other text and another benchmark, and returns the build from before."""
    old = build_of(project)
    write_documents(project.folder / "web.jsonl", project.documents["web"][:150])
    prepare(protect(project, 2))
    assert build_of(project) != old
    return old


@pytest.fixture
def project(new_project):
    project = protect(new_project(), 1).change(data={"holdout_tokens": 200, "dedup": "near"})
    del project.recipe["sources"]["code"]
    prepare(project)
    return project


def test_it_lists_and_then_deletes_all_that_a_new_workdir_would_not_have(project):
    assert project.json("clean")["paths"] == []
    old = move_on(project)
    (draft := project.work / "data/web/parts/.draft-0123456789abcdef.partial").mkdir()
    write_json(project.work / "restarted/20260101-120000-000000/anneal/stage.json", {})
    expected = documents_of(build_of(project))
    before = {path: path.lstat() for path in files(project.work)}
    listed = project.json("clean")
    assert old.name in project.command("clean") and files(project.work) == before.keys()
    assert {entry["kind"] for entry in listed["paths"]} >= {"build", "parts", "shards", "scan", "index", "draft"}

    assert project.json("clean", "--yes") == listed | {"deleted": True}
    assert not (old.exists() or draft.exists() or any((project.work / "restarted").iterdir()))
    left = {before[path].st_ino for path in files(project.work)}
    assert listed["bytes"] == sum({s.st_ino: s.st_size for s in before.values() if s.st_ino not in left}.values())
    assert "Nothing to do" in prepare(project) and documents_of(build_of(project)) == expected
    assert project.json("clean")["paths"] == []

    project.command("prepare", "--procs", 1, "--set", f"workdir={project.folder / 'new'}")
    for folder in ("data/web/parts", "data/web/shards", "data/math/parts", "benchmarks"):
        ours, new = (
            {path.name for path in (root / folder).iterdir()} for root in (project.work, project.folder / "new")
        )
        assert ours == new, folder


@pytest.mark.slow
def test_a_later_change_costs_what_it_would_have_without_cleaning(project):
    move_on(project)
    shutil.copytree(project.work, project.folder / "kept", symlinks=True)
    project.command("clean", "--yes")
    costs = []
    write_documents(project.folder / "math.jsonl", project.documents["math"][:100])
    for work in (project.work, project.folder / "kept"):
        project.work = work
        before = tasks_done(project.change(workdir=str(work)))
        prepare(project)
        costs.append(tasks_done(project) - before)
    assert costs[0] == costs[1] > 0


def test_what_is_not_midtrains_or_was_paid_for_or_lies_behind_a_link_stays(project):
    old = move_on(project)
    outside = project.folder / "outside"
    mine = [old / "notes.txt", project.work / "restarted/keep/a.txt", outside / "20260101-120000-000000/a.txt"]
    for folder in ("", "generated", "parts", "shards", "0123456789abcdef", "../gone", "../../benchmarks"):
        mine.append(project.work / "data/web" / folder / "mine.json")
    mine += [project.work / "data/web/generated/.replies.partial", outside / "checkpoints/.step-1.partial/a"]
    base = project.work / "restarted/20260102-120000-000000/anneal/hf"
    shutil.copytree(project.recipe["base"], base)
    for path in mine:
        write_json(path, {})
    (project.work / "restarted/20260101-120000-000000").symlink_to(outside / "20260101-120000-000000")
    (project.work / "stages").mkdir()
    (project.work / "stages/moved").symlink_to(outside)
    write_json(project.work / "restarted/20260103-120000-000000/a.json", {})
    (project.work / "restarted/20260103-120000-000000/link").symlink_to(outside)
    expected = documents_of(old)
    printed = project.change(base=str(base)).command("clean", "--yes")
    assert all(path.is_file() for path in mine) and (base / "config.json").is_file()
    assert not (project.work / "restarted/20260103-120000-000000").exists()
    assert documents_of(old) == expected and "notes.txt" in printed and "stages/moved is a link" in printed


@pytest.mark.parametrize("user", ["stage", *(pytest.param(user, marks=pytest.mark.slow) for user in OTHER_USERS)])
def test_a_build_stays_for_as_long_as_something_uses_it(project, new_project, user):
    old = build_of(project)
    expected = documents_of(old)
    if user == "stage":
        write_json(record := project.stage("gone") / "stage.json", {"shards": {"web": f"data/web/{old.name}"}})
    elif user == "submission":
        write_json(
            record := project.work / "slurm/20260101-120000-000000-dry-run/shards/web.json", {"folder": str(old)}
        )
    elif user == "recipe":
        (own_record,) = project.work.glob(".recipes/*")
        open_workspace(str(shutil.copy(project.path, project.folder / "second.yaml")), None).verify_sources()
        (record,) = set(project.work.glob(".recipes/*")) - {own_record}
    else:
        reader = new_project()
        reader.recipe["sources"]["web"] = {"prepared": str(old.parent)}
        prepare(reader)
    move_on(project)
    project.command("clean", "--yes")
    assert documents_of(old) == expected
    if user == "workdir":
        reader.work.rename(reader.folder / "unmounted")
        assert "which is not here" in project.command("clean", "--yes") and old.is_dir()
        (reader.folder / "unmounted").rename(reader.work)
        prepare(reader)
        reader.command("clean", "--yes")
    else:
        record.unlink()
    project.command("clean", "--yes")
    assert not old.exists()
    if user == "workdir":
        assert documents_of(build_of(reader)) == documents_of(build_of(project))


@pytest.mark.slow
def test_a_changed_source_keeps_its_parts_and_a_removed_one_goes(project):
    before = files(project.work / "data/web")
    write_documents(project.folder / "web.jsonl", tagged_documents(5, 50))
    assert "'web' are all kept" in project.command("clean", "--yes") and files(project.work / "data/web") == before
    del project.recipe["sources"]["web"], project.recipe["stages"]
    prepare(project)
    project.command("clean", "--yes")
    left = {path.relative_to(project.work / "data/web").parts[0] for path in files(project.work / "data/web")}
    assert left <= {"keys", "protected", ".tasks-done"}
    assert "Nothing to do" in prepare(project)


def test_options_that_leave_a_source_out_do_not_cost_it(project):
    listed = project.json("clean", "--set", "sources.math=null", "--set", "stages=null")
    assert listed["paths"] == [] and "other --set options" in " ".join(listed["remarks"])


def test_nothing_is_deleted_beside_a_running_command_or_a_queued_job(project, monkeypatch):
    old = move_on(project)
    with open_workspace(str(project.path), None).locked(shared=True):
        assert project.json("clean")["paths"]
        with pytest.raises(MidtrainError, match="is in use by"):
            project.command("clean", "--yes")
    (project.work / "slurm/20260101-120000-000000").mkdir(parents=True)
    job = QueuedJob("7", "PENDING", "Priority", "1:00", Path())
    monkeypatch.setattr("slurm.queue.queued", lambda _journal: {"train-anneal": job})
    with pytest.raises(MidtrainError, match="queued or running: train-anneal"):
        project.command("clean", "--yes")
    assert old.is_dir()


@pytest.mark.slow
def test_after_a_kill_among_each_kind_the_old_recipe_gives_its_old_documents(project, monkeypatch):
    expected = documents_of(build_of(project))
    first_input = shutil.copy2(project.folder / "web.jsonl", project.folder / "first.jsonl")
    move_on(project)
    shutil.copytree(project.work, project.folder / "saved", symlinks=True)
    kinds = [entry["kind"] for entry in project.json("clean")["paths"]]
    counts = {kinds.index(kind) + 1 for kind in kinds} | {kinds.index("parts") + 2, kinds.index("shards") + 3}
    shutil.copy2(project.folder / "web.jsonl", project.folder / "second.jsonl")
    delete = clean.delete
    for count in sorted(counts):

        def delete_some(leftovers, count=count):
            leftovers.kinds = dict(list(leftovers.kinds.items())[:count])
            delete(leftovers)
            raise Stopped

        shutil.rmtree(project.work)
        shutil.copytree(project.folder / "saved", project.work, symlinks=True)
        shutil.copy2(project.folder / "second.jsonl", project.folder / "web.jsonl")
        monkeypatch.setattr(clean, "delete", delete_some)
        with pytest.raises(Stopped):
            protect(project, 2).command("clean", "--yes")
        assert "Nothing to do" in prepare(project)
        shutil.copy2(first_input, project.folder / "web.jsonl")
        prepare(protect(project, 1))
        assert documents_of(build_of(project)) == expected
        assert json.loads((project.work / "data/web/manifest.json").read_text())["documents_in"] == 200
