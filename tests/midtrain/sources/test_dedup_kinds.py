"""Dedup of each kind of source, and dedup ids along chains of copies through several sources."""

import pytest

from data_prep.assembly.trace import sample_kept
from data_prep.shards.dataset import TokenizedDataset
from midtrain.cli import open_workspace
from tests.midtrain.sources.test_curation import drops, made_up, manifest, texts  # noqa: F401
from tests.support.corpus import training_documents, write_documents


def shards(project, name):
    return open_workspace(str(project.path), []).build(name).shards


def test_a_copy_of_a_dropped_original_has_the_id_of_the_kept_document(texts):  # noqa: F811
    page = "".join(made_up(0, chinese=False))
    project = texts({}, a={"kept": page, "copy": page.upper()}, b={"b1": page.upper(), "own": "b"}, c={"own": "c"})
    # An exact search finds only the text that the earlier source's own near-dedup drops.
    project.change(sources={"a": {"dedup": "near"}, "b": {"dedup": "exact"}, "c": {"dedup": "exact"}})
    texts({"dedup_across": ["a", "b", "c"]}, c={"c1": page.upper(), "c2": page.upper(), "own": "c"})
    [kept] = sample_kept(shards(project, "a"), 5, 0)
    dropped = drops(project, "a") | drops(project, "b") | drops(project, "c")
    assert dropped["b1"]["evidence"] == "copy of a"
    ids = {key: drop["dedup_id"] for key, drop in dropped.items()}
    assert ids == dict.fromkeys(["copy", "b1", "c1", "c2"], kept.dedup_id)
    assert not list(project.work.rglob("exchange"))

    next((project.work / "data" / "c" / "dropped").glob("*.jsonl")).unlink()
    project.command("prepare", "--procs", 1)
    assert drops(project, "c") == {key: dropped[key] for key in ("c1", "c2")}


@pytest.mark.parametrize("method", ["exact", "near"])
@pytest.mark.parametrize("kind", ["indexed", "prepared"])
def test_sources_that_are_read_in_place_are_deduplicated(new_project, kind, method):
    maker = new_project().change(data={"holdout_tokens": 0})
    pages = [document for document in maker.documents["web"] if len(document) > 40][:8]
    # Page 6 is also in an earlier source, and page 7 in a later one.
    documents = [*pages, pages[1], pages[2][:-1]]
    maker.recipe["sources"]["web"]["files"] = str(write_documents(maker.folder / "pages.jsonl", documents))
    maker.command("prepare", "--procs", 1)
    folder = maker.work / "data" / "web"
    place = folder / manifest(maker, "web")["train"][0] if kind == "indexed" else folder

    project = new_project().change(data={"holdout_tokens": 0, "dedup_across": ["math", "web", "code"]})
    project.recipe["sources"]["web"] = {kind: str(place), "dedup": method}
    for name, page in {"math": pages[6], "code": pages[7]}.items():
        path = write_documents(project.folder / f"{name}-pages.jsonl", [page, project.documents[name][0]])
        project.recipe["sources"][name]["files"] = str(path)
    project.command("prepare", "--procs", 1)

    left_out = {6, 8, 9} if method == "near" else {6, 8}
    trained = [document[:-1] for document in training_documents(TokenizedDataset(shards(project, "web")))]
    assert trained == [document for number, document in enumerate(documents) if number not in left_out]
    assert list(drops(project, "code")) == ["doc0"]
    kept_ids = {kept.dedup_id for name in ("math", "web") for kept in sample_kept(shards(project, name), 20, 0)}
    dropped_ids = [drop["dedup_id"] for name in ("web", "code") for drop in drops(project, name).values()]
    assert len(set(dropped_ids)) == len(left_out) + 1 and set(dropped_ids) <= kept_ids
