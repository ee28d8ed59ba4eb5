import random
import textwrap

import pytest

from data_prep.decontamination.detector import Detector
from data_prep.decontamination.items import BenchmarkItem, question_and_answer, read_items
from data_prep.decontamination.matchers import exact
from data_prep.read.builtin import python_docs
from data_prep.shards.manifest import BenchmarkCoverage
from midtrain_common.errors import MidtrainError
from tests.support.corpus import write_jsonl

FILLER = "\n".join(document["text"] for document in python_docs())[:50_000]
QUESTION = (
    "Marta keeps 1,250 bees in each of her hives, and every spring a fifth of them leave with the old queen. "
    "If she owns seven hives and sells two before the spring, how many bees stay with her afterwards?"
)
ANSWER = (
    "After the sale she has five hives, which hold 6250 bees between them. A fifth of those, or 1250, fly off "
    "with the queens, so that four fifths remain in her garden when summer comes. That makes 5000."
)
FUNCTION = '''def longest_rising_stretch(heights: list[int], slack: int) -> int:
    """How long does the path keep going up, if small dips are forgiven?"""
'''
BODY = """    best = run = 0
    for left, right in zip(heights, heights[1:]):
        run = run + 1 if right + slack > left else 0
        best = max(best, run)
    return best + 1
"""
PROMPT = "Read the following expression carefully, and then say in one word what its value is when all is done: "
ITEMS = [
    BenchmarkItem("math", "bees", QUESTION, ANSWER),
    BenchmarkItem("zh", "bridge", "那座旧桥是在1985年由NFL的哪位工程师修好的？", "王工"),
    BenchmarkItem("code", "stretch", FUNCTION, BODY),
    BenchmarkItem("short", "capital", "Capital of Burkina Faso?", "Ouagadougou"),
    BenchmarkItem("short", "label", "Which is true?", "B"),
    *(
        BenchmarkItem(
            "templated",
            f"t{n}",
            f"{PROMPT}{' '.join(random.Random(n).choices(['not', 'true', 'and', 'or', 'false'], k=14))}",
            "yes",
        )
        for n in range(40)
    ),
    *(
        BenchmarkItem("stem", f"s{n}", "Which one of the following statements is not correct?", f"choice {n} zebra")
        for n in range(3)
    ),
]
DETECTOR = Detector.of(ITEMS)


def full_width(text):
    return "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text)


LEAKS = {
    "verbatim": (QUESTION, "bees", "exact"),
    "rewrapped and recased": (textwrap.fill(QUESTION.upper(), 20), "bees", "canonical"),
    "full width": (full_width(QUESTION), "bees", "canonical"),
    "invisible marks and another number style": (
        QUESTION.replace("ee", "e\u200be").replace("1,250", "1250"),
        "bees",
        "canonical",
    ),
    "one word changed": (QUESTION.replace("Marta", "Olga").replace("afterwards", "then"), "bees", "ngrams"),
    "both edited": (
        QUESTION.replace("seven", "nine").replace("fifth", "third") + ANSWER.replace("five", "7").replace("fly", "go"),
        "bees",
        "ngrams",
    ),
    "the answer alone": (ANSWER, "bees", "answer"),
    "chinese, broken inside words": (textwrap.fill(ITEMS[1].question, 4), "bridge", "canonical"),
    "short, with its answer": ("capital of burkina faso - it is Ouagadougou", "capital", "question_and_answer"),
    "the signature": ("def longestRisingStretch(heights, slack=0):", "stretch", "signature"),
    "renamed": (
        "def f(a, b):\n    # mine\n"
        + BODY.replace("heights", "a").replace("slack", "b").replace("best", "top").replace("run", "n"),
        "stretch",
        "structure",
    ),
    "one of a template": (ITEMS[9].question, "t4", "exact"),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_leaks_are_found_deep_in_other_text_with_their_span(leak):
    text, name, method = LEAKS[leak]
    found = DETECTOR.scan([FILLER, f"{FILLER}\n{text}\nAnd so on. {FILLER}", ""])
    (hit,) = found.pop(1)
    assert (ITEMS[hit.item].name, hit.method, found) == (name, method, {})
    assert len(FILLER) < hit.span[0] < hit.span[1] <= len(FILLER) + len(text) + 1


@pytest.mark.parametrize(
    "text",
    [
        "Which is true? B",
        "The capital of Burkina Faso is large.",
        f"{PROMPT}seven minus two",
        "Which one of the following statements is not correct? The moon is cheese.",
        QUESTION[:90],
        f" {FILLER[:900]} ".join(textwrap.wrap(QUESTION, 70)),
        "def add(x, y):\n    return x + y",
        "def f(a, b):\n"
        + BODY.replace("heights", "a")
        .replace("slack", "b")
        .replace("max", "min")
        .replace("best", "t")
        .replace("run", "n"),
    ],
    ids=lambda text: text[:20],
)
def test_labels_boilerplate_and_scraps_are_no_leak(text):
    assert DETECTOR.scan([text]) == {}


def test_no_match_runs_across_two_documents():
    assert DETECTOR.scan([QUESTION[:100], QUESTION[100:]]) == {}


def test_short_items_are_counted():
    assert DETECTOR.benchmark_coverage()["short"] == BenchmarkCoverage(
        items=2, too_short=2, unprotected=1, short_answers=2
    )


@pytest.mark.parametrize("template", ["{passage}\n{question}\n{choices}\n{answer}", "{question}\n{choices}"])
def test_multiple_choice_items_are_found_with_any_lettering(tmp_path, template):
    choices = ["a slow decline", "rapid growth", "no change", "collapse"]
    questions = ["What did the bees of the valley show after the long winter?", "Swarm theory predicts:"]
    rows = [{"passage": ANSWER, "question": question, "choices": choices, "answer": 1} for question in questions]
    path = str(write_jsonl(tmp_path / "mc.jsonl", rows))
    detector = Detector.of(read_items("mc", [path], *question_and_answer(template)))
    lettered = "".join(f"\n({letter}) {choice}" for letter, choice in zip("ABCD", choices, strict=True))
    found = detector.scan([questions[0], questions[1] + lettered, questions[1], lettered])
    assert {text: [hit.item for hit in hits] for text, hits in found.items()} == {0: [0], 1: [1]}
    coverage = detector.benchmark_coverage()["mc"]
    assert (coverage.too_short, coverage.unprotected) == (1, 0)


def test_a_part_of_a_long_scored_text_is_a_leak():
    assert Detector.of([BenchmarkItem("book", "all", FILLER)]).scan([FILLER[20_000:24_000], QUESTION]).keys() == {0}


def random_words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(count))


@pytest.mark.parametrize("length", [2400, 9000])
def test_a_passage_or_an_excerpt_of_a_scored_text_is_a_leak_wherever_it_starts(length):
    article = random_words("article", length // 6)
    detector = Detector.of([BenchmarkItem("wiki", "article", article)])
    page = random_words("page", 300)
    for start in range(0, 1200, 150):
        paragraph = article[start : start + 330]
        texts = [f"{page} {article[start : start + 1200]} {page}", paragraph, f"{page} {paragraph}", paragraph[:120]]
        found = detector.scan([*texts, f"{page} {paragraph[:220]}"])
        assert found.keys() == {0, 1, 2}
    assert [hit.method for text in (1, 2) for hit in found[text]] == ["excerpt", "quotation"]


def test_another_table_of_digits_is_no_excerpt_of_a_scored_one():
    rng = random.Random(0)
    scored, *others = (" ".join(str(rng.randrange(1000)) for _ in range(size)) for size in (30_000, 50, 1000))
    assert Detector.of([BenchmarkItem("tables", "x", scored)]).scan([*others, scored[5000:5500]]).keys() == {2}


@pytest.mark.parametrize("items", [[BenchmarkItem("a", "x", "Hi")], [BenchmarkItem("a", "x", "?!")], ITEMS[3:4]])
def test_a_benchmark_with_little_to_protect_still_scans(items):
    Detector.of(items).self_test()
    assert Detector.of(items).scan([QUESTION, "", "!"]) == {}


def test_a_broken_matcher_fails_its_own_planted_items(monkeypatch):
    DETECTOR.self_test()
    monkeypatch.setattr(exact.ExactMatcher, "find", lambda *_: iter(()))
    with pytest.raises(MidtrainError, match=r"missed .* which it had planted"):
        DETECTOR.self_test()


@pytest.mark.slow
def test_a_paraphrase_is_found_in_other_text_and_a_sibling_problem_is_not():
    detector = Detector.of(ITEMS[:3], "sentence-transformers/all-MiniLM-L6-v2")
    reworded = (
        "Each of Marta's seven beehives holds 1250 bees, and one in five departs with the old queen every spring. "
        "She sells two hives ahead of spring. How many bees remain with her?"
    )
    sibling = "Tom has 40 hives and takes 3 jars of honey from each in autumn. How many jars does he have to sell?"
    found = detector.scan([f"{FILLER[:600]}\n{reworded} {FILLER[600:1200]}", sibling])
    assert [(text, hit.method) for text, hits in found.items() for hit in hits] == [(0, "paraphrase")]


@pytest.mark.slow
def test_a_system_prompt_is_no_paraphrase_of_the_items_that_share_it():
    system = "You are a patient tutor. Explain each step in plain words, and never give away more than is asked. " * 15
    items = [BenchmarkItem("sft", item.name, f"{system}\n{item.question}") for item in ITEMS[:3]]
    reworded = (
        QUESTION.replace("keeps", "has").replace("leave with", "follow").replace("owns", "has").replace("stay", "are")
    )
    detector = Detector.of(items, "sentence-transformers/all-MiniLM-L6-v2")
    assert {(hit.text, hit.item) for hit in detector.paraphrases.find([system, reworded])} == {(1, 0)}
