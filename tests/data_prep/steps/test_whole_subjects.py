"""A step judges all of its subject: the whole number, address and document."""

from types import SimpleNamespace

import numpy as np
import pytest

from data_prep.read.documents import Document
from data_prep.steps.filters import scores
from data_prep.steps.filters.language import NUM_WINDOWS, SAMPLE_CHARACTERS, sample_of
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from recipes.schema.steps.filters import Language, Quality, Reliability, Unsafe
from tests.data_prep.applying import apply_step

ENGLISH = "The committee met on a rainy morning, and agreed after a long debate to repair the old bridge.\n"
GERMAN = "Der Ausschuss traf sich an einem Regentag und beschloss, die alte Brücke vor dem Winter zu reparieren.\n"


def is_kept(step, text="text", **fields):
    [item] = apply_step([Document("0", "line 1", text, fields)], step)
    return isinstance(item, Document)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("3,5", ["3.5", r"\frac{7}{2}", "3, 5", "5 and 3", r"3,5\text{ m}"], ["5,3", "35", "3", "5", "5.3"]),
        ("12,50 €", ["12.5", "12,50"], ["50,12 €", "1250"]),
        ("0,5", ["1/2"], ["5,0", "5"]),
        ("0,125", ["1/8"], ["125"]),
        ("1.000,5", ["1000.5"], ["1.0005", "5"]),
        ("2,0", ["0, 2"], ["2", "0,2"]),
        ("1,2", ["2, 1"], ["1,20"]),
        ("1,234", ["1234"], ["1.234"]),
        ("1,00,000", ["100000"], ["1,0,0"]),
        ("5,25,125", ["125,25,5"], ["525125"]),
        ("1/2,3/4", ["3/4,1/2"], ["1/2"]),
        ("(3,5)", ["(3, 5)"], ["3.5", "(5,3)"]),
    ],
)
def test_a_comma_may_be_a_decimal_comma(reference, right, wrong):
    boxed = r"\boxed{%s}"
    assert [given for given in right + wrong if not math_fault(boxed % given, boxed % reference)] == right
    assert [other for other in right + wrong if not math_fault(boxed % reference, boxed % other)] == right


@pytest.mark.parametrize(
    "number", ["5,5", "2,5", "5½", "5 1/2", "5 000", "5\u202f000", "5^6", "10^5", "5⁴", "5 × 10^3"]
)
def test_a_part_of_a_number_is_not_evidence(number):
    evidence = f"It is {number} in all."
    assert not find_answer("5", evidence)
    assert not find_answer("55", evidence)
    assert find_answer(number, evidence)


def test_a_date_is_not_one_number():
    assert find_answer("2016", "On May 5,2016 it opened.")
    assert find_answer("500", "In 1990 500 men came.")


@pytest.mark.parametrize(
    "url",
    ["a.org/x//y", "a.org?next=http://b.org", "www.a.org:80//x", "//a.org", "HTTP:/a.org/x", r"http://a.org\x@b.org"],
)
def test_the_host_is_found_in_any_spelling(url):
    assert not is_kept(Reliability(block=["a.org"]), url=url)
    assert is_kept(Reliability(block=["b.org"]), url=url)


@pytest.mark.parametrize(
    "line", ["bücher.de", "xn--bcher-kva.de", "0.0.0.0 b.org bücher.de", "bücher.de # shop", "||bücher.de^"]
)
def test_a_block_list_is_read_in_its_common_forms(tmp_path, line):
    (tmp_path / "list").write_text(line)
    step = Reliability(block_file=str(tmp_path / "list"))
    urls = ["https://BÜCHER.de/x", "https://xn--bcher-kva.de", "http://0.0.0.0", "shop"]
    assert [is_kept(step, url=url) for url in urls] == [False, False, True, True]


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_the_language_is_that_of_the_whole_document(line_end):
    step = Language(keep=["en"])
    assert not is_kept(step, (ENGLISH * 50 + GERMAN * 1000).replace("\n", line_end))
    assert is_kept(step, (GERMAN * 50 + ENGLISH * 1000).replace("\n", line_end))
    assert len(sample_of(ENGLISH * 1000)) < SAMPLE_CHARACTERS + NUM_WINDOWS


def test_a_classifier_reads_all_of_a_document(monkeypatch):
    class WordTokenizer(SimpleNamespace):
        def __call__(self, text, verbose):
            return {"input_ids": text.split()}

    def classify_start(name, label, texts):
        return [float("very bad words" in " ".join(text.split()[:64])) for text in texts]

    monkeypatch.setattr(scores, "load_model", lambda *_: (WordTokenizer(model_max_length=64), None))
    monkeypatch.setattr(scores, "classify", classify_start)
    texts = ["ok " * 500, *("ok " * at + "very bad words " + "ok " * (500 - at) for at in range(501)), "ok"]
    items = apply_step([Document("0", "line 1", text, {}) for text in texts], Unsafe(model="any", label="bad"))
    assert [isinstance(item, Document) for item in items] == [True, *[False] * 501, True]


def test_a_whole_documents_quality_is_the_mean_over_its_text(monkeypatch):
    class WordTokenizer(SimpleNamespace):
        def __call__(self, text, verbose):
            return {"input_ids": text.split()}

    def share_of_good_words(name, label, texts):
        return [np.mean([word == "good" for word in text.split()[:64]]) for text in texts]

    monkeypatch.setattr(scores, "load_model", lambda *_: (WordTokenizer(model_max_length=64), None))
    monkeypatch.setattr(scores, "classify", share_of_good_words)
    texts = ["good " * 250 + "junk " * 750, "junk " * 100 + "good " * 900, "good junk"]
    documents = [Document("0", "line 1", text, {}) for text in texts]
    for whole, expected in {False: [1, 0, 0.5], True: [0.25, 0.9, 0.5]}.items():
        items = apply_step(documents, Quality(model="any", whole=whole))
        assert [item.notes["quality"] for item in items] == pytest.approx(expected, abs=0.05)
