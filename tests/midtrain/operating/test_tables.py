"""Tables in a narrow terminal."""

import random
import re
import sys
from collections import Counter

import pytest
from rich.cells import cell_len

from midtrain.console import show_grid, show_table

NAMES = [f"nemotron-cc-high-quality-synthetic-diverse-qa-{letter}{other}" for letter in "abcde" for other in "uvwxyz"]
NUMBER = re.compile(r"[+-]?\d[\d,.]*\d")


@pytest.fixture
def terminal(capsys, monkeypatch):
    def printed(width, show, *arguments):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setenv("COLUMNS", str(width))
        monkeypatch.setenv("TERM", "xterm")
        show(*arguments)
        text = re.sub("\x1b\\[[0-9;]*m", "", capsys.readouterr().out)
        assert max(map(cell_len, text.splitlines())) <= width
        return text

    return printed


def random_cell(rng, is_text):
    count = f"{rng.randrange(10, 10**13):,}"
    gain = f"{rng.uniform(-1, 1):+.3f} [{rng.uniform(-1, 1):+.3f}, {rng.uniform(-1, 1):+.3f}]"
    texts = [
        rng.choice(NAMES),
        f"{rng.choice(NAMES)}@step-{count}",
        f"near copy {count}, 重複 {count}",
        f"a {gain}\nb",
        "",
    ]
    return rng.choice(texts if is_text else [count, gain, ""])


@pytest.mark.parametrize("seed", range(9))
def test_a_table_fits_and_keeps_every_number_whole(terminal, seed):
    rng = random.Random(seed)
    text_columns = rng.randrange(1, 5)
    header = ["source", *rng.sample(NAMES, text_columns + seed)]
    rows = [[name, *(random_cell(rng, index < text_columns) for index in range(1, len(header)))] for name in NAMES[:8]]
    text = terminal((80, 100, 120)[seed % 3], show_table, "Title", header, rows, text_columns)
    assert Counter(NUMBER.findall(text)) == Counter(NUMBER.findall(" ".join(cell for row in rows for cell in row)))


def test_each_further_block_repeats_the_columns_that_name_its_rows(terminal):
    rows = [
        ["main", source, *(f"{column}00,000,000,00{row}" for column in range(1, 8))] for row, source in enumerate("ab")
    ]
    text = terminal(80, show_table, "Data", ["stage", "source", *"tuvwxyz"], rows, 2)
    assert text.count("Data, continued") == 2
    for row in rows:
        lines = [line.split() for line in text.splitlines() if line.split()[:2] == row[:2]]
        assert [cell for line in lines for cell in line[2:]] == row[2:]


def test_thirty_sources_go_down_the_page_with_their_names_whole(terminal):
    cells = {"base": dict.fromkeys(NAMES, "2.500"), "main": dict.fromkeys(NAMES[1:], "2.250 (-0.250)")}
    lines = [line.split() for line in terminal(80, show_grid, "Held-out loss", cells).splitlines()]
    assert lines[-30:] == [[NAMES[0], "2.500"], *([name, "2.500", "2.250", "(-0.250)"] for name in NAMES[1:])]
