"""Sources of problems, and the rewards of responses to them."""

import numpy as np
import pytest

from data_prep.loader.problems import Problem, problems_in
from data_prep.rewards import Judge
from midtrain_common.errors import MidtrainError
from recipes.schema.rlvr import Rlvr
from tests.support.corpus import build, words, write_jsonl


def problem(reference, prompt="Solve it.", has_tests=False):
    return Problem("problems", "p1", "problems.jsonl, line 1", np.array([1]), prompt, reference, has_tests)


def test_a_prompt_is_tokenized_alone_and_tests_that_assert_nothing_are_dropped(tmp_path, tokenizer):
    rows = [
        {"question": words(range(50)), "test": ["assert f() == 3", "assert g()"]},
        {"question": "w3", "test": "print(1)"},
    ]
    files = str(write_jsonl(tmp_path / "problems.jsonl", rows))
    dataset = build(tmp_path / "data", tokenizer, files=files, prompt="{question}", tests="{test}")
    (kept,) = problems_in("problems", dataset, dataset.manifest.train)
    assert (kept.prompt_ids.tolist(), kept.reference) == (list(range(50)), "assert f() == 3\nassert g()")
    assert dataset.manifest.dropped == {"no_tests": 1}


@pytest.mark.slow
def test_no_training_problem_has_a_held_out_prompt_however_short(tmp_path, tokenizer):
    rows = [{"question": f"w{n % 50}", "answer": f"w{n}"} for n in range(200)]
    files = str(write_jsonl(tmp_path / "problems.jsonl", rows))
    dataset = build(tmp_path / "data", tokenizer, 30, files=files, prompt="{question} ", reference="{answer}")
    manifest = dataset.manifest
    trained, held_out = (
        {each.prompt for each in problems_in("", dataset, shards)} for shards in (manifest.train, manifest.heldout)
    )
    assert trained and held_out and not trained & held_out


@pytest.mark.slow
def test_the_verifiers_give_one_or_zero():
    add = problem("assert add(2, 3) == 5\nassert add(1, 1) == 2", "def add(a, b):\n", has_tests=True)
    half = problem("So it is \\boxed{\\frac{1}{2}}.")
    cases = [
        (half, "The answer is 0.5", 1),
        (add, "    return a + b", 1),
        (half, "The answer is 2", 0),
        (add, "    return a * b", 0),
        (add, "First:\n```python\nadd = max\n```\nNo:\n```python\ndef add(a, b):\n    return b + a\n```", 1),
        (half, "Answer: 1/2\nQuestion: What is 3 + 4?\nAnswer: 7", 1),
        (add, "    import sys; sys.exit(0)", 0),
        (half, "", 0),
        (add, "", 0),
    ]
    judge = Judge(Rlvr(data="problems", program="{prompt}{completion}"), runs_tests=True)
    assert judge.rewards([case[:2] for case in cases]) == [case[2] for case in cases]


@pytest.mark.parametrize(
    ("body", "message"),
    [("return None", "returned None"), ("return float('nan')", "returned nan"), ("1 / 0", "line 2: ZeroDivisionError")],
)
def test_a_reward_functions_fault_names_the_problem(tmp_path, body, message):
    (tmp_path / "reward.py").write_text(f"def judge(prompt, response, reference):\n    {body}")
    judge = Judge(Rlvr(data="problems", reward={"file": str(tmp_path / "reward.py"), "function": "judge"}), False)
    with pytest.raises(MidtrainError, match=f"problems.jsonl, line 1: .*{message}"):
        judge.rewards([(problem("1"), "1")])
