"""The text that data steps are timed on: novels, code, mathematics, Chinese and eleven other languages."""

import json
import random
import sysconfig
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from data_prep.read.documents import read_texts

TEMPLATES = {
    **dict.fromkeys(("corpus/books_en", "corpus/chapters_en", "corpus/wikitext2_articles"), "{text}"),
    **dict.fromkeys(("corpus/textbook_d2l_en", "corpus/textbook_d2l_zh", "corpus/classical_zh"), "{text}"),
    "corpus/wikipedia_multilingual": "{text}",
    "benchmarks/gsm8k_train": "{question}\n{answer}",
    "benchmarks/math_test_rest": "{problem}\n{solution}",
}


def real_texts(data: Path) -> list[str]:
    """Returns about 50 MB of texts from the data folder and Python's standard library, shuffled."""
    texts = [text for name, template in TEMPLATES.items() for text in read_texts([f"{data}/{name}.jsonl.gz"], template)]
    library = Path(sysconfig.get_path("stdlib"))
    texts += [
        path.read_text() for pattern in ("[a-z]*.py", "[a-e]*/[a-z]*.py") for path in sorted(library.glob(pattern))
    ]
    # One module quotes a special token of SmolLM2's. We keep that as text, and datatrove does not.
    texts = [text for text in texts if "<filename>" not in text]
    random.Random(0).shuffle(texts)
    return texts


def rounds(texts: list[str]) -> Iterator[str]:
    """Yields the texts, and then the same without end with their words shuffled, so that none is a duplicate."""
    yield from texts
    for rng in map(random.Random, count()):
        for text in texts:
            words = text.split(" ")
            rng.shuffle(words)
            yield " ".join(words)


def write_jsonl(path: Path, texts: Iterator[str], megabytes: float) -> float:
    """Writes texts until they reach `megabytes`, and returns the megabytes of text that were written."""
    size = 0
    with path.open("w") as file:
        for number, text in enumerate(texts):
            if size >= megabytes * 1e6:
                break
            size += len(text.encode())
            print(json.dumps({"id": str(number), "text": text}, ensure_ascii=False), file=file)
    return size / 1e6
