import json

import pytest

from midtrain_common import spares
from midtrain_common.errors import Damaged
from midtrain_common.files import json_bytes, parse_json, read_json, update_json, write_json

CONTENT = {"loss": 2.5, "names": ["a, b", "é"], "steps": {"3": None}}


def each_damage(content):
    """Every flipped bit, and every cut that loses more than the last line break."""
    for at in range(len(content)):
        yield from (content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :] for bit in range(8))
    yield from (content[:at] for at in range(len(content) - 1))
    yield bytes(len(content))


@pytest.mark.parametrize("indent", [1, None])
def test_no_damage_to_a_json_file_goes_unnoticed(tmp_path, indent):
    whole = json_bytes(CONTENT, indent)
    assert parse_json(whole, tmp_path) == CONTENT and json.loads(whole).items() >= CONTENT.items()
    for content in each_damage(whole):
        with pytest.raises(Damaged, match="Delete it"):
            parse_json(content, tmp_path)


def test_a_file_of_the_first_release_is_read_and_left_as_it_is(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"format": 1, **CONTENT}))
    assert read_json(path) == CONTENT and not update_json(path, CONTENT)


def test_an_update_writes_over_damage(tmp_path):
    write_json(path := tmp_path / "a.json", CONTENT)
    path.write_text(path.read_text().replace("2.5", "2.4"))
    assert update_json(path, CONTENT) and read_json(path) == CONTENT


def append(path, content):
    with path.open("ab") as file:
        file.write(content)
    spares.keep_spare(path)


def test_a_log_is_mended_from_its_spare(tmp_path):
    append(path := tmp_path / "log", b"one\n")
    append(path, b"two\n")
    assert spares.files_with_spares(tmp_path) == [path] and not spares.mend(path)
    for content in each_damage(b"one\ntwo\n"):
        path.write_bytes(content)
        assert spares.mend(path) and path.read_bytes() == b"one\ntwo\n"


def test_what_was_cut_or_replaced_does_not_come_back(tmp_path):
    append(path := tmp_path / "log", b"one\ntwo\n")
    append(path, b"three\n")
    spares.cut(path, 4)
    append(path, b"2\n")
    path.write_bytes(b"")
    assert spares.mend(path) and path.read_bytes() == b"one\n2\n"
    spares.write_with_spare(path, b"1")
    assert not spares.mend(path) and path.read_bytes() == b"1"


def test_a_damaged_spare_is_not_written_back(tmp_path):
    append(path := tmp_path / "log", b"one\n")
    spares.pieces_of(path)[0].path.write_bytes(b"eno\n")
    assert not spares.mend(path)
    path.write_bytes(b"o")
    with pytest.raises(Damaged, match="so is its spare"):
        spares.mend(path)
    assert path.read_bytes() == b"o"


def test_a_damaged_record_is_read_from_its_spare(tmp_path):
    spares.write_with_spare(path := tmp_path / "a.json", json_bytes(CONTENT))
    path.write_text("{")
    assert spares.read_json_or_spare(path) == CONTENT and path.read_text() == "{"
