"""A task's items as they are protected, and its few-shot examples."""

import json
from unittest import mock

import pytest
from lm_eval import evaluator
from lm_eval.api.model import LM

from data_prep.decontamination.detector import Detector
from evals.harness import loading
from evals.harness.describe import LM_EVAL_TASKS, describe
from evals.measures.base import MeasureContext
from evals.measures.tasks import TaskMeasure
from midtrain.workdir.lm_eval_tasks import LmEvalTasks
from midtrain_common.files import read_json, write_json
from recipes.loading.loader import parse_recipe
from tests.support.corpus import write_jsonl
from tests.support.in_ranks import Quiet


def task_file(folder, splits, **keys):
    files = {split: str(write_jsonl(folder / f"{split}.jsonl", rows)) for split, rows in splits.items()}
    config = {"task": "mine", "dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    (path := folder / "mine.yaml").write_text(json.dumps(config | keys))
    return str(path)


def tasks_of(folder, task):
    recipe = {"workdir": str(folder / "work"), "tokenizer": "a/b", "sources": {"a": {"files": "a.jsonl"}}}
    return LmEvalTasks(parse_recipe(recipe | {"evals": {"k": {"tasks": [task]}}}))


def fetched(tasks):
    """In this process. Returns whether anything was described."""
    with mock.patch.object(LmEvalTasks, "processes") as processes:
        processes.return_value.run = lambda job, _: describe(job, Quiet())
        tasks.fetch()
    return processes.called


def shipped(folder, definition, rows, **keys):
    keys = {"include": str(LM_EVAL_TASKS / definition), "training_split": None, "task_alias": "other name"} | keys
    tasks = tasks_of(folder, task_file(folder, {"validation": rows}, **keys))
    fetched(tasks)
    return tasks


def items_found(tasks, texts):
    item_sets = tasks.item_sets(tasks.folder, may_write=False)
    hits = Detector.of(item for item_set in item_sets for item in item_set.read()).scan(texts)
    return [[hit.item for hit in hits.get(number, ())] for number in range(len(texts))]


def test_hellaswag_is_protected_without_its_label_and_with_its_markers(tmp_path):
    contexts = [
        "A woman carries two buckets down to the river. she",
        "[header] How to mend a net [title] Find the hole. [step] Lay it flat.",
    ]
    endings = ["fills them both and walks back up the hill to her house.", "sings.", "sits.", "waves."]
    rows = [
        {
            "activity_label": "Fetching water outdoors",
            "ctx": context,
            "ctx_a": context,
            "ctx_b": "",
            "endings": endings,
            "label": "1",
        }
        for context in contexts
    ]
    tasks = shipped(tmp_path, "hellaswag/hellaswag.yaml", rows)
    assert items_found(tasks, [*contexts, endings[0], "Fetching water outdoors"]) == [[0], [1], [], []]


WINOGRANDE = {"sentence": "Ann saw that the _ was too wide for the shelf.", "option1": "vase", "option2": "box"}
WINOGRANDE["answer"] = "2"


def test_winogrande_is_protected_with_its_blank_and_with_either_option(tmp_path):
    tasks = shipped(tmp_path, "winogrande/default.yaml", [WINOGRANDE])
    texts = [WINOGRANDE["sentence"].replace("_", filling) for filling in ("_", "vase", "box")]
    assert items_found(tasks, texts) == [[0]] * 3


def test_a_short_question_is_protected_with_any_of_its_answers(tmp_path):
    row = {"question": "Who wrote Middlemarch?", "answer": {"aliases": ["George Eliot", "Mary Ann Evans"]}}
    tasks = shipped(tmp_path, "triviaqa/default.yaml", [row])
    texts = [f"Who wrote Middlemarch? {answer}" for answer in ("George Eliot", "Mary Ann Evans", "Ask a friend")]
    assert items_found(tasks, texts) == [[0], [0], []]


def test_a_stem_is_protected_with_choices_that_its_prompt_does_not_show(tmp_path):
    choices = {"text": ["Iron floats", "Cork sinks", "None of these"], "label": ["A", "B", "C"]}
    row = {"question": "Which one of the following statements is true?", "choices": choices, "answerKey": "C"}
    tasks = shipped(tmp_path, "arc/arc_easy.yaml", [row], test_split=None)
    texts = [f"{row['question']}\n{after}" for after in ("A. Iron floats\nB. Cork sinks", "None of these")]
    assert items_found(tasks, texts) == [[0], []]


PLAIN = {"test_split": "test", "output_type": "generate_until", "doc_to_text": "Q: {{q}}\nA:", "doc_to_target": "a"}
PLAIN["metric_list"] = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]


def with_function(folder, path, key, source):
    (folder / "own.py").write_text(source)
    (folder / "outer.yaml").write_text(f"include: {path}\ntask: mine\n{key}: !function own.{key}\n")
    return str(folder / "outer.yaml")


def test_a_field_that_the_task_overwrites_is_protected_whatever_it_does_to_the_rows(tmp_path):
    questions = ["Not scored at all, this one, since it is first", "Why do herons (sic) stand on one leg in winter?"]
    questions += ["When do swifts (sic) leave the coast for the south?"]
    source = """import datasets
def process_docs(rows):
    return datasets.Dataset.from_list([{"q": row["q"].replace("(sic)", ""), "a": "x"} for row in rows][:0:-1])
"""
    path = task_file(tmp_path, {"test": [{"q": question, "a": "x"} for question in questions]}, **PLAIN)
    fetched(tasks := tasks_of(tmp_path, with_function(tmp_path, path, "process_docs", source)))
    assert items_found(tasks, questions) == [[], [1], [0]]


def test_a_task_item_with_a_blank_question_is_protected_by_its_answer(tmp_path):
    rows = [{"q": "", "a": "Herons stand on one leg to keep the other warm."}]
    fetched(tasks := tasks_of(tmp_path, task_file(tmp_path, {"test": rows}, **PLAIN)))
    assert items_found(tasks, [rows[0]["a"], "Q: \nA:"]) == [[0], []]


class Recorder(LM):
    """A model that notes its prompts."""

    def generate_until(self, requests):
        self.prompts = [request.args[0] for request in requests]
        return ["x"] * len(requests)

    loglikelihood = loglikelihood_rolling = None


def measure_of(tasks, limit=None):
    (task,) = tasks.recipe.evals["k"].tasks
    return TaskMeasure.build(task, MeasureContext(None, 0, limit, {}, tasks.describe, {}))


def both_prompts(tasks):
    """Ours, lm-eval's own, and our result."""
    fetched(tasks)
    measure = measure_of(tasks)
    result = measure.run(ours := Recorder(), None)
    with mock.patch.object(evaluator, "add_env_info"):
        objects = loading.load_task(measure.task).top_level
        manager = loading.task_manager((), include_defaults=False)
        evaluator.simple_evaluate(theirs := Recorder(), tasks=objects, bootstrap_iters=0, task_manager=manager)
    return ours.prompts, theirs.prompts, result


ROWS = [{"id": n, "q": f"Room {n}?", "a": word} for n, word in enumerate(["amber", "basil", "cedar", "dill", "elm"])]
OTHERS = [{"id": 9, "q": f"Hall {n}?", "a": "fir"} for n in range(4)]
POOLS = {
    "no split for examples": ({"test": ROWS}, {}),
    "the same rows under another name": ({"test": ROWS, "train": ROWS}, {"fewshot_split": "train"}),
    "the first rows": ({"test": ROWS, "dev": ROWS}, {"fewshot_split": "dev", "fewshot_config": {"sampler": "first_n"}}),
    "copies with other ids": ({"test": [*ROWS, *(row | {"id": 7} for row in ROWS)]}, {"fewshot_split": "test"}),
    "other answers": ({"test": ROWS, "train": [row | {"a": "It is oak"} for row in ROWS]}, {"fewshot_split": "train"}),
    "other spelling": (
        {"test": ROWS, "train": [row | {"q": f" {row['q'].upper()[:-1]}"} for row in ROWS]},
        {"fewshot_split": "train"},
    ),
    "samples with other fields": (
        {"test": ROWS},
        {
            "fewshot_config": {
                "samples": [{"ask": row["q"], "a": row["a"]} for row in ROWS],
                "doc_to_text": "Q: {{ask}}\nA:",
            }
        },
    ),
}


@pytest.mark.parametrize("pool", POOLS)
def test_no_prompt_holds_its_own_item_and_the_others_are_lm_evals(tmp_path, pool):
    splits, keys = POOLS[pool]
    ours, theirs, result = both_prompts(tasks_of(tmp_path, task_file(tmp_path, splits, **PLAIN, **keys, num_fewshot=3)))
    leaks = 0
    for row, prompt, their_prompt in zip(splits["test"], ours, theirs, strict=True):
        question = row["q"].lower()[:-1]
        assert (prompt.lower().count(question), prompt.count("Q:")) == (1, 4)
        leaks += (leaked := their_prompt.lower().count(question) > 1)
        assert leaked or prompt == their_prompt
    assert result["own_examples_removed"] == leaks > 0


def test_an_example_that_respells_its_item_is_a_copy(tmp_path):
    questions = {
        r"Is $x \le \frac{1}{2}$?": r"Is \(x \leq \,\dfrac{1}{2}\)?",
        "What's in Ann's box?": "What’s in Ann’s box?",
        "Is the café open?": "Is the cafÃ© open?",
        "Who sells R&D?": "Who sells R&amp;D?",
    }
    other = r"Is $x \ge \frac{1}{2}$?"
    splits = {
        "test": [{"q": question, "a": "yes"} for question in questions],
        "train": [{"q": question, "a": "no"} for question in (*questions.values(), other)],
    }
    task = task_file(tmp_path, splits, **PLAIN, fewshot_split="train", num_fewshot=5)
    prompts, _, _ = both_prompts(tasks_of(tmp_path, task))
    for prompt, respelled in zip(prompts, questions.values(), strict=True):
        assert respelled not in prompt and other in prompt and prompt.count("Q:") == 5


def test_a_pool_with_nothing_to_spare_gives_one_example_fewer(tmp_path):
    keys = {"fewshot_split": "dev", "fewshot_config": {"sampler": "first_n"}, "num_fewshot": 2}
    ours, _, _ = both_prompts(tasks_of(tmp_path, task_file(tmp_path, {"test": ROWS, "dev": ROWS[:2]}, **PLAIN, **keys)))
    assert ours[0] == "Q: Room 1?\nA: basil\n\nQ: Room 0?\nA:" and ours[2].count("Q:") == 3


def test_a_stem_with_other_choices_is_another_item_and_one_with_shuffled_choices_is_not(tmp_path):
    rows = [{"x": x, "y": y, "a": "A"} for x, y in (("oak", "elm"), ("elm", "oak"), ("ash", "fir"))]
    keys = PLAIN | {"doc_to_text": "Which is true?\nA. {{x}}\nB. {{y}}\n", "fewshot_split": "dev", "num_fewshot": 2}
    ours, _, _ = both_prompts(tasks_of(tmp_path, task_file(tmp_path, {"test": rows[:1], "dev": rows[1:]}, **keys)))
    assert (ours[0].count("oak"), ours[0].count("ash")) == (1, 1)


@pytest.mark.parametrize(
    ("key", "source"),
    [
        ("doc_to_text", "import random\ndef doc_to_text(doc):\n    return f\"{doc['q']} {random.random()}\""),
        (
            "process_docs",
            "import random\ndef process_docs(rows):\n    return rows.map(lambda row: {'drawn': random.random()})",
        ),
    ],
    ids=["prompts", "rows"],
)
def test_a_task_that_draws_random_numbers_runs_with_lm_evals_prompts(tmp_path, key, source):
    path = task_file(tmp_path, {"test": ROWS, "train": OTHERS}, **PLAIN, fewshot_split="train", num_fewshot=2)
    ours, theirs, result = both_prompts(tasks_of(tmp_path, with_function(tmp_path, path, key, source)))
    assert ours == theirs and "own_examples_removed" not in result


def test_a_stored_score_keeps_its_key_unless_one_of_its_prompts_leaked(tmp_path):
    keys = {"fewshot_split": "dev", "fewshot_config": {"sampler": "first_n"}, "num_fewshot": 2}
    fetched(
        tasks := tasks_of(tmp_path, task_file(tmp_path, {"test": ROWS, "dev": [ROWS[3], *OTHERS]}, **PLAIN, **keys))
    )
    digest = loading.load_task(measure_of(tasks).task).content_digest()
    assert [measure_of(tasks, limit).key["task"] == digest for limit in (3, 4, None)] == [True, False, False]


def test_an_older_description_can_be_read_and_is_made_again_before_any_work(tmp_path):
    tasks = shipped(tmp_path, "winogrande/default.yaml", [WINOGRANDE])
    (path,) = tasks.folder.glob("*.json")
    key = measure_of(tasks).key
    write_json(path, {name: read_json(path)[name] for name in ("content", "folders", "items", "files")})
    tasks = LmEvalTasks(tasks.recipe)
    assert items_found(tasks, [WINOGRANDE["sentence"]]) == [[]] and measure_of(tasks).key == key
    assert fetched(tasks) and not fetched(tasks)
    assert items_found(tasks, [WINOGRANDE["sentence"]]) == [[0]] and measure_of(tasks).key == key
