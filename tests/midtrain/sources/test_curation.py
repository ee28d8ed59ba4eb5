import json
import random
from collections import Counter

import numpy as np
import pytest

from data_prep import proximity
from data_prep.assembly.trace import sample_kept
from data_prep.exchange import sorting
from data_prep.parts.tokenize_task import TokenizeTask
from data_prep.read import tasks
from data_prep.read.builtin import python_docs
from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.tokenizer import train_tokenizer
from midtrain.cli import open_workspace
from midtrain_common.errors import MidtrainError
from tests.support.corpus import tagged_documents, words, write_documents, write_jsonl


def manifest(project, name):
    return json.loads((project.work / "data" / name / "manifest.json").read_text())


def drops(project, name):
    paths = sorted((project.work / "data" / name / "dropped").glob("*.jsonl"))
    return {drop["id"]: drop for path in paths for drop in map(json.loads, path.read_text().splitlines())}


@pytest.fixture
def texts(project):
    """A project with no model, for any text."""
    train_tokenizer([document["text"] for document in python_docs()][:5], 280, "<|endoftext|>", project.folder)
    project.recipe = {"workdir": str(project.work), "tokenizer": str(project.folder), "data": {"holdout_tokens": 0}}

    def prepare(data, **sources):
        for name, rows in sources.items():
            path = write_jsonl(
                project.folder / f"{name}.jsonl", [{"id": key, "text": text} for key, text in rows.items()]
            )
            project.change(sources={name: {"files": str(path)}})
        project.change(data=data).command("prepare", "--procs", 1)
        return project

    return prepare


def made_up(seed, chinese, count=500):
    rng = random.Random(seed)
    if chinese:
        return [chr(rng.randrange(0x4E00, 0x5E00)) for _ in range(count)]
    return ["".join(rng.choices("abcdefgh", k=5)) + " " for _ in range(count)]


def edited(units):
    return "".join(units[0] if at % 100 == 50 else unit for at, unit in enumerate(units))


@pytest.mark.parametrize("partitions", ["one", "many"])
def test_near_copies_merge_in_any_script_and_short_texts_survive(texts, monkeypatch, partitions):
    if partitions == "many":
        monkeypatch.setattr(sorting, "RUN_BYTES", 2000)
        monkeypatch.setattr(tasks, "TASK_BYTES", 20_000)
    originals = {f"o{n}": made_up(n, chinese=n % 2) for n in range(40)}
    short = {
        f"s{n}": text for n, text in enumerate([*(f"word {n}" for n in range(100)), "x + y = z", "x - y = z", "!", "?"])
    }
    rows = {key: "".join(units) for key, units in originals.items()} | short | {"again": " word  7\r\n"}
    project = texts(
        {"dedup": "near"}, a=rows | {f"c{key}": edited(units).upper() for key, units in list(originals.items())[:20]}
    )
    assert {key: drop["evidence"] for key, drop in drops(project, "a").items()} == {"again": "s7 of a"} | {
        f"co{n}": f"o{n} of a" for n in range(20)
    }


def test_exact_dedup_takes_only_copies(texts):
    units = made_up(0, chinese=False)
    project = texts(
        {"dedup": "exact"}, a={"1": "".join(units), "2": edited(units), "3": "".join(units), "4": "".join(units)}
    )
    assert (list(drops(project, "a")), manifest(project, "a")["dropped"]) == (["3", "4"], {"duplicate": 2})


def test_across_sources_the_earlier_keeps_and_no_cluster_straddles_the_split(texts):
    shared = {f"d{n}": made_up(n, chinese=False) for n in range(30)}
    unshared = {f"own{n}": "".join(made_up(100 + n // 2, chinese=False)) for n in range(20)}
    later = {key: edited(units) for key, units in shared.items()} | unshared
    earlier = {key: "".join(units) for key, units in shared.items()}
    project = texts({"dedup_across": ["b", "a"], "holdout_tokens": 20_000}, a=later, b=earlier)
    assert {key: drop["evidence"] for key, drop in drops(project, "a").items()} == {
        key: f"{key} of b" for key in shared
    }
    assert manifest(project, "b")["heldout_tokens"] and not drops(project, "b")
    assert manifest(project, "a")["documents_kept"] == 20


def test_all_copies_have_the_dedup_id_of_the_document_that_is_kept(texts):
    page = "".join(made_up(0, chinese=False))
    later = {"first": f"{page}\nViews: 1", "second": f"{page}\nViews: 2"}
    earlier = {"kept": page, "copy": page.upper()}
    project = texts({"dedup": "near", "dedup_across": ["b", "a"]}, a=later | {"own": "Its own text."}, b=earlier)
    dropped = drops(project, "a") | drops(project, "b")
    [kept] = sample_kept(open_workspace(str(project.path), []).build("b").shards, 5, 0)
    assert {key: drop["dedup_id"] for key, drop in dropped.items()} == dict.fromkeys([*later, "copy"], kept.dedup_id)


def leak(project, source="web", count=3):
    """A benchmark made of some of the source's own documents."""
    long = [n for n, ids in enumerate(project.documents[source]) if len(ids) > 20][:count]
    path = write_documents(project.folder / "test.jsonl", [project.documents[source][n] for n in long])
    project.change(evals={"skill": {"loss": [{"files": str(path)}], "limit": 1}})
    return {f"doc{n}" for n in long}


def test_evals_and_other_sets_are_kept_out_and_each_hit_is_named(project):
    leaked = leak(project)
    prompt = words(max(project.documents["math"], key=len))
    rl = write_jsonl(project.folder / "rl.jsonl", [{"prompt": prompt}, {"prompt": "w1"}])
    output = project.change(data={"decontaminate": [{"name": "rl", "files": str(rl), "question": "{prompt}"}]}).command(
        "prepare"
    )
    assert (
        drops(project, "web").keys() == leaked
        and "rl: of 2 items, too short or common to find alone: questions 1," in output
    )
    ((hit,),) = [drop["evidence"] for drop in drops(project, "math").values()]
    assert (hit["benchmark"], hit["item"], hit["span"]) == ("rl", "rl.jsonl:1", [0, len(prompt)])
    assert project.json("sources")["web"]["benchmark_overlap"] == {"skill/test": 3}
    with pytest.raises(MidtrainError, match=r"data.decontaminate.0: .*no field 'question'"):
        project.change(data={"decontaminate": [{"name": "rl", "files": str(rl)}]}).command("prepare")


def test_indexed_sources_are_scanned_unless_they_opt_out(new_project):
    maker = new_project()
    project = new_project()
    maker.command("prepare")
    prefix = str(maker.work / "data/web" / manifest(maker, "web")["train"][0])
    leak(project)
    project.change(
        sources={"old": {"indexed": prefix}, "trusted": {"indexed": prefix, "decontaminate": False}}
    ).command("prepare")
    assert (manifest(project, "old")["dropped"], manifest(project, "trusted")["dropped"]) == ({"contaminated": 3}, {})
    assert manifest(project, "old")["content_hash"] == manifest(project, "web")["content_hash"]


def test_a_change_redoes_only_what_depends_on_it(project, monkeypatch):
    project.change(data={"dedup_across": ["web", "math"]}).command("prepare", "--procs", 1)
    real = TokenizeTask.do
    read = []
    monkeypatch.setattr(TokenizeTask, "do", lambda part: read.append(part.output.parts[-3]) or real(part))
    write_documents(project.folder / "web.jsonl", tagged_documents(0, 150))
    built = [line.split(":")[0] for line in project.command("prepare", "--procs", 1).splitlines()]
    leak(project, "code")
    project.command("prepare", "--procs", 1)
    assert (read, sorted(built)) == (["web"], ["math", "web"])


def test_the_registry_licences_and_roles(project):
    described = {
        "web": {"bucket": "anchor", "license": "mit"},
        "math": {"license": "MIT", "synthetic": True, "domain": "math"},
    }
    project.change(sources=described | {"code": {"instruction": True}}, data={"licenses": ["MIT"]})
    with pytest.raises(MidtrainError, match=r"sources.code: its license, not given"):
        project.command("plan")
    stages = {"anneal": {"mix": {"web": 2, "math": 1, "code": 1}}, "pure": {"tokens": 128, "mix": {"math": 1}}}
    plan = project.change(data={"licenses": None}, stages=stages).json("plan")
    assert plan["steps"][0]["roles"] == {"anchor": 0.5, "capability": 0.25, "format": 0.25}
    assert [remark[:20] for remark in plan["remarks"] if "no anchor" in remark] == ["'pure' has no anchor"]
    project.command("prepare")
    entry = project.json("sources")["math"]
    lengths = [len(ids) + 1 for ids in project.documents["math"]]
    assert (entry["synthetic"], entry["domain"], entry["tokens"]) == (True, "math", sum(lengths))
    assert [entry["length"][key] for key in ("p0", "p50", "p100")] == [min(lengths), sorted(lengths)[99], max(lengths)]
    assert entry["content_hash"] in project.command("sources")


def test_proximitys_formula():
    a = np.array([1, 1, 2, 3])
    b = np.array([1, 2, 2, 2, 4, 4, 4, 4])
    p, q = ({token: count / len(side) for token, count in Counter(side.tolist()).items()} for side in (a, b))
    jsd = sum(shares[t] * np.log(2 * shares[t] / (p.get(t, 0) + q.get(t, 0))) for shares in (p, q) for t in shares) / 2
    cosine = 5 / 6**0.5 / 26**0.5
    assert proximity.compare(a, b) == pytest.approx((0.4 * cosine + 0.3 * 0.5 + 0.3 / (1 + jsd), cosine, 0.5, jsd))


@pytest.mark.slow
def test_proximity_ranks_sources_and_mixes(project):
    rng = random.Random(0)
    for name, low in {"web": 0, "math": 400, "test": 400}.items():
        write_documents(
            project.folder / f"{name}.jsonl",
            [[rng.randrange(low, low + 500) for _ in range(99)] for _ in range(300)],
        )
    project.change(
        sources={"web": {"role": "anchor"}}, evals={"math": {"loss": {"files": str(project.folder / "test.jsonl")}}}
    )
    project.command("prepare")
    proximity = project.json("proximity")
    sources, mix = (proximity["capabilities"]["math"][kind] for kind in ("sources", "stages"))
    assert (
        sources["math"]["advantage"]["low"] > mix["anneal"]["advantage"]["high"] > mix["anneal"]["advantage"]["low"] > 0
    )
    assert sources["web"]["advantage"]["mean"] == 0 and proximity["small"] == ["code"]
    assert TokenizedDataset(
        open_workspace(str(project.path), []).shards("code")
    ).tokens < 16_384 and "JSD" in project.command("proximity")
