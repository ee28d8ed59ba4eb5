"""RULER's prompts, against a solver that reads nothing but their text, and its scores."""

import json
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from data_prep.read.passage_questions import read_passage_questions
from evals.measures.base import MeasureContext, ScoreFiles
from evals.measures.ruler import RulerMeasure, score_reply
from midtrain_common.errors import MidtrainError
from recipes.schema.evals import Capability
from tests.support.corpus import write_jsonl
from tests.support.long_and_tool_items import english_tokenizer, write_ruler_inputs

NEEDLE = re.compile(r"A secret (?:number|uuid) of (\S+) is: (\S+)\.")
UUID = r"[0-9a-f]{8}-[0-9a-f-]{27}"
NEEDLE_SETTINGS = {
    # The number of keys (None if the haystack is made of needles), of answers, and the form of a key and a value.
    "niah_single_1": (1, 1, r"[a-z]+-[a-z]+", r"\d{7}"),
    "niah_single_2": (1, 1, r"[a-z]+-[a-z]+", r"\d{7}"),
    "niah_single_3": (1, 1, r"[a-z]+-[a-z]+", UUID),
    "niah_multikey_1": (4, 1, r"[a-z]+-[a-z]+", r"\d{7}"),
    "niah_multikey_2": (None, 1, r"[a-z]+-[a-z]+", r"\d{7}"),
    "niah_multikey_3": (None, 1, UUID, UUID),
    "niah_multivalue": (1, 4, r"[a-z]+-[a-z]+", r"\d{7}"),
    "niah_multiquery": (4, 4, r"[a-z]+-[a-z]+", r"\d{7}"),
}
ROOM_FOR_ANSWERS = {"vt": 30, "cwe": 120, "fwe": 50, "qa_1": 32, "qa_2": 32}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ruler")
    tokenizer = english_tokenizer(folder)
    inputs = write_ruler_inputs(folder)

    def build(limit=None, **keys):
        cells = Capability(ruler=inputs | {"samples": 3} | keys).measure_configs
        measures = RulerMeasure.build_all(cells, MeasureContext(tokenizer, 32, limit, {}, None, {}))
        return {cell.label: measure for cell, measure in zip(cells, measures, strict=True)}

    return SimpleNamespace(tokenizer=tokenizer, build=build, inputs=inputs)


def list_counts(prompt):
    return Counter(re.findall(r"\d+\. ([a-z]+)", prompt.split("\n\n")[-1]))


def solve(prompt):
    question = prompt[prompt.rindex("Question:") :]
    if "secret" in question:
        return [value for key, value in NEEDLE.findall(prompt) if f" {key}" in question]
    if "variables" in question:
        known = re.findall(r"\d+", question)[:1]
        for name, source in re.findall(r"Set (\w+) = (\w+)", prompt.split("\n\n")[-1]):
            known += [name] * (source in known)
        return known[1:]
    if "code words" in question:
        return [word for word, _ in Counter(prompt.splitlines()[1].split()).most_common(4)[1:]]
    if code := re.search(r"is code (\d+)", question):
        return re.findall(rf"Code {code[1]} is (\w+)\.", prompt)
    return [word for word, _ in list_counts(prompt).most_common(10)]


class Model:
    """It answers by a function of the prompt."""

    def __init__(self, tokenizer, answer, max_length=10**6, own_context=None):
        self.max_length = max_length
        self.runner = SimpleNamespace(training_tokenizer=tokenizer, own_context=own_context or max_length)
        self.generate_until = lambda requests: [answer(request.args[0]) for request in requests]


@pytest.mark.parametrize("length", [2048, 6000, pytest.param(131_072, marks=pytest.mark.exhaustive)])
def test_every_task_fills_its_length_and_has_the_answers_that_its_text_gives(lab, length):
    measures = lab.build(lengths=length).values()
    assert len(measures) == 13
    for measure in measures:
        task = measure.cell.task
        prompts = list(measure.prompts(lab.tokenizer))
        assert len({prompt for prompt, _, _ in prompts}) == 3
        for prompt, num_tokens, answers in prompts:
            assert num_tokens == len(lab.tokenizer.codec.encode([prompt])[0])
            # A line of two UUIDs is the largest piece that is never cut.
            assert 0 <= length - ROOM_FOR_ANSWERS.get(task, 128) - num_tokens <= max(0.005 * length, 95), task
            assert sorted(solve(prompt)) == sorted(answers), task
            if task in NEEDLE_SETTINGS:
                num_keys, num_answers, key_form, value_form = NEEDLE_SETTINGS[task]
                needles = NEEDLE.findall(prompt)
                assert len({key for key, _ in needles}) == (num_keys or prompt.count("\n") - 2)
                assert len(answers) == num_answers
                assert all(re.fullmatch(key_form, key) and re.fullmatch(value_form, value) for key, value in needles)
                assert ("lies near" in prompt) == (num_keys is not None and task != "niah_single_1")
            elif task == "cwe":
                common, rare = (6, 1) if length < 4096 else (30, 3)
                counts = Counter(list_counts(prompt).values())
                assert counts.keys() == {common, rare} and counts[common] == 10
            elif task == "fwe":
                counts = [count for _, count in Counter(prompt.splitlines()[1].split()).most_common(5)]
                assert counts == pytest.approx([counts[0] / rank**2 for rank in range(1, 6)], abs=1)
                assert counts[3] > counts[4]
            elif task == "vt":
                assert len(answers) == 5 and prompt.count("Question:") == 2


def test_needles_lie_at_every_depth(lab):
    for measure in lab.build(lengths=1024, tasks=["niah_single_1", "niah_single_2"], samples=40).values():
        depths = [NEEDLE.search(prompt).start() / len(prompt) for prompt, _, _ in measure.prompts(lab.tokenizer)]
        assert {int(4 * depth) for depth in depths} == {0, 1, 2, 3}


def test_a_cell_depends_on_neither_the_other_cells_nor_the_limit(lab):
    alone = lab.build(lengths=1024, tasks="niah_single_2")["niah_single_2-1024"]
    among = lab.build(lengths=[4096, 1024], tasks=["vt", "niah_single_2"])["niah_single_2-1024"]
    limited = lab.build(lengths=1024, tasks="niah_single_2", limit=2)["niah_single_2-1024"]
    prompts = list(alone.prompts(lab.tokenizer))
    assert prompts == list(among.prompts(lab.tokenizer)) and prompts[:2] == list(limited.prompts(lab.tokenizer))
    assert alone.key == among.key != limited.key


def test_a_reply_earns_the_share_of_answers_in_it_and_for_a_question_one_is_enough():
    assert score_reply("vt", "abcde, and XYZ", ["ABCDE", "xyz", "KLMNO", "PQRST"]) == 0.5
    assert [score_reply("qa_1", reply, ["Paris", "the capital"]) for reply in ("in paris.", "Rome")] == [1, 0]


def test_the_effective_length_ends_at_the_first_length_that_fails_or_is_past_the_context(lab, tmp_path):
    measures = lab.build(lengths=[700, 900, 1100, 1300], tasks=["niah_single_1", "qa_1"], samples=20)

    def summary(name, answer):
        results = ScoreFiles(tmp_path, {"weights": name})
        for measure in measures.values():
            results.put(measure, measure.run(Model(lab.tokenizer, answer, max_length=1100), results))
        # The file has 18 questions, and a cell that was not run has as many items as one that was.
        assert [len(results[measure]["items"]) for measure in measures.values()] == [20, 18] * 4
        return RulerMeasure.summary(measures, results)

    def fails_questions_at_900(prompt):
        is_failed = "Document" in prompt and 700 < len(lab.tokenizer.codec.encode([prompt])[0]) < 900
        return "" if is_failed else " ".join(solve(prompt))

    perfect = summary("perfect", lambda prompt: " ".join(solve(prompt)))
    by_length = {"700": 1, "900": 1, "1100": 1, "1300": 0}
    assert perfect["ruler_totals"] == {"score": 0.75, "by_length": by_length, "effective_length": 1100}
    assert perfect["ruler"]["qa_1-1300"]["past_context"] == 1100
    uneven = summary("uneven", fails_questions_at_900)
    assert uneven["ruler_totals"]["effective_length"] == 700
    (table,) = RulerMeasure.tables("long", {"uneven": uneven["ruler"]})
    assert table.rows[-1] == ["uneven", "mean", "100.0", "50.0", "100.0", "past context"]


def test_a_back_end_that_takes_less_than_the_models_context_is_refused(lab):
    (measure,) = lab.build(lengths=1024, tasks="fwe").values()
    with pytest.raises(MidtrainError, match="context of 2,048 tokens, but its back end takes only 512"):
        measure.run(Model(lab.tokenizer, str, max_length=512, own_context=2048), None)


def test_a_length_too_short_and_a_missing_input_are_refused_beforehand(lab, tmp_path):
    for task in ("cwe", "qa_2"):
        with pytest.raises(MidtrainError, match=f"'{task}' does not fit in 150 tokens"):
            lab.build(lengths=[150, 4096], tasks=task)
    with pytest.raises(ValueError, match="give 'hotpotqa', or list 'tasks' without qa_2"):
        Capability(ruler={"lengths": 4096, "text": "web", "squad": "a.json"})
    with pytest.raises(MidtrainError, match="line 1: it has no field 'context'"):
        lab.build(lengths=4096, squad=str(write_jsonl(tmp_path / "a.jsonl", [{"question": "Why?"}])))


def test_questions_are_read_alike_as_published_and_as_the_hub_has_them(lab, tmp_path):
    def content(path):
        return [(each.question, each.answers, each.passages) for each in read_passage_questions([str(path)])]

    squad = content(lab.inputs["squad"])
    rows = [{"question": text, "context": own[0], "answers": {"text": answers}} for text, answers, own in squad]
    assert content(write_jsonl(tmp_path / "squad.jsonl", rows)) == squad and squad[1][1] == ("Z0Q",)
    rows = json.loads(Path(lab.inputs["hotpotqa"]).read_text())
    for row in rows:
        row["context"] = dict(zip(("title", "sentences"), zip(*row["context"], strict=True), strict=True))
    assert content(write_jsonl(tmp_path / "hotpot.jsonl", rows)) == content(lab.inputs["hotpotqa"])
