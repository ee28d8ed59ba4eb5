"""Writes the generated data of the RLVR study, `benchmarks/rlvr.yaml`: `python -m benchmarks.rlvr_data FOLDER`.

All of it is about sums, differences and products of two digits. No two files share a question.
"""

import json
import random
import sys
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import NamedTuple

NAMES = "Ada Ben Chen Dara Eli Femi Gus Hana Ivo Jun Kai Lena Mina Noor Omar Pia Quin Rosa Sami Tara".split()  # noqa: SIM905
THINGS = "apples beads books cards coins eggs figs hats keys nuts pens pins plums shells stamps toys".split()  # noqa: SIM905
QUESTIONS = {
    "+": "{name} has {a} {things} and gets {b} more. How many now?",
    "-": "{name} has {a} {things} and gives away {b}. How many are left?",
    "*": "{name} has {a} bags with {b} {things} each. How many in all?",
}
EXERCISES = {
    "+": "Add {a} {things} and {b} for {name}.",
    "-": "From {a} {things} take {b} for {name}.",
    "*": "Count {a} times {b} {things} for {name}.",
}
WORKED_SHARE = 0.1
"""How many of the forum's replies show a calculation. The others guess."""
SIZES = {"forum": 36_000, "exercises": 12_000, "problems": 3_000}


class Problem(NamedTuple):
    name: str
    things: str
    a: int
    sign: str
    b: int

    @property
    def result(self) -> int:
        return {"+": self.a + self.b, "-": self.a - self.b, "*": self.a * self.b}[self.sign]

    def worded(self, templates: dict[str, str]) -> str:
        return templates[self.sign].format(**self._asdict())

    @property
    def solution(self) -> str:
        return f"{self.a}{self.sign}{self.b}={self.result}\nAnswer: {self.result}"


def all_problems() -> list[Problem]:
    problems = map(Problem._make, product(NAMES, THINGS, range(1, 10), QUESTIONS, range(1, 10)))
    return [problem for problem in problems if problem.result >= 0]


def forum_post(problem: Problem, problems: list[Problem], rng: random.Random) -> str:
    """A question with a reply. A guess is the answer to some other question."""
    reply = problem.solution if rng.random() < WORKED_SHARE else f"Answer: {rng.choice(problems).result}"
    return f"{problem.worded(QUESTIONS)}\n{reply}"


def records() -> dict[str, Iterable[dict[str, str]]]:
    rng = random.Random(0)
    problems = all_problems()
    rng.shuffle(problems)
    remaining = iter(problems)
    forum, exercises, asked = ([next(remaining) for _ in range(size)] for size in SIZES.values())
    return {
        "forum": [{"text": forum_post(problem, problems, rng)} for problem in forum],
        "exercises": [{"text": f"{problem.worded(EXERCISES)}\n{problem.solution}"} for problem in exercises],
        "problems": [{"question": problem.worded(QUESTIONS), "answer": str(problem.result)} for problem in asked],
    }


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in records().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
