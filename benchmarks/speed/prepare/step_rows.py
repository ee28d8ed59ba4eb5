"""The benchmark of source steps: what each adds to the CPU time of `midtrain prepare`, on several kinds of input."""

import functools
import json
import random
import shutil
from collections.abc import Callable, Collection, Iterator
from itertools import chain, cycle
from pathlib import Path
from typing import NamedTuple

import numpy

from benchmarks.speed import process
from data_prep.read.documents import read_documents, read_texts

MEGABYTES = 60
SMALL_SHARE = 0.002
COMPILED_STEPS = ("language", "repetition", "templates", "unsafe", "aggregation_tasks")
LONG_DOCUMENT_CHARACTERS = 2_000_000
TEXT_KINDS = ("prose", "code", "tiny", "long")
KEEP_ALL = "def keep(text, fields):\n    return True\n"


class Case(NamedTuple):
    """One step as a recipe writes it, and the kinds of input that it is timed on."""

    step: dict
    kinds: tuple[str, ...] = TEXT_KINDS
    share: float = 1.0
    """How much of the usual input it gets. A step that runs a process for each document gets little."""


def cases(folder: Path) -> dict[str, Case]:
    """Every step that needs neither a model nor a server. The files that they name are written into the folder."""
    (folder / "keep.py").write_text(KEEP_ALL)
    (folder / "words.txt").write_text("\n".join(f"word{number} " * (1 + number % 3) for number in range(3000)))
    (folder / "domains.txt").write_text("\n".join(f"blocked{number}.org" for number in range(100_000)))
    return {
        "length": Case({"length": {"min": 1}}),
        "sample": Case({"sample": {"share": 1.0}}),
        "language": Case({"language": {"keep": ["en"]}}),
        "repetition": Case({"repetition": {}}),
        "boilerplate": Case({"boilerplate": {}}),
        "templates": Case({"templates": {}}),
        "gzip_ratio": Case({"gzip_ratio": {"drop_low": 0, "drop_high": 0}}),
        "mask_private": Case({"mask_private": {}}),
        "unsafe": Case({"unsafe": {"words": str(folder / "words.txt")}}),
        "reliability": Case({"reliability": {"block_file": str(folder / "domains.txt")}}),
        "quality": Case({"quality": {"score": "{score}"}}),
        "sample_by_quality": Case({"sample_by_quality": {"score": "{score}", "keep": [1, 1]}}),
        "upsample": Case({"upsample": {"score": "{score}", "factor": 1, "drop_low": 0, "max_repeats": 1}}),
        "python": Case({"python": {"file": str(folder / "keep.py"), "function": "keep"}}),
        "fim": Case({"fim": {}}),
        "join_repository": Case({"join_repository": {}}, ("code",)),
        "aggregation_tasks": Case({"aggregation_tasks": {}}, ("long",)),
        "snippets": Case({"snippets": {}}, ("long",)),
        "flatten_chat": Case({"flatten_chat": {"ignore": ["text"]}}, ("chats",)),
        "render_qa": Case({"render_qa": {"answer": "{solution}"}}, ("problems",)),
        "verify_math": Case({"verify_math": {}}, ("problems",), share=0.1),
        "verify_trace": Case({"verify_trace": {}}, ("problems",), share=0.25),
        "verify_qa": Case({"verify_qa": {"evidence": "{text}"}}, ("passages",), share=0.25),
        "verify_code": Case({"verify_code": {}}, ("code",), share=0.1),
        "verify_code with tests": Case({"verify_code": {"tests": "{tests}"}}, ("programs",), share=0.0005),
    }


def input_kinds(data: Path) -> dict[str, Callable[[], Iterator[dict]]]:
    """For each kind of input, a function that yields its records."""

    def texts(name: str) -> Iterator[str]:
        return read_texts([f"{data}/corpus/{name}.jsonl.gz"], "{text}")

    def rows(name: str) -> Iterator[dict]:
        return (document.fields for document in read_documents([f"{data}/{name}.jsonl.gz"], ""))

    def prose() -> Iterator[dict]:
        names = ("wikitext2_articles", "chapters_en", "wikipedia_multilingual", "textbook_d2l_en", "textbook_d2l_zh")
        # Pieces of a web page's length, since some steps read only a document's start.
        pages = [text[at : at + 4000] for name in names for text in texts(name) for at in range(0, len(text), 4000)]
        random.Random(0).shuffle(pages)
        return ({"text": page} for page in pages)

    def code() -> Iterator[dict]:
        packages = Path(numpy.__file__).parents[1]
        paths = sorted(packages.glob("*/*/*.py"))
        random.Random(0).shuffle(paths)
        for path in paths:
            repository, *inside = path.relative_to(packages).parts
            yield {"text": path.read_text(errors="replace"), "repo": repository, "path": "/".join(inside)}

    def tiny() -> Iterator[dict]:
        sentences = chain.from_iterable(text.split(". ") for text in texts("books_en"))
        return ({"text": sentence[:200]} for sentence in sentences)

    def long() -> Iterator[dict]:
        books = "\n\n".join(texts("books_en"))
        starts = range(0, len(books), LONG_DOCUMENT_CHARACTERS)
        return ({"text": books[start : start + LONG_DOCUMENT_CHARACTERS]} for start in starts)

    def chats() -> Iterator[dict]:
        short = rows("benchmarks/gsm8k_train")
        for trace in rows("corpus/tau_bench_airline_traces"):
            yield {"messages": trace["messages"]}
            for _, row in zip(range(20), short, strict=False):
                turns = (("user", row["question"]), ("assistant", row["answer"]))
                yield {"messages": [{"role": role, "content": content} for role, content in turns]}

    def problems() -> Iterator[dict]:
        for school, contest in zip(rows("benchmarks/gsm8k_train"), rows("benchmarks/math_test_rest"), strict=False):
            result = school["answer"].rpartition("####")[2].strip()
            solution = school["answer"].replace(f"#### {result}", f"The answer is ${result}.")
            yield {"text": solution, "question": school["question"], "solution": solution, "answer": result}
            solution = contest["solution"]
            answer = solution.replace(r"\frac", r"\dfrac")
            yield {"text": solution, "question": contest["problem"], "solution": solution, "answer": answer}

    def passages() -> Iterator[dict]:
        return ({"text": row["context"], "answer": row["answers"][0]["text"]} for row in rows("benchmarks/xquad_en"))

    def programs() -> Iterator[dict]:
        return ({"text": row["code"], "tests": "\n".join(row["test_list"])} for row in rows("benchmarks/mbpp"))

    return {kind.__name__: kind for kind in (prose, code, tiny, long, chats, problems, passages, programs)}


def write_input(path: Path, records: Iterator[dict], megabytes: float) -> float:
    """Writes the records, again and again, until they hold that much text. Returns the megabytes of text."""
    rng = random.Random(0)
    size = 0
    with path.open("w") as file:
        for number, record in enumerate(cycle(records)):
            if size >= megabytes * 1e6:
                break
            text = record.get("text") or "\n\n".join(turn["content"] or "" for turn in record.get("messages", ()))
            size += len(text.encode())
            fields = {"text": text, "url": f"https://www.site{number % 999}.org/{number}", "score": rng.random()}
            print(json.dumps(record | fields, ensure_ascii=False), file=file)
    return size / 1e6


def cpu_seconds(scratch: Path, data: Path, file: Path, steps: list[dict]) -> float:
    """The CPU time of `midtrain prepare` on the file, with those steps and nothing else."""
    source = {"files": str(file), "steps": steps}
    recipe = {
        "workdir": str(scratch / "run"),
        "tokenizer": {"path": str(data / "tokenizers" / "dolma2.json"), "eod": "<|endoftext|>"},
        "data": {"holdout_tokens": 0},
        "sources": {"text": source},
    }
    shutil.rmtree(scratch / "run", ignore_errors=True)
    (scratch / "recipe.yaml").write_text(json.dumps(recipe))
    return process.midtrain("prepare", scratch / "recipe.yaml", "--procs", 1, one_thread=True)["cpu_seconds"]


def source_steps(scratch: Path, data: Path, megabytes: float = MEGABYTES, only: Collection[str] = ()) -> dict:
    """Returns each step's MB of text per CPU-second on each kind of input, beyond plain reading and tokenizing.

    What a step adds on a few documents is its `loading_seconds`, which a worker pays once, and is taken off. A rate of
    None is one at which the step costs under a twentieth of the plain build, which noise hides. `only` names the steps
    and the kinds to measure.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    kinds = input_kinds(data)
    all_cases = cases(scratch)

    @functools.cache
    def plain(kind: str, share: float) -> tuple[Path, float, float]:
        """An input file, its megabytes, and the CPU time of a build without steps."""
        file = scratch / f"{kind}-{share}.jsonl"
        size = write_input(file, kinds[kind](), megabytes * share)
        return file, size, cpu_seconds(scratch, data, file, [])

    def added_seconds(step: dict, kind: str, share: float) -> float:
        file, _, plain_seconds = plain(kind, share)
        return cpu_seconds(scratch, data, file, [step]) - plain_seconds

    # numba compiles its kernels once for each installation, which is not timed.
    warm_up = scratch / "warm-up.jsonl"
    write_input(warm_up, kinds["long"](), 1)
    cpu_seconds(scratch, data, warm_up, [all_cases[name].step for name in COMPILED_STEPS])
    rows: dict[str, dict] = {}
    for name, case in all_cases.items():
        measured = [kind for kind in case.kinds if not only or (name in only and kind in only)]
        if not measured:
            continue
        small_input = (measured[0], case.share * SMALL_SHARE)
        loading = max(added_seconds(case.step, *small_input), 0)
        _, small_size, _ = plain(*small_input)
        rows[name] = {"loading_seconds": loading}
        for kind in measured:
            _, size, plain_seconds = plain(kind, case.share)
            seconds = added_seconds(case.step, kind, case.share) - loading
            rows[name][kind] = (size - small_size) / seconds if seconds > plain_seconds / 20 else None
            if case.share == 1:
                rows.setdefault("plain build, with its start", {})[kind] = size / plain_seconds
    return rows
