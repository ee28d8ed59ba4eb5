import random
from itertools import accumulate

import pytest

from benchmarks.speed.prepare.listed_parts import run_pass, search_of, text_hash
from data_prep.dedup.kept_ids import KeptIds
from data_prep.exchange import sorting
from data_prep.parts.drop_list import read_drop_lists, write_drop_list


@pytest.mark.parametrize("part_size", [7, 60])
def test_ids_lead_to_the_kept_document_through_any_searches(tmp_path, monkeypatch, part_size):
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 100)
    rng = random.Random(0)
    texts, original = [], {}
    for number in range(140):
        if number and rng.random() < 0.7:
            original[number] = rng.randrange(number)
        is_equal = number in original and rng.random() < 0.3 and original[number] not in original
        texts.append(texts[original[number]] if is_equal else f"text {number}")
    across = search_of(tmp_path, texts[70:], texts[:70], part_size, "exact")
    sizes = [min(part_size, 70 - start) for start in range(0, 70, part_size)] * 2
    firsts = [0, *accumulate(sizes)]

    def drop(number, named):
        return {"reason": "duplicate", "evidence": str(original[number]), "dedup_id": f"{text_hash(texts[named]):016x}"}

    def kept_for(number):
        return kept_for(original[number]) if number in original else number

    lists = [[tmp_path / "lists" / "within" / str(index)] for index in range(len(sizes))]
    for [path], first, size in zip(lists, firsts, sizes, strict=False):
        copies = [number for number in range(first, first + size) if number in original]
        write_drop_list(path, [{"number": number - first, **drop(number, original[number])} for number in copies])
    found = {}
    for index, path in enumerate(KeptIds(across, lists).drop_lists(run_pass), len(across.earlier_sources)):
        found |= {firsts[index] + number: row for number, row in read_drop_lists([*lists[index], path]).items()}
    assert found == {number: drop(number, kept_for(number)) for number in original if number >= 70}
