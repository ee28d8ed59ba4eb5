"""What near-dedup keeps and merges, through all its passes: python -m benchmarks.near_copies DATA [MEASURE...]

DATA is the folder that docs/results.md describes. Prints JSON: for each case, how many were dropped and of how many.
"""

import gzip
import json
import random
import re
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.prepare.listed_parts import originals_of, run_pass, search_of
from data_prep.dedup.passes import find_duplicates
from data_prep.text.normalize import NormalizedText


def dropped(texts: Sequence[str], earlier_source: Sequence[str] = (), part_size: int = 10_000) -> dict[int, int]:
    """By the index of each text that near-dedup drops, that of its original: in `earlier_source`, if one is given."""
    with tempfile.TemporaryDirectory() as scratch:
        search = search_of(Path(scratch), texts, earlier_source, part_size)
        find_duplicates([search], run_pass)
        return originals_of(search)


def rows(data: Path, name: str) -> list[dict]:
    with gzip.open(data / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def lost(texts: list[str]) -> tuple[int, int]:
    """How many texts are dropped, and of how many. Those with the same letters count once."""
    normalized = NormalizedText(texts)
    distinct = list({normalized.canonical_text(n): text for n, text in enumerate(texts)}.values())
    return len(dropped(distinct)), len(distinct)


def questions(data: Path) -> dict:
    """Different questions on one passage, none of which should be dropped."""
    templates = {
        "after the passage": "{context}\nQ: {question}\nA: {answers[0][text]}",
        "before the passage": "{question}\n\n{context}\n\n{answers[0][text]}",
        "on the passage's line, unanswered": "{context} {question}",
    }
    return {
        f"{name}, {layout}": lost([template.format(**row) for row in rows(data, f"benchmarks/{name}")])
        for name in ("xquad_en", "xquad_zh")
        for layout, template in templates.items()
    }


def traces(data: Path) -> dict:
    """Different conversations under one long system prompt, none of which should be dropped."""
    chats = [row["messages"] for row in rows(data, "corpus/tau_bench_airline_traces")]
    flat = ["\n\n".join(turn["content"] or json.dumps(turn.get("tool_calls")) for turn in chat) for chat in chats]
    exchanges = {
        "first exchanges": [f"{chat[1]['content']}\n\n{chat[2]['content'] or ''}" for chat in chats],
        "gsm8k": [f"{row['question']}\n\n{row['answer']}" for row in rows(data, "benchmarks/gsm8k_test")],
        "bbh": [f"{row['input']}\n\n{row['target']}" for row in rows(data, "benchmarks/bbh")[::5]],
    }
    prompt = chats[0][0]["content"]
    return {"tau-bench": lost(flat)} | {
        f"{name} under its prompt": lost([f"{prompt}\n\n{exchange}" for exchange in texts])
        for name, texts in exchanges.items()
    }


def with_typos(text: str, rng: random.Random, share: float) -> str:
    return re.sub(r"[A-Za-z]+|[\u4e00-\u9fff]", lambda word: word[0] if rng.random() > share else "x", text)


def pages(data: Path) -> dict:
    """Copies of real pages, each changed as the web changes them, all of which should be dropped."""
    rng = random.Random(0)
    names = ("chapters_en", "textbook_d2l_en", "textbook_d2l_zh", "wikipedia_multilingual")
    bodies = [row["text"][:6000] for name in names for row in rows(data, f"corpus/{name}")[::4]]
    bodies = [body for body in bodies if len(body) > 3000]
    forms = {
        "reformatted": (lambda body: body, lambda body: textwrap.fill(body, 60, break_long_words=False).title()),
        "another date": (
            lambda body: f"Monday, 3 May 2021\n{body}\nThis page was generated on 2021-05-03 at 10:15.",
            lambda body: f"Friday, 17 June 2022\n{body}\nThis page was generated on 2022-06-17 at 08:40.",
        ),
        "another header and footer": (
            lambda body: f"Home | Books | Science\n{body}\nCopyright 2020 Old Mill Press",
            lambda body: f"The Evening Reader\nSkip to content\n{body}\nShare this with a friend!\n© The Reader Ltd.",
        ),
        "cut short": (lambda body: body, lambda body: body[: len(body) * 19 // 20].rpartition(" ")[0]),
        "a typo in 100 words": (lambda body: body, lambda body: with_typos(body, rng, 0.01)),
    }
    return {
        name: (len(dropped([*map(copy, bodies)], [*map(original, bodies)])), len(bodies))
        for name, (original, copy) in forms.items()
    }


def jaccard(data: Path) -> dict:
    """Pairs of texts at a given Jaccard similarity. benchmarks/curation.py checks only that their signatures agree."""
    from benchmarks.curation import edited_pair

    rng = random.Random(0)
    results = {}
    english = " ".join(row["text"] for row in rows(data, "corpus/chapters_en")[:200]).lower()
    chinese = "".join(row["text"] for row in rows(data, "corpus/textbook_d2l_zh"))
    languages = {"english": (re.findall("[a-z]+", english), " "), "chinese": (re.findall("[一-鿿]", chinese), "")}
    for name, (units, gap) in languages.items():
        for similarity, count in ((0.9, 2000), (0.5, 100)):
            merged = 0
            # The pairs of one run must not overlap, or one could be merged with another.
            for done in range(0, count, 100):
                shift = rng.randrange(500)
                starts = rng.sample(range(shift, len(units) - 500, 500), min(100, count - done))
                originals, copies = zip(
                    *(edited_pair(units[n : n + 500], similarity, gap) for n in starts), strict=True
                )
                merged += len(dropped(copies, originals))
            results[f"{name} at {similarity}"] = (merged, count)
    return results


if __name__ == "__main__":
    measures = {function.__name__: function for function in (questions, traces, pages, jaccard)}
    print(json.dumps({name: measures[name](Path(sys.argv[1])) for name in sys.argv[2:] or measures}))
