"""How well curation works on real data: python benchmarks/curation.py DATA [MEASURE...]

DATA is the folder that docs/results.md describes. Prints JSON, mostly shares of documents.
"""

import gzip
import html
import json
import random
import re
import sys
import sysconfig
import tempfile
import textwrap
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase

import numpy as np

from data_prep.decontamination.detector import Detector
from data_prep.decontamination.items import BenchmarkItem, read_items
from data_prep.dedup import minhash
from data_prep.parts.texts import TextBatch
from data_prep.read.documents import Document
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from data_prep.steps.discovery import transform_for
from data_prep.steps.verifiers.verify_answers import math_fault
from data_prep.steps.verifiers.verify_code import static_fault
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import unit_list
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from midtrain.commands.proximity import measure_proximity
from midtrain.runners.local import prepare_sources
from midtrain.workdir.workspace import Workspace
from recipes.loading.loader import parse_recipe
from recipes.schema.steps.filters import Boilerplate, Language, Repetition
from recipes.schema.steps.source_steps import step_name
from recipes.schema.steps.transforms import MaskPrivate

DATA = Path(sys.argv[1])
RNG = random.Random(0)
# Each is the whole question of only one or two items.
MMLU_STEMS = (
    "Which of the following is not a true statement?",
    "Which one of the following statements is true:",
    "All of the following statements are true EXCEPT",
    "Which of the following is a correct statement?",
    "Which of the following is a true statement?",
    "Which one of the following statements is false?",
    "Which one of the following statements is correct?",
    "Which one of the statements below is false?",
)


@cache
def rows(name: str) -> list[dict]:
    with gzip.open(DATA / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def texts(name: str, template: str = "{text}") -> list[str]:
    """The template, filled in from each row of the file `name` under DATA."""
    return [template.format(**row) for row in rows(name)]


def items(name: str, question: str, answer: str) -> list[BenchmarkItem]:
    name = f"benchmarks/{name}"
    return [BenchmarkItem(name, "", *pair) for pair in zip(texts(name, question), texts(name, answer), strict=True)]


def buried(text: str, corpus: str, around: int, gap: str = "\n") -> str:
    """The text in the middle of a random document of the corpus, with `around` characters of that on each side."""
    host = RNG.choice([document for document in long_texts(corpus) if len(document) > 2 * around])
    at = RNG.randrange(around, len(host) - around + 1)
    return f"{host[at - around : at]}{gap}{text}{gap}{host[at : at + around]}"


@cache
def long_texts(corpus: str) -> list[str]:
    return texts(f"corpus/{corpus}")


def scan(detector: Detector, documents: list[str]) -> list[set[int]]:
    """The indices of the items that each document holds."""
    batches = [detector.scan(documents[at : at + 200]) for at in range(0, len(documents), 200)]
    return [{hit.item for hit in batches[n // 200].get(n % 200, ())} for n in range(len(documents))]


def flagged(detector: Detector, documents: list[str]) -> float:
    """The share of the documents that hold any item."""
    return sum(map(bool, scan(detector, documents))) / len(documents)


def as_html(text: str) -> str:
    """The text with entities for all that is not ASCII, and a tag around every word."""
    escaped = html.escape(text).encode("ascii", "xmlcharrefreplace").decode()
    return "&nbsp;".join(f'<span class="word">{word}</span>' for word in escaped.split())


def decontamination() -> dict:
    """The share of items that are found in each form of leak, and the share of clean documents that are dropped."""
    sets = {
        "gsm8k": items("gsm8k_test", "{question}", "{answer}"),
        "humaneval": items("humaneval", "{prompt}", "{canonical_solution}"),
        "xquad_zh": items("xquad_zh", "{question}", "{answers[0][text]}"),
    }
    results: dict = {}
    for name, benchmark in sets.items():
        detector = Detector.of(benchmark)
        corpus = "textbook_d2l_zh" if name == "xquad_zh" else "chapters_en"
        forms = {
            "verbatim": lambda item: f"{item.question}\n{item.answer}",
            "rewrapped": lambda item: textwrap.fill(
                f"{item.question}\n{item.answer}", 9 if " " not in item.question else 33
            ),
            "recased": lambda item: f"{item.question}\n{item.answer}".upper(),
            "question alone": lambda item: item.question,
            "another solution": lambda item, others=benchmark: f"{item.question}\n{RNG.choice(others).answer}",
            "in JSON": lambda item: json.dumps({"question": item.question}),
            "in JSON twice": lambda item: json.dumps(json.dumps({"question": item.question})),
            "in HTML": lambda item: as_html(item.question),
        }
        protected = detector.protected.tolist()
        results[name] = {"too short": 1 - len(protected) / len(benchmark)}
        for form, write in forms.items():
            leaks = {index: buried(write(benchmark[index]), corpus, 2500) for index in protected}
            results[name][form] = items_found(detector, leaks)
    detector = Detector.of([item for benchmark in sets.values() for item in benchmark])
    clean = {
        "gsm8k train": texts("benchmarks/gsm8k_train", "{question}\n{answer}"),
        "mbpp": texts("benchmarks/mbpp", "{text}\n{code}"),
        "novels and textbooks": [
            text for name in ("chapters_en", "textbook_d2l_en", "textbook_d2l_zh") for text in long_texts(name)
        ],
    }
    return results | {"flagged": {name: flagged(detector, documents) for name, documents in clean.items()}}


def items_found(detector: Detector, documents: dict[int, str]) -> float:
    """The share of the documents, given by item index, in which that item is found."""
    items_by_document = scan(detector, list(documents.values()))
    return float(np.mean([index in hits for index, hits in zip(documents, items_by_document, strict=True)]))


def stems() -> dict:
    """Real questions that are found alone and with their choices, and stock stems that drop another text."""
    results = {}
    fields = {
        "mmlu_test": (["question", "choices"], "{answer}"),
        "xquad_en": (["context", "question"], "{answers[0][text]}"),
        "bbh": (["input"], "{target}"),
    }
    for name, (question, answer) in fields.items():
        benchmark = list(read_items(name, [f"{DATA}/benchmarks/{name}.jsonl.gz"], question, answer))
        detector = Detector.of(benchmark)
        asked = {index: (item.parts or [item.question])[-1] for index, item in enumerate(benchmark)}
        answered = {index: f"{text}\n{lettered(benchmark[index])}" for index, text in asked.items()}
        results[name] = {"alone": items_found(detector, asked), "with its answer": items_found(detector, answered)}
        if name == "mmlu_test":
            quizzes = [f"{stem}\nA. Bells warn walkers\nB. Chains need no oil" for stem in MMLU_STEMS]
            results[name]["stems flagged"] = flagged(detector, quizzes)
    return results


def lettered(item: BenchmarkItem) -> str:
    """The item's answer, with a letter before each of its choices."""
    if not item.has_choices:
        return item.answer
    return "\n".join(
        f"({letter}) {line}" for letter, line in zip(ascii_uppercase, item.answer.split("\n"), strict=False)
    )


def typos() -> dict:
    """Items that are found with a typo in the question, and siblings from the set's other half that this drops."""

    def misspelled(question: str) -> str:
        words = list(re.finditer("[a-z]{4,}", question))
        if not words:
            return question
        at = RNG.randrange(*RNG.choice(words).span())
        slip = RNG.choice(["", 2 * question[at], RNG.choice(ascii_lowercase)])
        return question[:at] + slip + question[at + 1 :]

    mmlu = read_items("mmlu", [f"{DATA}/benchmarks/mmlu_test.jsonl.gz"], ["question", "choices"], "{answer}")
    sets = {
        "mmlu": list(mmlu),
        "mbpp": items("mbpp", "{text}", "{code}"),
        "gsm8k": items("gsm8k_test", "{question}", "{answer}"),
    }
    results = {}
    for name, benchmark in sets.items():
        scored = benchmark[::2]
        detector = Detector.of(scored)
        alone = {index: misspelled(item.question) for index, item in enumerate(scored)}
        answered = {index: f"{question}\n{lettered(scored[index])}" for index, question in alone.items()}
        siblings = detector.scan([f"{item.question}\n{lettered(item)}" for item in benchmark[1::2]])
        results[name] = {
            "alone": items_found(detector, {index: alone[index] for index in detector.protected.tolist()}),
            "with its answer": items_found(detector, answered),
            "siblings dropped as typos": sum(all(hit.method == "typos" for hit in hits) for hits in siblings.values()),
        }
    return results


def templates() -> dict:
    """GSM8K's questions as an SFT set, under an agent's long system prompt and an instruction."""
    system = rows("corpus/tau_bench_airline_traces")[0]["messages"][0]["content"]

    def prompt(question: str) -> str:
        return f"{system}\n\nSolve this problem, and show each step of your work.\n{question}\nEnd with the number."

    benchmark = items("gsm8k_test", "{question}", "{answer}")[:500]
    detector = Detector.of([replace(item, question=prompt(item.question)) for item in benchmark])
    rewrapped = {number: f"[INST] {item.question} [/INST]" for number, item in enumerate(benchmark)}
    others = [prompt(question) for question in texts("benchmarks/gsm8k_train", "{question}")[:500]]
    return {
        "found under another template": items_found(detector, rewrapped),
        "others flagged": flagged(detector, others),
    }


def formulas() -> dict:
    """MATH's questions of under 8 words that count alone, in other spellings; and other problems flagged."""
    benchmark = items("math_test_rest", "{problem}", "{solution}")
    detector = Detector.of(benchmark)
    short = {
        index: benchmark[index].question
        for index in detector.protected.tolist()
        if len(unit_list(unescaped(benchmark[index].question))) < 8
    }

    def other_latex(text: str) -> str:
        text = re.sub(r"\$+([^$]+)\$+", r"\\( \1 \\)", text).replace("\\frac", "\\dfrac").replace("\\cdot ", "\\times ")
        return re.sub(r"\^(\w)", r"^{\1}", text).replace("\\left", "").replace("\\right", "")

    def unicode(text: str) -> str:
        text = re.sub(r"\\d?frac\{([^{}]+)\}\{([^{}]+)\}", r"(\1)/(\2)", text).replace("$", "")
        text = re.sub(r"\^([23])(?!\d)", lambda power: "²³"[int(power[1]) - 2], text)
        return unescaped(text).replace("{", "(").replace("}", ")").replace("-", "−")

    return {
        "questions": len(short),
        "other LaTeX": items_found(detector, {index: other_latex(text) for index, text in short.items()}),
        "Unicode": items_found(detector, {index: unicode(text) for index, text in short.items()}),
        "MATH-500 flagged": flagged(detector, texts("benchmarks/math500", "{problem}\n{solution}")),
    }


def lost_bytes() -> dict:
    """The share of Chinese XQuAD's questions that are found in mojibake that lost bytes, and of other such text."""
    benchmark = items("xquad_zh", "{question}", "{answers[0][text]}")
    detector = Detector.of(benchmark)
    garblings = {
        "cp1252, dropped": lambda text: text.encode().decode("cp1252", "ignore"),
        "cp1252, replaced": lambda text: text.encode().decode("cp1252", "replace"),
        "cp1252, dropped, in JSON": lambda text: json.dumps(text.encode().decode("cp1252", "ignore")),
        "latin-1, dropped": lambda text: re.sub("[\x80-\x9f]", "", text.encode().decode("latin-1")),
    }
    leaks = {
        index: buried(benchmark[index].question, "textbook_d2l_zh", 100, "：") for index in detector.protected.tolist()
    }
    return {
        name: {
            "found": items_found(detector, {index: garble(text) for index, text in leaks.items()}),
            "textbook flagged": flagged(detector, list(map(garble, long_texts("textbook_d2l_zh")))),
        }
        for name, garble in garblings.items()
    }


def quotations() -> dict:
    """A quarter of each corpus is scored: its quotations that are found, and the other documents that are flagged."""
    results = {}
    for corpus in ("wikitext2_articles", "textbook_d2l_en", "wikipedia_multilingual"):
        scored = [text for text in long_texts(corpus)[::4] if len(text) > 2000]
        detector = Detector.of(BenchmarkItem(corpus, "", text) for text in scored)
        others = [text for index, text in enumerate(long_texts(corpus)) if index % 4]
        results[corpus] = {"others flagged": flagged(detector, others)}
        for length in (300, 400, 600, 1000):
            starts = [(text, RNG.randrange(len(text) - length)) for text in scored for _ in range(5)]
            quoting = [buried(text[start : start + length], "chapters_en", 1000) for text, start in starts]
            results[corpus][f"{length} characters"] = flagged(detector, quoting)
    return results


def paraphrases() -> dict:
    """The share of GSM8K's reworded test questions that are found, and of its training set that is dropped."""
    detector = Detector.of(items("gsm8k_test", "{question}", "{answer}"), "sentence-transformers/all-MiniLM-L6-v2")
    reworded = texts("benchmarks/paraphrased/gsm8k")
    return {
        "found": flagged(detector, reworded),
        "found when buried": flagged(detector, [buried(text, "chapters_en", 400, " ") for text in reworded]),
        "gsm8k train flagged": flagged(detector, texts("benchmarks/gsm8k_train", "{question}\n{answer}")),
    }


def verifiers() -> dict:
    """How often verify_math agrees with GSM8K's labels, and verify_code passes HumanEval's own solutions."""
    verdicts = [
        (solution["is_correct"], math_fault(solution["solution"], row["ground_truth"]) is None)
        for row in rows("benchmarks/gsm8k_model_solutions")
        for solution in row.values()
        if isinstance(solution, dict)
    ]
    sandbox = Sandbox(Limits(10, 1 << 30, 1 << 20))
    problems = rows("benchmarks/humaneval")
    programs = [
        (row["prompt"] + row["canonical_solution"], f"{row['test']}\ncheck({row['entry_point']})") for row in problems
    ]
    return {
        "solutions": len(verdicts),
        "labels agreed": np.mean([label == accepted for label, accepted in verdicts]),
        "wrong answers accepted": sum(accepted and not label for label, accepted in verdicts),
        "humaneval passed": np.mean(
            [not (static_fault(code, True) or fault_under_tests(sandbox, code, tests)) for code, tests in programs]
        ),
    }


def edited_pair(units: list[str], jaccard: float, gap: str) -> tuple[str, str]:
    """A text, and a copy with units replaced until one more would take the Jaccard of their 5-grams below `jaccard`."""

    def grams(some: list[str]) -> set:
        return {tuple(some[at : at + 5]) for at in range(len(some) - 4)}

    original = grams(units)
    copy = list(units)
    while True:
        trial = list(copy)
        trial[RNG.randrange(len(units))] = RNG.choice(units)
        if len(original & grams(trial)) / len(original | grams(trial)) < jaccard:
            return gap.join(units), gap.join(copy)
        copy = trial


def dedup() -> dict:
    """The share of pairs at a given Jaccard similarity that their signatures make candidates."""
    english = re.findall(r"[a-z]+", " ".join(long_texts("chapters_en")[:200]).lower())
    chinese = re.findall(r"[\u4e00-\u9fff]", "".join(long_texts("textbook_d2l_zh")))
    results = {}
    for name, (units, gap) in {"english": (english, " "), "chinese": (chinese, "")}.items():
        for jaccard, count in ((0.9, 2000), (0.5, 100)):
            starts = [RNG.randrange(len(units) - 500) for _ in range(count)]
            sides = zip(*(edited_pair(units[at : at + 500], jaccard, gap) for at in starts), strict=True)
            a, b = (minhash.signatures_of(TextBatch.of(side))[0] for side in sides)
            compared = (minhash.band_keys(a) == minhash.band_keys(b)).any(1)
            results[f"{name} at {jaccard}"] = np.mean(compared & ((a == b).mean(1) >= minhash.MIN_AGREEMENT))
    return results


def harm() -> dict:
    """Of good code, mathematics and Chinese, the share that each filter's defaults would drop or edit."""
    stdlib = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    corpora = {
        "code": ("en", [*(path.read_text() for path in stdlib), *texts("benchmarks/mbpp", "{code}")]),
        "math": (
            "en",
            [
                *texts("benchmarks/math500", "{problem}\n{solution}"),
                *texts("benchmarks/gsm8k_test", "{question}\n{answer}"),
            ],
        ),
        "chinese": ("zh", [*long_texts("textbook_d2l_zh"), *long_texts("classical_zh")]),
    }
    results = {}
    tokenizer = Tokenizer(TokenizerFile(DATA / "tokenizers/dolma2.json", "<|endoftext|>"))
    for name, (language, corpus) in corpora.items():
        documents = [Document("", "", text, {}) for text in corpus]
        configs = [
            Language(keep=language),
            Repetition(),
            Boilerplate(),
            MaskPrivate(),
        ]
        results[name] = {}
        for config in configs:
            transform = transform_for(config)
            if transform.surveys:
                transform.finish_survey(Counter(key for document in documents for key in transform.survey(document)))
            pairs = zip(transform.apply(documents, tokenizer), documents, strict=True)
            changed = [not isinstance(item, Document) or item.text != document.text for item, document in pairs]
            results[name][step_name(config)] = np.mean(changed)
    return results


def proximity() -> dict:
    """The proximity of six sources to two benchmarks."""
    qa = "{question}\n{answer}"
    with tempfile.TemporaryDirectory() as scratch:
        tenth = Path(scratch, "tenth.jsonl")
        tenth.write_text("".join(json.dumps(row) + "\n" for row in rows("benchmarks/gsm8k_train")[::10]))
        sources = {
            name: {"files": f"{DATA}/corpus/{name}.jsonl.gz"}
            for name in ("chapters_en", "textbook_d2l_en", "wikitext2_articles")
        }
        sources["chapters_en"]["role"] = "anchor"
        sources |= {
            "python": {"files": "builtin:python_code"},
            "gsm8k": {"files": f"{DATA}/benchmarks/gsm8k_train.jsonl.gz", "text": qa},
            "gsm8k_tenth": {"files": str(tenth), "text": qa},
        }
        evals = {
            "gsm8k test": {"files": f"{DATA}/benchmarks/gsm8k_test.jsonl.gz", "text": qa},
            "humaneval": {"files": f"{DATA}/benchmarks/humaneval.jsonl.gz", "text": "{prompt}{canonical_solution}"},
        }
        recipe = {"workdir": scratch, "tokenizer": "HuggingFaceTB/SmolLM2-135M", "sources": sources}
        workspace = Workspace(
            parse_recipe(recipe | {"evals": {name.split()[0]: {"loss": scored} for name, scored in evals.items()}})
        )
        prepare_sources(workspace, 1)
        capabilities = measure_proximity(workspace)["capabilities"]
    return {
        name: {source: figures["proximity"]["mean"] for source, figures in capability["sources"].items()}
        for name, capability in capabilities.items()
    }


if __name__ == "__main__":
    functions = (
        decontamination,
        stems,
        typos,
        templates,
        formulas,
        lost_bytes,
        quotations,
        paraphrases,
        verifiers,
        dedup,
        harm,
        proximity,
    )
    measures = {function.__name__: function for function in functions}
    print(json.dumps({name: measures[name]() for name in sys.argv[2:] or measures}))
