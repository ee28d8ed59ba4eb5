"""Scored text is found inside what pages, e-mail, logs and programs put around it and between its lines."""

import json
import quopri
import textwrap
from urllib.parse import quote, urlencode

import pytest
import yaml

from data_prep.decontamination.detector import Detector
from data_prep.decontamination.items import BenchmarkItem
from data_prep.heldout.documents import HeldOutDocument
from data_prep.text.batch_decoding import signs_of
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import unit_list
from data_prep.text.utf8 import Utf8Texts
from tests.midtrain.sources.test_held_out_search import dropped

ENGLISH = (
    "A ferry leaves the island at dawn, with nine goats aboard. At each stop, two goats jump off, and a farmer brings "
    "one. The captain, who counts badly, asks his daughter for help. How many goats reach the mainland?"
)
RUSSIAN = (
    "Паром уходит с острова на рассвете, взяв на борт девять коз. На каждой остановке, как всегда, две козы прыгают "
    "на берег. Капитан, который плохо считает, просит дочь помочь. Сколько коз доплывёт до материка?"
)
CHINESE = "渡船在黎明时分离开小岛，船上载着九只山羊。每到一站就有两只山羊跳下船，请问最后有多少只山羊能够到达大陆？"


def by_line(layout):
    return lambda text: "\n".join(layout.format(n=n, line=line) for n, line in enumerate(textwrap.wrap(text, 24), 1))


def as_latin_1(text):
    return text.encode().translate(None, bytes(range(0x80, 0xA0))).decode("latin-1")


WRAPPERS = {
    "line numbers": by_line("{n:3} {line}"),
    "a log": by_line("2024-03-01 12:00:{n:02},120 INFO {line}"),
    "a build's log": by_line("[2024-03-01T12:00:{n:02}.1234567Z] {line}"),
    "raw strings": by_line('    r"{line} "'),
    "citations": lambda text: text.replace(",", ",[12]").replace(".", ".[3][4]"),
    "e-mail": lambda text: quopri.encodestring(text.encode()).decode(),
    "a URL": lambda text: f"https://example.org/search?q={quote(text)}&page=2",
    "a form": lambda text: f"POST /ask {urlencode({'q': text})}",
    "a URL in a URL": lambda text: f"/login?next={quote(quote(text))}",
    "YAML": lambda text: yaml.dump({"text": text}, width=40),
    "a picture": lambda text: f'<p><img src="a.png" alt="{text}"></p>',
    "an attribute": lambda text: f"<div class='card' data-question='{text}'></div>",
    "Latin-1": as_latin_1,
    "Latin-1 in JSON": lambda text: json.dumps({"text": as_latin_1(text)}),
}
TEXTS = [ENGLISH, RUSSIAN, CHINESE]


@pytest.mark.parametrize("question", TEXTS, ids=["en", "ru", "zh"])
def test_an_item_is_found_in_each_wrapper(question):
    detector = Detector.of([BenchmarkItem("quiz", "ferry", question)])
    hits = detector.scan([wrap(question) for wrap in WRAPPERS.values()])
    assert [name for index, name in enumerate(WRAPPERS) if index not in hits] == []
    padding = "Nothing happened on that day.\n" * 200
    assert len(detector.scan([f"{padding}{wrap(question)}\n{padding}" for wrap in WRAPPERS.values()])) == len(WRAPPERS)
    assert not detector.scan([wrap(other) for wrap in WRAPPERS.values() for other in TEXTS if other != question])


@pytest.mark.parametrize("text", TEXTS, ids=["en", "ru", "zh"])
def test_a_held_out_document_is_found_in_each_wrapper(tmp_path, text):
    copies = {name: wrap(text) for name, wrap in WRAPPERS.items()}
    others = [wrap(other) for wrap in WRAPPERS.values() for other in TEXTS if other != text]
    found = dropped(tmp_path, HeldOutDocument("web", "ferry", text), [*copies.values(), *others])
    assert [name for name, copy in copies.items() if copy not in found] == []
    assert len(found) == len(copies)


def test_a_held_out_table_is_found_with_its_rows_on_one_line(tmp_path):
    table = "\n".join(f"{rank} {name} Rovers" for rank, name in enumerate(ENGLISH.split(), 1))
    copy = table.replace("\n", " ")
    assert dropped(tmp_path, HeldOutDocument("web", "table", table), [copy]) == [copy]


@pytest.mark.parametrize(("num_pages", "num_dropped"), [(2, 2), (25, 0)])
def test_a_held_out_sentence_is_found_inside_pages_unless_it_is_a_saying(tmp_path, num_pages, num_dropped):
    sentence = "The captain, who counts badly, asks his daughter for help."
    assert len(dropped(tmp_path, HeldOutDocument("web", "a", sentence), [sentence] * num_pages)) == num_dropped


@pytest.mark.parametrize("link", ["[real](/a%20b%20c%20d)", '<a href="/?q=%22a%20b%22">real</a>'])
def test_a_link_with_percent_escapes_is_still_removed(link):
    assert unit_list(unescaped(f"Solve for {link} x")) == ["solve", "for", "real", "x"]


def test_an_item_is_found_in_the_target_of_a_link():
    assert Detector.of([BenchmarkItem("quiz", "ferry", ENGLISH)]).scan([f"[Ask](/?{urlencode({'q': ENGLISH})})"])


@pytest.mark.parametrize("text", ["m = n%60+1", "'%2d:%2d' % time", "50%-60% of them"])
def test_other_percent_signs_stay(text):
    assert unescaped(text) == text


@pytest.mark.parametrize("layout", ["{n:3} {line}", "{n}\t{line}", "2024-03-01 12:00:0{n},120 INFO {line}"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_listing_of_few_lines_is_recognised(tmp_path, layout, count):
    question = "Which ferry takes the nine goats from the island to the mainland?"
    lines = textwrap.wrap(question, {2: 36, 3: 25}[count])
    assert len(lines) == count
    listing = "\n".join(layout.format(n=n, line=line) for n, line in enumerate(lines, 1))
    assert len(Detector.of([BenchmarkItem("quiz", "ferry", question)]).scan([listing, f"Output:\n{listing}"])) == 2
    assert dropped(tmp_path, HeldOutDocument("web", "ferry", question), [listing]) == [listing]


def test_symbols_are_compared_without_what_a_reader_does_not_see():
    def asked(brackets):
        return f"Finish this sequence, so that every bracket is properly closed. Input: {' '.join(brackets)}"

    detector = Detector.of([BenchmarkItem("dyck", str(n), asked("[{" + "(" * n), "]") for n in range(1, 9)])
    edits = [("seq", "seq\xad"), (" ", " \u200b"), ("[", "\\["), (".", " . ")]
    assert len(detector.scan([asked("[{((").replace(*edit) for edit in edits])) == len(edits)
    assert not detector.scan([asked("[<((").replace(*edit) for edit in edits])


def test_a_formula_is_read_from_its_picture_but_a_label_is_not():
    page = '<p>Solve <img alt="$x^2=4$" src="a.png"> for <a title="Real number" href="/r">real</a> x</p>'
    assert unescaped(page).split() == ["Solve", "$x^2=4$", "for", "real", "x"]


def test_only_numbers_that_count_the_lines_are_removed():
    assert unescaped("x\n1 a\n2 b\n3 c\n4\n12 men dig\n0").split() == ["x", "a", "b", "c", "12", "men", "dig", "0"]


@pytest.mark.parametrize("text", ["x=10, y=AB\nz=\n", "a[1] = b[2]", "In\n2024-03-01 it\n3 men\nran", "'a'\nfor b"])
def test_ordinary_text_is_not_decoded(text):
    assert unescaped(text) == text
    assert not signs_of(Utf8Texts.encoded([text])).any()
