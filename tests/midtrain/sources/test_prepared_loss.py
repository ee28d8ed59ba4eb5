"""A `prepared` source whose use the other workdir cannot record, or cannot read."""

import os
import shutil
from pathlib import Path

import pytest

from midtrain_common.errors import MidtrainError, Stopped
from tests.midtrain.sources.test_prepared import dataset, prepare, reader_of
from tests.support.corpus import tagged_documents, write_documents


@pytest.fixture
def other(new_project):
    other = new_project()
    prepare(other)
    return other


def replace_documents(other):
    write_documents(other.folder / "web.jsonl", tagged_documents(7, 100))
    prepare(other)


@pytest.mark.slow
def test_a_stage_whose_build_was_deleted_is_refused_until_the_documents_are_back(new_project, other):
    unbroken = reader_of(new_project, other)
    unbroken.run()
    users = other.work / "data/web/.users"
    shutil.rmtree(users)
    # Unlike a folder's permissions, a file in its place stops root too.
    users.touch()
    project = reader_of(new_project, other)
    assert "cannot be written" in prepare(project)
    with pytest.raises(Stopped):
        project.run(stop_after=2)
    curve = project.curve()
    loss = f"{dataset(other).folder}, was deleted"
    replace_documents(other)
    other.command("clean", "--yes")

    assert loss in " ".join(project.command("status").split())
    assert loss in prepare(project)
    with pytest.raises(MidtrainError, match=loss):
        project.command("plan")
    with pytest.raises(MidtrainError, match=loss):
        project.command("explain", "anneal", "--step", 1)
    with pytest.raises(MidtrainError, match=loss):
        project.run()
    assert project.curve() == curve

    write_documents(other.folder / "web.jsonl", other.documents["web"])
    # The same documents come back in other shards.
    prepare(other.change(data={"task_bytes": 12_000}))
    prepare(project)
    assert project.json("plan")["steps"]
    project.run()
    assert project.curve() == unbroken.curve()


def test_a_named_build_that_was_deleted_is_not_replaced_by_the_newest(new_project, other):
    build = dataset(other).folder
    replace_documents(other)
    other.command("clean", "--yes")
    project = new_project()
    project.recipe["sources"]["web"] = {"prepared": str(build)}
    with pytest.raises(MidtrainError, match=f"has no build {build.name}"):
        prepare(project)


def test_clean_deletes_nothing_if_it_cannot_read_who_uses_a_source(new_project, other, monkeypatch):
    prepare(reader_of(new_project, other))
    build = dataset(other).folder
    replace_documents(other)

    def closed(list_folder):
        def refusing(path):
            if isinstance(path, str | Path) and Path(path).name == ".users":
                raise PermissionError(13, "Permission denied")
            return list_folder(path)

        return refusing

    monkeypatch.setattr("os.listdir", closed(os.listdir))
    monkeypatch.setattr("os.scandir", closed(os.scandir))
    with pytest.raises(MidtrainError, match=r"\.users cannot be read"):
        other.command("clean", "--yes")
    assert build.is_dir()
