"""What the verifiers keep of right and wrong answers in public data: python -m benchmarks.verifiers DATA"""

import gzip
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from data_prep.answers.boxes import bare_boxes
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from data_prep.sandbox.instrumented_tests import runs_a_test
from data_prep.steps.verifiers.verify_answers import math_fault
from data_prep.steps.verifiers.verify_code import static_fault

RESPELLINGS = {
    r"\\d?frac": r"\\tfrac",
    r"\\left(?![a-z])|\\right(?![a-z])": "",
    r"\\pi": "π",
    r"\\infty": "∞",
    r"\^\\circ": "°",
    r"\\sqrt\{(\d+)\}": r"√\1 ",
    r"\+": " + ",
    "-": "−",
}


def read_rows(data: Path, name: str) -> list[dict]:
    with gzip.open(data / "benchmarks" / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def math_answers(data: Path) -> list[str]:
    """The distinct last boxes of MATH's solutions that are no plain integer."""
    solutions = [row["solution"] for name in ("math500", "math_test_rest") for row in read_rows(data, name)]
    answers = {box.content for solution in solutions for box in bare_boxes(solution)[-1:] if box.content}
    return sorted(answer for answer in answers if not re.fullmatch(r"-?\d+", answer))


def respelled(answer: str) -> str:
    """The same answer in other LaTeX and with Unicode signs."""
    for pattern, spelling in RESPELLINGS.items():
        answer = re.sub(pattern, spelling, answer)
    return answer


def with_a_digit_changed(answer: str, rng: random.Random) -> str | None:
    """A wrong answer with one digit raised by one, or None if no digit can be."""
    if not (digits := list(re.finditer("[1-8]", answer))):
        return None
    digit = rng.choice(digits)
    return f"{answer[: digit.start()]}{int(digit[0]) + 1}{answer[digit.end() :]}"


def one_of_its_numbers(answer: str, rng: random.Random) -> str | None:
    """A wrong answer that is just one of the answer's numbers, or None if it has only one."""
    numbers = re.findall(r"\d+(?:\.\d+)?", answer)
    return rng.choice(numbers) if len(numbers) > 1 else None


def math_rows(data: Path) -> Iterator[tuple[str, bool, dict[str, bool]]]:
    """For each row of the table: its name, whether its cases should be kept, and whether each was."""
    answers = math_answers(data)
    rng = random.Random(0)
    variants: list[tuple[str, bool, list[str | None]]] = [
        ("MATH, respelled", True, [respelled(answer) for answer in answers]),
        ("MATH, a digit changed", False, [with_a_digit_changed(answer, rng) for answer in answers]),
        ("MATH, one of its numbers", False, [one_of_its_numbers(answer, rng) for answer in answers]),
    ]
    for name, is_right, changed in variants:
        kept = {
            f"{given} for {answer}": not math_fault(rf"\boxed{{{given}}}", rf"\boxed{{{answer}}}")
            for given, answer in zip(changed, answers, strict=True)
            if given and given != answer
        }
        yield name, is_right, kept


def solution_rows(data: Path) -> Iterator[tuple[str, bool, dict[str, bool]]]:
    """The same for whole solutions: MATH's against their own boxes, and models' to GSM8K by their labels."""
    solutions = [row["solution"] for name in ("math500", "math_test_rest") for row in read_rows(data, name)]
    yield (
        "MATH, own solutions",
        True,
        {f"{n}: {text[-80:]}": not math_fault(text, text) for n, text in enumerate(solutions)},
    )
    for name, is_right in (("GSM8K, right solutions", True), ("GSM8K, wrong solutions", False)):
        kept = {
            f"{number} {model}": not math_fault(sample["solution"], row["ground_truth"])
            for number, row in enumerate(read_rows(data, "gsm8k_model_solutions"))
            for model, sample in row.items()
            if isinstance(sample, dict) and sample["is_correct"] == is_right
        }
        yield name, is_right, kept


def code_rows(data: Path) -> Iterator[tuple[str, bool, dict[str, bool]]]:
    """The same for the reference solutions of MBPP."""
    sandbox = Sandbox(Limits(20, 1 << 30, 1 << 20))
    problems = read_rows(data, "mbpp")

    def is_kept(problem: dict) -> bool:
        code = problem["code"]
        tests = "\n".join([problem["test_setup_code"], *problem["test_list"]])
        return runs_a_test(tests) and not (static_fault(code, lint=True) or fault_under_tests(sandbox, code, tests))

    yield "MBPP, reference solutions", True, {str(problem["task_id"]): is_kept(problem) for problem in problems}


if __name__ == "__main__":
    for rows in (math_rows, solution_rows, code_rows):
        for row, should_keep, verdicts in rows(Path(sys.argv[1])):
            misjudged = [case for case, was_kept in verdicts.items() if was_kept != should_keep]
            figures = {"cases": len(verdicts), "kept": sum(verdicts.values()), "misjudged": misjudged}
            print(row, json.dumps(figures, ensure_ascii=False), flush=True)
