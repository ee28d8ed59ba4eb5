"""Which texts of an item count: in escapes, with blank fields, beside a stock stem and inside a template."""

import html
import json
import random

import pytest

from data_prep.decontamination.detector import Detector
from data_prep.decontamination.item_sets import file_item_sets
from data_prep.decontamination.items import BenchmarkItem, read_items
from data_prep.text.normalize import NormalizedText, unit_list
from recipes.loading.loader import parse_recipe
from tests.support.corpus import write_jsonl


def names_found(detector, texts):
    found = detector.scan(texts)
    return [sorted(detector.items[hit.item].name for hit in found.get(number, ())) for number in range(len(texts))]


def test_a_texts_units_are_the_same_one_by_one_as_in_bulk():
    text = "Ｃafé  au\u200blait, 12½ x_y 小明の本 ไทย हिन्दी İıß"
    units = NormalizedText([text])
    assert unit_list(text) == [units.canonical(*units.starts[n : n + 2]) for n in range(len(units.starts) - 1)]


ESCAPABLE = [
    "Solve the system\nx + y = 9\nx - y = 1\nand give the product of x and y",
    'Find all whole a with 2<a and a>-1 & "a" below Zoë\'s age, then add them',
    "小明有十二个苹果，分给三个朋友，每人得到几个苹果",
    "If $n \\ne 2 \\times \\tan t$ and $\\nu \\to 0$,\nwhat does the series tend to",
    'Why does printf("a\\nb") show <b>two</b> lines &amp; not just one',
]
ESCAPES = {
    "json": json.dumps,
    "json twice": lambda text: json.dumps(json.dumps(text)),
    "html": html.escape,
    "html twice": lambda text: html.escape(html.escape(text)),
    "html in json": lambda text: json.dumps(html.escape(text)).replace("&", "\\u0026"),
    "json in html": lambda text: html.escape(json.dumps(text)),
    "numeric entities": lambda text: "".join(f"&#{ord(character)};" for character in text),
    "tags between words": lambda text: "".join(
        f'<span class="w">{html.escape(word)}</span>&nbsp;' for word in text.split()
    ),
    "an attribute": lambda text: f'<meta content="{html.escape(text)}"/>',
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_items_are_found_inside_escapes_with_a_span_in_the_text_as_written(escape):
    detector = Detector.of([BenchmarkItem("b", str(number), text) for number, text in enumerate(ESCAPABLE)])
    before = "<p>Caf&eacute; \\u00e9\\n</p> " * 20
    leaks = [ESCAPES[escape](text) for text in ESCAPABLE]
    found = detector.scan([before, *(f"{before}{leak} {before}" for leak in leaks)])
    assert 0 not in found
    for number, leak in enumerate(leaks):
        (hit,) = found[number + 1]
        start, end = (edge - len(before) for edge in hit.span)
        # Only quotation marks or the outermost tags lie outside.
        assert hit.item == number and 0 <= start <= 16 and len(leak) - 13 <= end <= len(leak)


def test_an_escaped_item_and_its_answer_on_the_next_line_are_found_far_into_a_program():
    detector = Detector.of([BenchmarkItem("b", "x", "Capital of\nBurkina Faso?", "Ouagadougou")])
    program = ('print("done\\n")\n' + "total += step\n" * 200) * 3
    text = program + json.dumps({"question": "Capital of\nBurkina Faso?", "answer": "Ouagadougou"}, indent=2) + program
    (hit,) = detector.scan([text])[0]
    assert text[slice(*hit.span)] == "Capital of\\nBurkina Faso"


def test_an_item_published_with_escapes_is_found_without_them():
    item = BenchmarkItem("b", "x", "<p>Why is Zo&euml;&#39;s <code>sort</code> so slow on lists that are sorted?</p>")
    assert names_found(Detector.of([item]), ["Why is Zoë's sort so slow on lists that are sorted?"]) == [["x"]]


PASSAGE = (
    "The town painted its bridges green last spring, and fewer gulls have nested there since. So gulls dislike it."
)
CHOICES = ["Gulls still nest on the grey pier", "Paint is dear", "None of the above"]
STEMS = [
    "Which one of the following statements is true?",
    "Which one of the following, if true, most seriously weakens the conclusion drawn in the argument above?",
    "The reasoning in the argument is most vulnerable to criticism on the grounds that it",
    "What is the most appropriate next step in the management of this patient?",
    "What does the underlined word in Paragraph 2 probably refer to?",
    "What would be the best title for the passage?",
    "下列说法中，正确的是哪一项？",
    "次の記述のうち、最も適切なものはどれか。",
    "¿Cuál de las siguientes afirmaciones sobre el texto es correcta?",
]


def choice_items(tmp_path, rows, fields):
    rows = [{"id": f"q{n}", "choices": CHOICES, "answer": 0} | row for n, row in enumerate(rows)]
    return Detector.of(read_items("mc", [str(write_jsonl(tmp_path / "mc.jsonl", rows))], fields, "{answer}"))


@pytest.mark.parametrize("passage", ["", PASSAGE])
@pytest.mark.parametrize("stem", STEMS)
def test_a_stock_stem_counts_only_with_its_items_own_text(tmp_path, stem, passage):
    detector = choice_items(tmp_path, [{"passage": passage, "question": stem}], ["passage", "question", "choices"])
    unrelated = f"Rye sells better since the bakery opens early.\n{stem}\nA. Wheat is flat\nB. None of the above\n0"
    reordered = f"{stem}\n(a) {CHOICES[2]}\n(b) {CHOICES[1]}\n(c) {CHOICES[0]}"
    found = names_found(detector, [stem, unrelated, reordered, f"{stem} Answer: {CHOICES[0]}", passage])
    assert found == [[], [], ["q0"], ["q0"], ["q0"] if passage else []]
    assert detector.benchmark_coverage()["mc"].unprotected == 0


def test_a_question_on_a_passage_is_real_if_it_takes_its_words_from_it(tmp_path):
    questions = [
        "Which one of the following most undercuts the ornithologist's contention?",
        "According to the passage, why do gulls dislike the bridges?",
        "Which of the following is true of the green paint?",
    ]
    detector = choice_items(
        tmp_path, [{"passage": PASSAGE, "q": text} for text in questions], ["passage", "q", "choices"]
    )
    assert names_found(detector, questions) == [[], ["q1"], ["q2"]]


def test_a_stem_is_found_with_choices_that_are_fields_of_their_own(tmp_path):
    detector = choice_items(tmp_path, [{"q": STEMS[0], "a": "Iron floats", "b": "Cork floats"}], ["q", "a", "b"])
    assert names_found(detector, [STEMS[0], f"{STEMS[0]}\nA. Iron floats\nB. Cork floats"]) == [[], ["q0"]]


def test_a_stem_and_a_one_word_answer_need_their_passage():
    stem = "Which of the following is the most likely diagnosis?"
    detector = Detector.of([BenchmarkItem("b", "x", f"{PASSAGE}\n\n{stem}", "Gout", (PASSAGE, stem))])
    assert names_found(detector, [f"A man's toe hurts. {stem} Gout"]) == [[]]


def test_questions_that_differ_only_in_symbols_are_told_apart():
    prompt = "Close all of the brackets that are open in this sequence, innermost first. Input: "
    detector = Detector.of(
        [BenchmarkItem("b", brackets, prompt + brackets) for brackets in ("[ (", "{ < [", "( ( {", "< {")]
    )
    assert names_found(detector, [prompt + "{<[", prompt + "( [", prompt]) == [["{ < ["], [], []]


def test_a_short_calculation_is_not_found_in_other_digits():
    detector = Detector.of([BenchmarkItem("b", "x", "12 / 4 =", "3\n8", has_choices=True)])
    assert names_found(detector, ["12/4 = A. 3 B. 8", "1 + 2 < 4, and 3 < 8"]) == [["x"], []]


QUESTION = "How many oars does a boat with six rowers and one spare need?"


@pytest.mark.parametrize("blank", ["", " \n", None])
def test_a_blank_field_leaves_the_others_protected(tmp_path, blank):
    rows = [
        {"id": "first", "context": blank, "question": QUESTION, "answer": "13"},
        {"id": "last", "context": PASSAGE, "question": blank, "answer": blank},
        {
            "id": "both",
            "context": blank,
            "question": blank,
            "answer": "Cork floats since it holds so much trapped air.",
        },
        {"id": "all", "context": blank, "question": blank, "answer": blank},
    ]
    files = str(write_jsonl(tmp_path / "items.jsonl", rows))
    texts = {"files": files, "prompt": "{context}\n{question}\n", "text": "{answer}"}
    evals = {
        "loss": {"loss": texts},
        "long": {"by_position": {"text": texts, "length": 64}},
        "sampled": {"pass_at_k": {"files": files, "prompt": "{context}\n{question}", "reference": "{answer}"}},
    }
    listed = {"name": "rl", "files": files, "question": "{context}\n{question}", "answer": "{context} {answer}"}
    recipe = {"workdir": str(tmp_path), "tokenizer": "a/b", "sources": {"a": {"files": files}}, "evals": evals}
    item_sets = file_item_sets(parse_recipe(recipe | {"data": {"decontaminate": [listed]}}), tmp_path, may_write=False)
    detector = Detector.of(item for item_set in item_sets for item in item_set.read())
    found = names_found(detector, [QUESTION, PASSAGE, rows[2]["answer"]])
    assert found == [["first"] * 4, ["last"] * 4, ["both"] * 4] and len(detector.items) == 12


def sentence(seed, length):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghiklmnoprstu", k=5)) for _ in range(length)).capitalize()


SYSTEM = " ".join(f"{sentence(f'system {n}', 12)}." for n in range(60))
TEMPLATES = {
    "long system prompt": SYSTEM + "\n\n{}",
    "chat": f"<|system|>{SYSTEM[:400]}<|end|><|user|>{{}}<|end|><|assistant|>",
    "around": "Below is a task. Write a response that completes it well.\n\n### Task:\n{}\n\nThink first, then answer.",
    "quoted": 'Tell me in as few words as you possibly can whether "{}" makes any sense to you at all',
}


@pytest.mark.parametrize(("sharing", "others"), [(3, 0), (20, 500), (80, 0)])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_drops_nothing_and_hides_no_question(name, sharing, others):
    template = TEMPLATES[name]
    closing = " ".join(f"{sentence(f'closing {n}', 10)}." for n in range(8))
    items = [
        BenchmarkItem("sft", f"t{n}", template.format(sentence(n, 9)), f"{sentence(-n - 1, 9)}. {closing}")
        for n in range(sharing)
    ]
    items += [BenchmarkItem("sft", f"o{n}", sentence(f"other {n}", 12), "Yes") for n in range(others)]
    items += [BenchmarkItem("sft", "blank", template.format(""), "Pardon?")]
    texts = [template.format(sentence("new", 9)), SYSTEM, closing, f"Q: {sentence(1, 9)}\nA:", items[2].question]
    assert names_found(Detector.of(items), texts) == [[], [], [], ["t1"], ["t2"]]


def test_a_question_is_found_under_another_template_where_no_punctuation_sets_it_off():
    template = "Now please give a short and plain answer to {} and then stop writing any more words"
    detector = Detector.of([BenchmarkItem("sft", f"t{n}", template.format(sentence(n, 17))) for n in range(30)])
    assert names_found(detector, [template.format("this"), f"Q {sentence(4, 17)} A"]) == [[], ["t4"]]


def test_a_short_instruction_and_its_input_are_found_without_the_label_between_them():
    fields = [(sentence(n, 5), sentence(-n - 1, 4)) for n in range(10)]
    items = [
        BenchmarkItem("sft", task, f'### Task:\n{task}\n\n### Input:\n"{text}"\n\n### Reply:') for task, text in fields
    ]
    assert names_found(Detector.of(items), ["{}: {}".format(*fields[3]), fields[3][0]]) == [[fields[3][0]], []]


def test_many_responses_to_one_prompt_do_not_make_it_a_template():
    items = [
        BenchmarkItem("sft", f"t{n}", sentence(n, 12), sentence(f"{n} {k}", 12)) for n in range(4) for k in range(25)
    ]
    assert names_found(Detector.of(items), [sentence(2, 12)]) == [["t2"] * 25]


def test_one_prompt_for_all_items_is_a_template_and_their_answers_count():
    items = [
        BenchmarkItem("sft", f"t{n}", SYSTEM, f"Hello there, how can I help you?\n{sentence(n, 30)}") for n in range(25)
    ]
    texts = [f"{SYSTEM}\nHello there, how can I help you?", sentence(3, 30)]
    assert names_found(Detector.of(items), texts) == [[], ["t3"]]
