"""Each fast path against a plain one."""

import ast
import csv
import gzip
import io
import json
import re
from itertools import accumulate, islice

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.decontamination.matchers import code
from data_prep.decontamination.matchers.python_outline import hash_word
from data_prep.heldout.lookup import Lookup
from data_prep.read import builtin, tasks
from data_prep.read.formats import json_files
from data_prep.read.inputs import find_inputs
from data_prep.read.readers import read_records
from data_prep.read.splitting import SplitFileTask
from data_prep.text.normalize import NormalizedText
from data_prep.text.utf8 import Utf8Texts
from midtrain_common.errors import MidtrainError
from tests.support.corpus import build, tagged_documents, training_documents, write_documents, write_jsonl
from tests.support.plain_text import PlainUnits

AWKWARD = st.sampled_from([*" \n\t\r'sa1ßıİ²Ⅷé中ｱ😀\u0301\u200b\u00a0", "'ll", "  ", "the ", "\U00020001", "<|end|>"])
TEXTS = st.lists(st.lists(AWKWARD | st.characters(codec="utf-8"), max_size=60).map("".join), min_size=1, max_size=5)


@given(TEXTS, st.integers(1, 6))
def test_units_and_their_hashes(texts, size):
    fast = NormalizedText(texts)
    # The plain form knows only Unicode's reference case folding, which leaves the Turkish dotless i apart.
    plain = PlainUnits([re.sub("[ı\U0001d6a4]", "i", text) for text in texts])
    for name in ("places", "starts", "text_unit_offsets", "owner"):
        assert getattr(fast, name).tolist() == getattr(plain, name).tolist()
    assert [array.tolist() for array in fast.grams(size)] == [array.tolist() for array in plain.grams(size)]
    assert list(map(ord, fast.canonical(0, len(fast.places)))) == plain.letters.tolist()


@given(*[st.lists(st.sampled_from([0, 1, 2**64 - 1, 2**63]) | st.integers(0, 2**64 - 1), max_size=40)] * 2)
def test_lookup(known, asked):
    asked = asked + known[::2]
    found = Lookup(np.array(known, np.uint64)).find(np.array(asked, np.uint64))
    expected = [(a, k) for a, query in enumerate(asked) for k, value in enumerate(known) if query == value]
    assert sorted(zip(*(side.tolist() for side in found), strict=True)) == expected


def test_the_outline_never_hides_a_function_of_equal_structure():
    """`ast.unparse` rewrites spacing, quotes and brackets, and drops comments."""

    def functions(text):
        batch = Utf8Texts.encoded(["def", text, ""])
        found = map(code.Function._make, code.functions_in(batch).tolist())
        return [(function, header) for function in found if (header := function.header(batch))]

    compared = 0
    for text in (record["text"] for record in islice(builtin.python_code(), 25)):
        assert [header[0] for _, header in functions(text)] == [match[0] for match in code.HEADER.finditer(text)]
        for function, header in functions(text):
            if signature := code.signature(header):
                openings = [hash_word(words.replace("self", "")) for words in accumulate(signature.split())]
                assert function.opening_hash in openings, header[0]
            source = code.source_of(header)
            if not (structure := code.structure(source)):
                continue
            for copy, copy_header in functions(ast.unparse(code.parse_function(source)))[:1]:
                if code.structure(code.source_of(copy_header)) == structure:
                    compared += 1
                    assert function.outline == copy.outline, source
    assert compared > 100


def saved(rows, kind):
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    if kind == "csv":
        (writer := csv.DictWriter(text := io.StringIO(), ["text"])).writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=7)
        return file.getvalue()
    plain = ("\ufeff" + "\r\n\r\n".join(lines) if kind.startswith("windows") else "\n".join(lines) + "\n").encode()
    return gzip.compress(plain) if kind.endswith("gz") else plain


@pytest.mark.parametrize("kind", ["jsonl", "windows.jsonl", "jsonl.gz", "windows.jsonl.gz", "csv", "parquet"])
@pytest.mark.parametrize("size", [1, 37, 200])
def test_the_pieces_of_a_file_hold_its_records_under_their_own_numbers(tmp_path, kind, size):
    (path := tmp_path / f"in.{kind}").write_bytes(
        saved([{"text": f"é{n}\u2028\nx" * (n % 9 + 1)} for n in range(60)], kind)
    )
    (cut := SplitFileTask(tmp_path / "cut", file := find_inputs([str(path)])[0], size)).do()
    assert len(cut.pieces()) > 1
    found = [(record.place, record.fields()) for piece in cut.pieces() for record in piece.records()]
    assert found == [(record.place, record.fields()) for record in read_records(file)] and len(found) == 60


def test_a_file_in_pieces_gives_the_documents_of_the_whole(tmp_path, tokenizer, monkeypatch):
    path = str(write_documents(tmp_path / "in.jsonl", tagged_documents(0, 200)))
    whole = training_documents(build(tmp_path / "whole", tokenizer, files=path))
    monkeypatch.setattr(tasks, "TASK_BYTES", 8000)
    assert training_documents(build(tmp_path / "cut", tokenizer, files=path)) == whole


def test_a_document_past_the_limit_is_refused(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_CHARACTERS", 100)
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "w1"}, {"text": "w1 " * 50}])
    with pytest.raises(MidtrainError, match=r"line 2.*may have up to"):
        build(tmp_path / "data", tokenizer, files=str(path))
