import io
import json
import pickle
import random
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.speed.prepare.listed_parts import originals_of, run_pass, search_of, text_hash
from data_prep.dedup import differences, groups, minhash, originals, pairs, passes
from data_prep.dedup.passes import find_duplicates
from data_prep.dedup.words import words_of
from data_prep.exchange import outbox, sorting
from data_prep.parts.texts import TextBatch
from data_prep.read import builtin
from data_prep.shards.shuffle import noise
from data_prep.text.normalize import NormalizedText, unit_list
from tests.data_prep.matching.test_near_copies import exchanges, prose, with_typos


def scattered_copies(count, seed=0):
    """Pages and short lines, a fifth of them copies of any earlier one. Returns them, and each copy's original."""
    rng = random.Random(seed)
    texts, expected = [], {}
    for number in range(count):
        if number and rng.random() < 0.2:
            expected[number] = rng.choice([index for index in range(number) if index not in expected])
            original = texts[expected[number]]
            is_page = len(original) > 100
            texts.append(rng.choice([original, f"{original}\n© {number}" if is_page else f" {original}"]))
        else:
            texts.append(prose(f"{seed} {number}", 8) if number % 4 else f"line {seed} {number}")
    return texts, expected


def finished(folder, *arguments, **options):
    search = search_of(folder, *arguments, **options)
    find_duplicates([search], run_pass)
    return search


def drop_rows(search):
    return [json.loads(line) for path in search.drop_lists for line in path.read_text().splitlines()[1:]]


def lists_of(search):
    return [path.read_bytes() for path in search.drop_lists]


@pytest.mark.parametrize("part_size", [1000, 11])
def test_scattered_copies_are_found_through_the_smallest_buffers(tmp_path, monkeypatch, part_size):
    monkeypatch.setattr(sorting, "RUN_BYTES", 3000)
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 500)
    monkeypatch.setattr(outbox, "BUFFER_BYTES", 2000)
    monkeypatch.setattr(outbox, "MAX_BLOCK_BYTES", 500)
    texts, expected = scattered_copies(150)
    within = finished(tmp_path, texts, part_size=part_size)
    assert originals_of(within) == expected
    assert [row["dedup_id"] for row in drop_rows(within)] == [f"{text_hash(texts[n]):016x}" for n in expected.values()]
    across = finished(tmp_path, texts[60:], texts[:60], part_size=part_size)
    assert originals_of(across) == {n - 60: original for n, original in expected.items() if original < 60 <= n}


def test_exact_dedup_within_and_across_sources_shares_its_passes(tmp_path):
    texts = [f"text {n % 40}" + "\r\n" * (n % 3) for n in range(100)]
    within = search_of(tmp_path, texts, part_size=9, method="exact")
    across = search_of(tmp_path, texts, ["text 3", "Text 4", "text 3"], part_size=9, method="exact")
    labels = []
    find_duplicates([within, across], lambda tasks, label: (labels.extend([label] * (len(tasks) > 1)), run_pass(tasks)))
    assert originals_of(within) == {n: n % 40 for n in range(40, 100)}
    assert originals_of(across) == {3: 0, 43: 0, 83: 0}
    assert len(set(labels)) == len(labels) == passes.max_passes("exact", 13) == 4

    def last_pass():
        planned = {}
        find_duplicates([within, across], lambda tasks, label: planned.update({label: tasks}))
        return [task.group for task in list(planned.values())[-1]]

    for path in (*within.drop_lists, *across.drop_lists):
        path.unlink()
    at_first = last_pass()
    find_duplicates([within], run_pass)
    assert last_pass() == at_first, "the elements of an array share tasks by their place in the list"


def test_files_opened_and_tasks_pickled_are_linear_in_the_parts(tmp_path, monkeypatch):
    def cost(num_parts):
        texts, expected = scattered_copies(5 * num_parts)
        search = search_of(tmp_path, texts, part_size=5)
        opened, sizes = [], []
        with monkeypatch.context() as patch:
            patch.setattr(io, "open", lambda *args, real=io.open, **kwargs: opened.append(1) or real(*args, **kwargs))
            find_duplicates([search], lambda tasks, _: (sizes.extend(map(pickle.dumps, tasks)), run_pass(tasks)))
        assert originals_of(search) == expected
        return np.array([len(opened), sum(map(len, sizes))])

    assert (cost(90) < 11 * cost(9)).all()


def test_the_passes_of_30000_parts_are_few_and_their_tasks_small(tmp_path):
    signed = search_of(tmp_path, ["text"]).source[0]
    planned = passes.DuplicateSearch(tmp_path / "copies", [signed] * 30_000).passes()
    assert sum(len(tasks) > 1 for tasks in planned.values()) == passes.max_passes("near", 30_000) == 11
    divided = [task.group for task in planned[passes.LISTS]]
    assert [index for group in divided for index in group.parts] == list(range(30_000))
    assert max(len(group.parts) for group in divided) < 100 and len(divided) < 400
    for group in divided:
        documents = np.array([groups.first_document(index) + 5 for index in group.parts], np.uint64)
        assert set(group.group_of(documents).tolist()) == {group.index}


@pytest.mark.parametrize("num_earlier", [0, 3, 12, 25])
@pytest.mark.parametrize("chunk_size", [1, 4, 1000])
def test_pairs_are_those_of_a_plain_loop_wherever_chunks_end(monkeypatch, num_earlier, chunk_size):
    monkeypatch.setattr(pairs, "MAX_AWAITED", 6)
    rng = random.Random(num_earlier)
    entries = [(key, part) for key in range(60) for part in sorted(rng.sample(range(30), 1 + key % 20))]
    expected = set()
    for _, members in groupby(entries, lambda entry: entry[0]):
        parts = [part for _, part in members]
        is_crowd = len(parts) > 3 and (parts[-1] >= num_earlier or len(parts) > 6)
        for position, part in enumerate(parts):
            if earlier := [other for other in parts[:position] if other < num_earlier or not num_earlier]:
                if part >= num_earlier:
                    expected |= {(part, earlier[0], "ASKS_VERDICT"), (part, earlier[-1], "ASKS_VERDICT")}
                if is_crowd:
                    expected.add((part, earlier[0], "ASKS_KEYS"))
    # Each key has parts of its own, so that a pair cannot be found by another key.
    found = set()
    keys = np.array([(key, groups.first_document(part) + key) for key, part in entries], pairs.KEYS.dtype)
    group = groups.Group(0, {}, 30, num_earlier, Path(), "")
    chunks = (keys[start : start + chunk_size] for start in range(0, len(keys), chunk_size))
    whole = {row for chunk in pairs.shared_key_pairs(group, [keys]) for row in chunk.tolist()}
    assert {row for chunk in pairs.shared_key_pairs(group, chunks) for row in chunk.tolist()} == whole
    for later, earlier, flags in whole:
        found |= {(later >> 40, earlier >> 40, flag.name) for flag in pairs.Flag(flags)}
    assert found == expected


def versions(count):
    """Versions of a page that each have a typo more, so that the last are nothing like the first."""
    page = prose(0, 30)
    return [with_typos(page, *(70 + (step * 97) % 220 for step in range(version))) for version in range(count)]


def test_the_copies_of_copies_have_the_dedup_id_of_the_kept_document(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 200)
    texts = versions(60)
    search = finished(tmp_path, texts, part_size=6)
    found = originals_of(search)
    assert any(found.get(original) in found for original in found.values()), "there should be long chains"

    def kept_for(number):
        return kept_for(found[number]) if number in found else number

    assert [row["dedup_id"] for row in drop_rows(search)] == [f"{text_hash(texts[kept_for(n)]):016x}" for n in found]


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_links_lead_to_their_roots(tmp_path, chunk_size):
    rng = random.Random(0)
    original = {n: rng.choice([n - 1, n - 1, rng.randrange(n)]) for n in range(1, 300) if rng.random() < 0.9}
    root = {}
    for n in range(300):
        root[n] = root[original[n]] if n in original else n
    links = np.array([(n, to, original[to]) for n, to in original.items() if to in original], originals.LINKS.dtype)
    chunks = (links[start : start + chunk_size] for start in range(0, len(links), chunk_size))
    found = [row for chunk in originals.roots_of(chunks, tmp_path) for row in chunk.tolist()]
    assert found == [(n, root[n]) for n in links["later"].tolist()]


def test_after_a_mended_part_only_its_pairs_are_aligned(tmp_path, monkeypatch):
    aligned = []
    edits_of = differences.edits_of
    monkeypatch.setattr(differences, "edits_of", lambda *pair: aligned.append(pair) or edits_of(*pair))
    crowd = exchanges(40)
    texts = [*scattered_copies(100)[0], *crowd, with_typos(crowd[20], 300), *versions(19)]
    finished(tmp_path / "kept", texts, part_size=10)
    num_fresh = len(aligned)
    texts[95] = with_typos(crowd[30], 200).upper()
    texts[99] = texts[1].upper()
    del aligned[:]
    mended = finished(tmp_path / "kept", texts, part_size=10)
    assert aligned and len(aligned) < num_fresh / 2
    assert all({later.text, earlier.text} & set(texts[90:100]) or later.text in crowd for later, earlier in aligned)
    assert lists_of(mended) == lists_of(finished(tmp_path / "fresh", texts, part_size=10))

    del aligned[:]
    longer = finished(tmp_path / "kept", [*texts, texts[2].upper()], part_size=10)
    assert {later.text for later, _ in aligned} == {texts[2].upper()}
    assert lists_of(longer)[:-1] == lists_of(mended)

    for memo in (tmp_path / "kept").rglob("aligned*"):
        memo.write_bytes(memo.read_bytes()[:-30])
    assert lists_of(finished(tmp_path / "kept", [*texts, "new"], part_size=10))[:-1] == lists_of(mended)


@pytest.mark.parametrize("part_size", [10, 50])
def test_a_search_that_is_stopped_after_every_task_gives_the_same_lists(tmp_path, part_size):
    texts = [*scattered_copies(60)[0], *versions(30)]
    expected = lists_of(finished(tmp_path / "whole", texts, part_size=part_size))
    search = search_of(tmp_path / "stopped", texts, part_size=part_size)

    def run_one(tasks, _label):
        for task in [task for task in tasks if not task.output.exists()][-1:]:
            pickle.loads(pickle.dumps(task)).do()
            raise InterruptedError

    while not all(path.exists() for path in search.drop_lists):
        with pytest.raises(InterruptedError):
            find_duplicates([search], run_one)
    search.remove_scratch()
    assert sorted(search.folder.iterdir()) == search.drop_lists and lists_of(search) == expected
    search.drop_lists[0].unlink()
    find_duplicates([search], run_pass)
    assert lists_of(search) == expected


def test_signatures_are_those_that_workdirs_hold():
    signatures, _ = minhash.signatures_of(TextBatch.of(["The 12 quiet lamps of Café 中文 were lit. " * 5]))
    assert minhash.band_keys(signatures)[0, :2].tolist() == [2554003030289134435, 2283990294833037534]


def test_minhash_is_the_least_product_of_each_multiplier():
    texts = [record["text"] for record in islice(builtin.python_docs(), 12)]
    texts += ["too short", " ".join(texts), "", *(" ".join(prose(n, 3).split()[n:]) for n in range(4))]
    multipliers = noise(np.arange(128), "minhash").astype(np.uint32) | 1
    shingles = [NormalizedText([text]).grams(5)[1].astype(np.uint32) for text in texts if len(unit_list(text)) >= 24]
    assert {len(each) % 4 for each in shingles} == {0, 1, 2, 3}
    expected = [minhash.one_byte_each((each[:, None] * multipliers).min(0)) for each in shingles]
    assert np.array_equal(minhash.signatures_of(TextBatch.of(texts))[0], expected)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"ab Z,.\n\r中é\u0301\u200b²", "\U00020001", " 12 "]), max_size=40).map("".join))
def test_words_are_the_units_but_for_whole_numbers(text):
    words = words_of(text)
    spelled = ["".join(unit_list(text[start:end])) for start, end in zip(words.starts, words.ends, strict=True)]
    assert [unit for word in spelled for unit in (word if word == "12" else [word])] == unit_list(text)
    assert len(set(spelled)) == len(set(words.hashes.tolist())) == len(set(zip(spelled, words.hashes, strict=True)))
    assert all(text[start - 1] == "\n" for start in words.line_starts[1:-1])
