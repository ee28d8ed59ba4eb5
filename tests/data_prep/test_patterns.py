import shutil
import subprocess
from pathlib import Path

import pytest

from data_prep.read.inputs import InputFile, find_inputs
from midtrain_common.errors import MidtrainError, NotFound
from midtrain_common.files import write_json
from recipes.schema.base import expand_home


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The current folder, which is also home, has a name that looks like a pattern."""
    (folder := tmp_path / "run[1] {a,b}*::x").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def link(name, target):
    Path(name).symlink_to(Path(target).absolute())


def found(*patterns):
    return [file.url.removeprefix(f"{Path.cwd()}/") for file in find_inputs(patterns)]


@pytest.mark.parametrize(
    "pattern",
    [
        "data/*/*.jsonl",
        "data/*.jsonl",
        "data/.*/*.jsonl",
        "data/*/.*.jsonl",
        "data/p?.jsonl",
        "data/p[^2]*.jsonl",
        "data/p[0-2].jsonl",
        "data/p[[:digit:]].jsonl",
        "data/[^[:upper:]]*.jsonl",
        "data/{real,linked}/*.jsonl",
        "data/p{2..10..8}.jsonl",
        "data/real/../*.jsonl",
        "data/real/**/*.jsonl",
    ],
)
def test_a_pattern_matches_what_bash_does(pattern):
    touch("data/p2.jsonl", "data/p10.jsonl", "data/._p2.jsonl", "data/.old/a.jsonl", "scratch/b.jsonl")
    touch("data/real/a.jsonl", "data/real/.a.jsonl", "data/real/x/y/c.jsonl", "data/real/x/.old/c.jsonl")
    link("data/linked", "scratch")
    listed = subprocess.run(["bash", "-O", "globstar", "-c", f"ls {pattern}"], capture_output=True, text=True)
    assert sorted(found(pattern)) == sorted(listed.stdout.split()) and not listed.returncode


def test_a_backslash_makes_a_wildcard_a_character():
    touch("p[1]a.jsonl", "p1a.jsonl")
    assert found(r"p\[1\]*.jsonl") == ["p[1]a.jsonl"]


def test_files_come_once_and_in_natural_order():
    touch("p10.jsonl", "p2.jsonl")
    link("latest.jsonl", "p10.jsonl")
    assert found("*.jsonl", "p2.jsonl", "/proc/self/cwd/p2.jsonl") == ["p2.jsonl", "p10.jsonl"]


def test_two_stars_enter_linked_folders_without_looping():
    touch("data/real/a.jsonl", "scratch/deep/b.jsonl", "benchmark.jsonl")
    links = {"data/alias": "data/real", "data/far": "scratch", "data/real/up": "data", "data/project": "."}
    for name, target in (links | {"scratch/back": "data", "scratch/deep/self": "scratch/deep"}).items():
        link(name, target)
    assert found("data/**/*.jsonl") == found("data/**") == ["data/far/deep/b.jsonl", "data/real/a.jsonl"]


def test_names_that_look_like_patterns():
    touch("a.jsonl", "crawl[2]/b.jsonl", "c{1,2}.jsonl", "d{.jsonl", "../run1 a-other::x/a.jsonl")
    assert found("a*.jsonl") == found("~/a*.jsonl") == found(expand_home("~/a*.jsonl")) == ["a.jsonl"]
    assert found("crawl[2]/*.jsonl", "c{1,2}.jsonl") == ["crawl[2]/b.jsonl", "c{1,2}.jsonl"]
    assert found("d{*") == ["d{.jsonl"]
    with find_inputs(["a.jsonl"])[0].open() as file:
        assert file.read() == b""


@pytest.mark.parametrize("spelling", ["/proc/self/cwd/a.jsonl", "/proc/self/cwd/a*.jsonl", "file:///proc/self/cwd/a.*"])
def test_a_file_keeps_the_name_and_version_that_builds_are_keyed_by(spelling):
    Path("blob").write_text("12345")
    link("a.jsonl", "blob")
    assert find_inputs([spelling]) == [InputFile("/proc/self/cwd/a.jsonl", 5, str(Path("blob").stat().st_mtime))]


def test_shards_that_share_an_index_are_all_read():
    touch("blob", "a.bin", "b.bin")
    link("a.idx", "blob")
    link("b.idx", "blob")
    assert found("*.idx", "*.bin") == ["a.idx", "b.idx", "a.bin", "b.bin"]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("*.parquet", r"No file matches '\*\.parquet'"),
        ("part-{0..999}.tar", "as 'part-1.tar'"),
        ("*.jsonl", "gone.jsonl is a link to .*nowhere"),
    ],
)
def test_absent_files_are_refused(pattern, words):
    touch("a.jsonl", "part-0.tar")
    link("gone.jsonl", "nowhere")
    with pytest.raises(NotFound, match=words):
        found("a.jsonl", pattern)


def test_a_wildcard_enters_only_a_sources_current_build():
    old = "0" * 16
    new = "f" * 16
    for folder in (old, new, f".{old}.partial", f"parts-{old}/00000"):
        touch(f"w/data/web/{folder}/train-00000.idx", f"w/data/web/{folder}/blocks.npz")
    write_json(manifest := Path("w/data/web/manifest.json"), {"train": [f"{new}/train-00000"], "heldout": []})
    for pattern in ("w/data/web/*/train-*.idx", "w/**/*.idx", "w/data/*/*/train-00000.idx"):
        assert found(pattern) == [f"w/data/web/{new}/train-00000.idx"]
    assert found(f"w/data/web/{old}/train-*.idx") == [f"w/data/web/{old}/train-00000.idx"]
    for pattern in ("w/data/web/parts-*/*/*.idx", "w/data/web/.*/*.idx", "w/data/web/0*/*.idx"):
        with pytest.raises(MidtrainError, match="parts, drafts or older builds"):
            found(pattern)
    manifest.unlink()
    with pytest.raises(MidtrainError, match="holds several builds"):
        found("w/data/web/*/train-*.idx")
    shutil.rmtree(f"w/data/web/{old}")
    assert found("w/data/web/*/train-*.idx") == [f"w/data/web/{new}/train-00000.idx"]
