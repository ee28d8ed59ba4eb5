"""Small corpora that need no download: `files: builtin:NAME`."""

import platform
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from midtrain_common.errors import MidtrainError, suggest

PREFIX = "builtin:"
MATH_PROBLEMS = 20_000
PACKAGES = ("asyncio", "email", "html", "http", "json", "logging", "multiprocessing", "unittest", "urllib", "wsgiref")
NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
THINGS = ("apples", "books", "coins", "marbles", "pencils", "stamps")
Fields = dict[str, str]


def python_docs() -> Iterator[Fields]:
    """The topics behind Python's help()."""
    from pydoc_data.topics import topics

    for name, text in sorted(topics.items()):
        yield {"id": name, "text": text}


def python_code() -> Iterator[Fields]:
    """The standard library's top-level modules."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield {"id": path.name, "text": path.read_text(encoding="utf-8")}


def python_packages() -> Iterator[Fields]:
    """The modules of some of the standard library's packages. None of them is in `python_code`."""
    root = Path(sysconfig.get_path("stdlib"))
    for path in (path for package in PACKAGES for path in sorted((root / package).glob("[a-z]*.py"))):
        yield {"id": str(path.relative_to(root)), "text": path.read_text(encoding="utf-8")}


def math_problem(rng: random.Random) -> tuple[str, str, int]:
    """A random word problem: its question, its calculation and its answer."""
    name = rng.choice(NAMES)
    things = rng.choice(THINGS)
    a = rng.randint(2, 60)
    b = rng.randint(2, 12)
    return rng.choice(
        [
            (f"{name} has {a} {things} and gets {b} more. How many now?", f"{a} + {b}", a + b),
            (f"{name} has {a + b} {things} and gives away {b}. How many are left?", f"{a + b} - {b}", a),
            (f"{name} has {b} boxes of {a} {things}. How many in all?", f"{b} * {a}", a * b),
            (f"{name} shares {a * b} {things} among {b} friends. How many for each?", f"{a * b} / {b}", a),
        ]
    )


def math() -> Iterator[Fields]:
    """Distinct word problems, each with the calculation that checks its answer."""
    rng = random.Random(0)
    seen: set[str] = set()
    while len(seen) < MATH_PROBLEMS:
        question, calculation, answer = math_problem(rng)
        if question not in seen:
            seen.add(question)
            yield {
                "id": f"math-{len(seen)}",
                "question": question,
                "answer": str(answer),
                "text": f"Question: {question}\nSolution: {calculation} = {answer}\nAnswer: {answer}",
            }


CORPORA = {"python_docs": python_docs, "python_code": python_code, "python_packages": python_packages, "math": math}


def documents(url: str) -> Iterator[Fields]:
    """The records of the corpus `builtin:NAME`."""
    return CORPORA[url.removeprefix(PREFIX)]()


def version(url: str) -> str:
    """The version of the corpus `builtin:NAME`, which is Python's. Raises if there is no such corpus."""
    name = url.removeprefix(PREFIX)
    if name not in CORPORA:
        raise MidtrainError(f"There is no built-in corpus '{name}'. {suggest(name, CORPORA)}")
    return platform.python_version()
