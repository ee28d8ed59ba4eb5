import json
import shutil
from pathlib import Path

import pytest

from data_prep.shards.dataset import TokenizedDataset
from midtrain.cli import open_workspace
from midtrain.commands.rehearsal.stand_ins import MAX_TOKENS
from midtrain.runners.submission import Submission
from midtrain_common.errors import MidtrainError, Stopped
from tests.support.corpus import (
    tagged_documents,
    training_documents,
    words,
    write_documents,
    write_jsonl,
    write_word_tokenizer,
)


def prepare(project):
    return project.command("prepare", "--procs", 1)


def dataset(project, name="web"):
    return TokenizedDataset(open_workspace(str(project.path), None).shards(name))


def trained(project, name="web"):
    return [document[:-1] for document in training_documents(dataset(project, name))]


def held_out(project, name="web"):
    return [document[:-1].tolist() for document in dataset(project, name).held_out()]


def stamps(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".users" not in path.parts)
    return {path: path.stat().st_mtime_ns for path in files}


def protect(project, documents, name="test"):
    path = write_jsonl(project.folder / f"{name}.jsonl", [{"question": words(ids)} for ids in documents])
    return project.change(data={"decontaminate": [{"name": name, "files": str(path)}]})


def long_ones(documents):
    return [document for document in documents if len(document) > 45]


def reader_of(new_project, other):
    project = new_project()
    project.recipe["sources"]["web"] = {"prepared": str(other.work / "data" / "web")}
    return project


@pytest.fixture
def other(new_project, monkeypatch):
    """A prepared workdir whose `web` has several shards, a licence, held-out documents and a dropped one."""
    monkeypatch.setattr("data_prep.read.tasks.TASK_BYTES", 12_000)
    other = new_project().change(
        sources={"web": {"license": "ODC-By", "origin": "a crawl"}}, data={"holdout_tokens": 300}
    )
    prepare(protect(other, long_ones(other.documents["web"])[:1], "theirs"))
    return other


def test_it_reads_the_same_documents_in_place_with_their_manifest(new_project, other):
    before = stamps(other.work)
    project = reader_of(new_project, other)
    prepare(project)
    assert stamps(other.work) == before
    assert trained(project) == trained(other) and held_out(project) == held_out(other) != []
    assert all(prefix.startswith(str(other.work)) for prefix in dataset(project).manifest.train)
    ours, theirs = (each.json("sources")["web"] for each in (project, other))
    for key in ("license", "origin", "content_hash", "documents_in", "documents_kept", "dropped", "benchmark_overlap"):
        assert ours[key] == theirs[key], key
    assert json.loads((project.work / "data/web/manifest.json").read_text())["license"] == "ODC-By"
    only_web = ("anneal", "--step", 2, "--set", "stages.anneal.mix={web: 1}")
    assert project.json("explain", *only_web) == other.json("explain", *only_web)
    assert [dataset(project).describe(number) for number in (0, 150)] == [
        dataset(other).describe(number) for number in (0, 150)
    ]
    assert "Nothing to do" in prepare(project)


@pytest.mark.parametrize("holdout_tokens", [pytest.param(0, marks=pytest.mark.slow), 300])
def test_scored_text_reaches_training_from_neither_side(new_project, other, holdout_tokens):
    theirs_held_out = long_ones(held_out(other))[0]
    item = long_ones(trained(other))[0]
    project = protect(reader_of(new_project, other), [item]).change(data={"holdout_tokens": holdout_tokens})
    # All of `code` is in `web` too, so whatever it holds out must leave `web`.
    write_documents(project.folder / "code.jsonl", long_ones(trained(other))[1:])
    write_documents(project.folder / "math.jsonl", [*project.documents["math"], theirs_held_out])
    prepare(project)
    assert theirs_held_out not in trained(project, "math")
    assert bool(held_out(project, "code")) == bool(holdout_tokens)
    scored = [item, *held_out(project, "code")]
    assert trained(project) == [document for document in trained(other) if document not in scored]
    assert project.json("sources")["web"]["benchmark_overlap"] == {"theirs": 1, "test": 1}


@pytest.mark.slow
def test_prompts_and_upsampled_copies_survive_a_drop_and_a_second_reader(new_project):
    other = new_project()
    documents = other.documents["web"]
    rows = [{"id": f"doc{n}", "q": words(ids[:3]), "a": words(ids[3:]), "score": n} for n, ids in enumerate(documents)]
    steps = [{"quality": {"score": "{score}"}}, {"upsample": {"factor": 1.5}}]
    files = str(write_jsonl(other.folder / "scored.jsonl", rows))
    other.recipe["sources"]["web"] = {"files": files, "prompt": "{q} ", "text": "{a}", "steps": steps}
    prepare(other)
    first_item, second_item = long_ones(documents)[-2:]
    assert trained(other).count(first_item) > 2
    first = protect(reader_of(new_project, other), [first_item])
    prepare(first)
    second = protect(reader_of(new_project, first), [second_item])
    prepare(second)
    assert trained(first) == [document for document in trained(other) if document != first_item]
    assert trained(second) == [document for document in trained(first) if document != second_item]
    manifest = dataset(second).manifest
    assert manifest.documents_kept == dataset(other).manifest.documents_kept - 2
    assert manifest.documents_in == len(documents) and manifest.dropped["contaminated"] == 2
    assert dataset(second).prompt_length(0) == dataset(second).prompt_length(dataset(second).shard_starts[-1] - 1) == 3


@pytest.mark.slow
def test_the_prompt_of_a_held_out_chat_is_protected(new_project):
    other = new_project().change(data={"holdout_tokens": 300})
    documents = long_ones(other.documents["web"])
    rows = [{"question": words(ids[:20]), "answer": words(ids[20:])} for ids in documents]
    files = str(write_jsonl(other.folder / "qa.jsonl", rows))
    other.recipe["sources"]["web"] = {"files": files, "text": "{question} {answer}"}
    prepare(other)
    another_answer = [*held_out(other)[0][:20], *range(200, 300)]
    project = reader_of(new_project, other)
    write_documents(project.folder / "math.jsonl", [*project.documents["math"], another_answer])
    prepare(project)
    assert another_answer not in trained(project, "math")


def test_another_tokenizer_and_another_licence_are_refused_by_plan(new_project, other):
    project = reader_of(new_project, other)
    with pytest.raises(MidtrainError, match=r"sources\.web: .*another tokenizer"):
        project.command("plan", "--set", "tokenizer.eod=<|pad|>")
    smaller = write_word_tokenizer(project.folder / "tokenizer", words=950).file.path
    with pytest.raises(MidtrainError, match=r"sources\.web: .*another tokenizer"):
        project.command("prepare", "--set", f"tokenizer={smaller}", "--set", "base=null", "--set", "stages=null")
    with pytest.raises(MidtrainError, match="is given as MIT"):
        project.command("plan", "--set", "sources.web.license=MIT")
    project.change(sources={"math": {"license": "MIT"}, "code": {"license": "MIT"}})
    with pytest.raises(MidtrainError, match="its license, ODC-By, is not in"):
        project.command("plan", "--set", "data.licenses=[MIT]")
    assert project.json("plan", "--set", "data.licenses=[MIT, odc-by]")["steps"]


@pytest.mark.slow
def test_an_absent_or_damaged_workdir_is_named(new_project, other):
    project = reader_of(new_project, other)
    prepare(project)
    shard = dataset(other).open_shard(dataset(other).manifest.train[0])
    shard.prefix.with_suffix(".bin").unlink()
    with pytest.raises(MidtrainError, match="with the recipe of that workdir"):
        prepare(project)
    prepare(other)
    prepare(project)
    assert trained(project) == trained(other)
    shutil.rmtree(other.work)
    assert any("holds no prepared source" in remark for remark in project.json("plan")["remarks"])
    with pytest.raises(MidtrainError, match="holds no prepared source"):
        prepare(project)


@pytest.mark.slow
def test_before_a_stage_starts_it_follows_the_other_workdir_but_a_job_does_not(new_project, other, monkeypatch):
    monkeypatch.setattr("slurm.queue.answers", lambda: False)
    project = reader_of(new_project, other)
    prepare(project)
    project.command("submit", "--dry-run")
    (submission,) = project.work.glob("slurm/*-dry-run")
    first_build = dataset(other).folder
    write_documents(other.folder / "web.jsonl", tagged_documents(7, 100))
    prepare(other)
    in_job = Submission(submission).graph("cpu").scope.recipe.sources["web"]
    assert (in_job.prepared_build, in_job.license) == (first_build, "ODC-By")
    prepare(project)
    assert trained(project) == trained(other) and trained(project)[0][0] == 907


@pytest.mark.slow
def test_a_started_stage_keeps_its_build_until_it_is_restarted(new_project, other):
    unbroken = reader_of(new_project, other)
    unbroken.run()
    project = reader_of(new_project, other)
    with pytest.raises(Stopped):
        project.run(stop_after=2)
    write_documents(other.folder / "web.jsonl", tagged_documents(7, 100))
    prepare(other.change(sources={"web": {"license": "MIT"}}))
    shutil.rmtree(unbroken.work / "data/web/origins")
    other.command("clean", "--yes")
    assert any("keeps the build" in remark for remark in project.json("plan")["remarks"])
    project.run()
    assert project.curve() == unbroken.curve()
    card = (project.stage() / "hf/README.md").read_text()
    assert "ODC-By" in card and "theirs" in card and str(other.work) not in card
    project.run("--restart", "anneal")
    assert trained(project) == trained(other) and "MIT" in (project.stage() / "hf/README.md").read_text()


@pytest.mark.slow
def test_a_rehearsal_samples_it_and_scales_max_tokens(new_project, other, monkeypatch):
    project = reader_of(new_project, other).change(sources={"math": {"max_tokens": "30B"}})
    write_documents(project.folder / "math.jsonl", tagged_documents(1, 2000))
    del project.recipe["stages"]
    monkeypatch.chdir(project.folder)
    project.run("--rehearse")
    web, math = (
        json.loads(Path(f"runs/rehearsals/work/data/{name}/manifest.json").read_text()) for name in ("web", "math")
    )
    assert web["license"] == "ODC-By" and web["documents_in"] == len(trained(other))
    assert math["tokens"] == pytest.approx(MAX_TOKENS, rel=0.1)
    assert not (other.work / "data/web/.users").exists()
