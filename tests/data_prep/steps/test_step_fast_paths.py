"""Each step's compiled or batched code against a plain version of it, on seeded random text."""

import random
import re
from urllib.parse import urlsplit

import pytest

from benchmarks.masking import made_up
from data_prep.steps.filters.language import prose_of
from data_prep.steps.filters.language_identifier import language_identifier
from data_prep.steps.filters.reliability import host_of
from data_prep.steps.filters.repetition import repeated_shares
from data_prep.steps.filters.scores import WordList
from data_prep.steps.generation.store import Reply, ReplyStore
from data_prep.steps.scan_kernels import character_classes, codes_of, template_of, text_of
from data_prep.steps.transforms.private import hinted_patterns, mask
from data_prep.steps.transforms.private_patterns import PATTERNS
from data_prep.steps.transforms.word_index import WordIndex
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from data_prep.text.normalize import unit_list

PIECES = [
    *" " * 14,
    *"\n\r\t\x1c\x85\u2028\xa0$$\\_.,;(=#1٣²中䷀😀éİß\0",
    "The",
    "the",
    "word",
    "aB",
    "x2",
    "über",
    "язык",
]


def random_texts(pieces=PIECES, count=300, longest=300):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randrange(longest))) for _ in range(count)]


def test_prose_is_found_as_by_regular_expressions():
    for text in random_texts([*PIECES, *["plain words "] * 30], longest=900):
        lines = [re.sub(r"(?a)\$[^$]*\$|\\\w+|\w*[0-9_]\w*", " ", line) for line in text[:4000].splitlines()]
        lines = [" ".join(line.split()) for line in lines]
        limits = [max(30, 25 * len(re.findall(r"[;{}\[\]=<>()*+/^|]", line))) for line in lines]
        kept = [line for line, limit in zip(lines, limits, strict=True) if len(line.encode()) > limit]
        assert prose_of(text[:4000]) == " ".join(kept)


def test_the_probabilities_of_languages_are_py3langid_s():
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    reference = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier = language_identifier()
    for text in [
        "a",
        "\0",
        "ALL IN CAPITALS",
        "Ово је реченица, ovo je rečenica",
        *filter(None, random_texts(count=60)),
    ]:
        columns = zip(identifier.codes, identifier.probabilities(text).tolist(), strict=True)
        assert dict(reversed(list(columns))) == pytest.approx(dict(reference.rank(text)), abs=1e-6)


def test_templates_and_words_are_found_as_by_regular_expressions():
    for text in random_texts():
        template = text_of(template_of(codes_of(text), character_classes()))
        assert template == " ".join(re.sub(r"\d[\d.,]*|\b[A-Z]\w*", "#", text).split())
        positions = {}
        for position, word in enumerate(re.findall("[\u3400-\u9fff]|[^\\W\u3400-\u9fff]+", text)):
            positions.setdefault(word.lower(), []).append(position)
        index = WordIndex(text)
        assert {word: index.positions(word) for word in index.counts} == positions


def test_a_text_s_repeats_and_listed_words_do_not_depend_on_its_batch():
    texts = random_texts(["a ", "a ", "a ", "B, "], longest=60) * 2
    entries = ["b b b", "a b", "c", "B b B"]
    found = WordList(entries).entries_in(texts)
    for index, (text, share) in enumerate(zip(texts, repeated_shares(texts), strict=True)):
        words = unit_list(text)
        ngrams = [tuple(words[start : start + 10]) for start in range(len(words) - 9)]
        assert share == (1 - len(set(ngrams)) / len(ngrams) if ngrams else 0)
        assert found.get(index, []) == [entry for entry in entries if entry.lower() in " ".join(words)]


def test_no_text_that_a_pattern_matches_lacks_its_hint():
    rng = random.Random(0)
    lines = [line.format(value) for _ in range(20) for value, forms in made_up(rng).values() for line in forms]
    marker = "-----{} PRIVATE" + " KEY-----"
    lines += [marker.format("BEGIN") + "a" * 40 + marker.format("END"), "AK" + "IA" + "B" * 16, "AI" + "za" + "b" * 35]
    lines += [".".join(["ey" + "Jabcdefgh"] * 3), "11010519491231002X", "电话:138 0013 8000", "3782 822463 10005"]
    texts = [*lines, *random_texts([*lines[::7], *PIECES], count=200, longest=6)]
    hinted = hinted_patterns(texts)
    matched = [{number for number, one in enumerate(PATTERNS) if one.expression.search(text)} for text in texts]
    assert set().union(*matched) == set(range(len(PATTERNS)))
    for index, text in enumerate(texts):
        assert matched[index] <= hinted.get(index, set())
        assert mask(text, hinted=hinted.get(index, ())) == mask(text)


def test_a_plain_address_has_the_host_that_urlsplit_gives():
    for address in random_texts(["https://", "a", "b.org", ".", "/", ":80", "@", "A", "\n", "*"], 2000, 6):
        url = re.sub("^(?:https:/+|(?:[aA][a-zA.]*:|b[a-zA.]*:)?//)?", "//", address)
        assert host_of(address) == (urlsplit(url).hostname or "").strip("*.")


def test_near_misses_of_an_answer_are_searched_once(monkeypatch):
    from data_prep.steps.verifiers import verify_answers

    searched = []
    find_units = verify_answers.find_units
    monkeypatch.setattr(verify_answers, "find_units", lambda *texts: searched.append(texts[1]) or find_units(*texts))
    evidence = ("non-toxic " + "filler " * 100) * 100 + "toxic"
    assert find_answer("toxic", evidence) == (len(evidence) - 5, len(evidence))
    assert sum(map(len, searched)) < 3 * len(evidence)


def test_a_solution_that_loops_on_its_answer_has_none():
    assert math_fault(r"\boxed{2} " + "The answer is correct.\n" * 3, "2") is None
    assert math_fault(r"\boxed{2} " + "The answer is correct.\n" * 3000, "2")[0] == "no_answer"


def test_stored_replies_are_found_with_any_state_of_their_index(tmp_path):
    store = ReplyStore(tmp_path)
    rng = random.Random(0)
    keys = [f"abc{rng.getrandbits(116):029x}" for _ in range(60)]
    replies = {}
    for number, key in enumerate([*keys, *keys[:20]]):
        replies[key] = Reply(f"{number} " * 2000, "stop", number)
        store.put(key, replies[key])
    index = (tmp_path / "abc.index").read_bytes()
    for content in (index, index[:48], index[:50], b""):
        (tmp_path / "abc.index").write_bytes(content)
        assert {key: store.get(key) for key in keys} == replies
        assert store.get("abc" + "0" * 29) is None
