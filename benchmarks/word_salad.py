"""How well the source test tells word salad from real text. Prints JSON.

MIDTRAIN_DATA=DATA python -m benchmarks.word_salad
"""

import csv
import gzip
import json
import os
import random
import re
import sysconfig
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy

from evals.stats.seams import is_shuffled_phrases
from evals.stats.word_salad import MAX_SALAD_SHARE, shown_salad_shares
from midtrain.experiments.word_salad import SAMPLE_BYTES

DOCUMENT_CHARACTERS = 8000
SMALL_SAMPLE_BYTES = 30_000
WORD = r"[^\W\d]+"
FIXED_SENTENCES = ("Now let us think about the", "and then we can see that", "which gives us the result of")


class Document(NamedTuple):
    """A text, of which the source's recipe may declare the first part as a `prompt`."""

    prompt: str
    response: str


def read_rows(name: str) -> list[dict]:
    with gzip.open(Path(os.environ["MIDTRAIN_DATA"], f"{name}.jsonl.gz"), "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def read_documents(name: str, response: str = "{text}", prompt: str = "") -> list[Document]:
    """Returns a file's rows, filled into two templates."""
    return [Document(prompt.format(**row), response.format(**row)) for row in read_rows(name)]


def as_documents(texts: list[str]) -> list[Document]:
    return [Document("", text) for text in texts]


def read_files(folder: Path, pattern: str) -> list[Document]:
    return as_documents([path.read_text(encoding="utf-8") for path in sorted(folder.glob(pattern))])


def sample(documents: list[Document], size: int = SAMPLE_BYTES) -> list[Document]:
    """Returns about `size` bytes from random documents, as the product draws them from shards."""
    longest = max(DOCUMENT_CHARACTERS, size // len(documents))
    chosen = []
    for prompt, response in random.Random(0).sample(documents, len(documents)):
        chosen.append(Document(prompt, response[:longest]))
        size -= len("".join(chosen[-1]).encode())
        if size <= 0:
            break
    return chosen


def real_sources() -> dict[str, list[Document]]:
    """Returns real text of many kinds, by a name that starts with its group."""
    site_packages = Path(numpy.__file__).parents[1]
    sources = {
        "prose: novels": read_documents("corpus/chapters_en"),
        "prose: WikiText-2": read_documents("corpus/wikitext2_articles"),
        "prose: textbook": read_documents("corpus/textbook_d2l_en"),
        "math: GSM8K": read_documents("benchmarks/gsm8k_train", "{answer}", "{question}\n"),
        "math: Socratic": read_documents("benchmarks/gsm8k_test_socratic", "{answer}", "Q: {question}\nA: "),
        "math: MATH": read_documents("benchmarks/math_test_rest", "{solution}", "{problem}\n"),
        "code: stdlib": read_files(Path(sysconfig.get_path("stdlib")), "*.py"),
        "code: C headers": read_files(site_packages, "numpy/**/*.h"),
        "prose: package descriptions": read_files(site_packages, "*.dist-info/METADATA"),
        "code: MBPP": read_documents("benchmarks/mbpp", "{code}", "{text}\n"),
        "code: HumanEval": read_documents("benchmarks/humaneval", "{canonical_solution}", "{prompt}"),
        "code: JavaScript": read_documents("benchmarks/paraphrased/humaneval_js"),
        "QA: MMLU": read_documents("benchmarks/mmlu_test", "Choices: {choices}\nAnswer: {answer}", "{question}\n"),
        "QA: XQuAD": read_documents("benchmarks/xquad_en", "{answers}", "{context}\nQuestion: {question}\n"),
        "QA: XQuAD zh": read_documents("benchmarks/xquad_zh", "{answers}", "{context}\n问题：{question}\n"),
        "chat: instructions": read_documents("corpus/self_instruct_user_oriented", "{instances}", "{instruction}\n"),
        "chat: tool calls": read_documents("benchmarks/bfcl", "{ground_truth}", "{function}\n{question}\n"),
        "other languages: textbook zh": read_documents("corpus/textbook_d2l_zh"),
        "other languages: classical zh": read_documents("corpus/classical_zh"),
    }
    chats = [row["messages"][1:] for row in read_rows("corpus/tau_bench_airline_traces")]
    turns = [[f"{turn['role']}: {turn.get('content') or turn.get('tool_calls')}" for turn in chat] for chat in chats]
    sources["chat: airline"] = as_documents(list(map("\n".join, turns)))
    for row in read_rows("corpus/wikipedia_multilingual"):
        sources.setdefault(f"other languages: {row['lang']}", []).append(Document("", row["text"]))
    for row in read_rows("benchmarks/bbh"):
        sources.setdefault(f"templated: {row['task']}", []).append(Document(row["input"] + "\n", row["target"]))
    with Path(os.environ["MIDTRAIN_DATA"], "mixing/olmix/dclm_metrics.csv").open() as file:
        losses = list(csv.reader(file))
    choices = [[*row["choices"], str(row["answer"])] for row in read_rows("benchmarks/mmlu_test")]
    for name, table in (("losses", losses), ("choices", choices)):
        for style, separator in (("CSV", ","), ("Markdown", " | "), ("spaces", " ")):
            sources[f"tables: {name}, {style}"] = as_documents([separator.join(row) for row in table])
    return sources


class SaladMaker:
    """Ways to turn a text into word salad."""

    def __init__(self) -> None:
        self.rng = random.Random(0)

    def shuffled(self, items: list[str]) -> list[str]:
        return self.rng.sample(items, len(items))

    def words(self, text: str) -> str:
        return " ".join(self.shuffled(text.split()))

    def characters(self, text: str) -> str:
        return "".join(self.shuffled(list(text)))

    def one_word_a_line(self, text: str) -> str:
        return "\n".join(self.shuffled(text.split()))

    def within_sentences(self, text: str) -> str:
        return re.sub(r"[^.?!\n]+", lambda sentence: " " + self.words(sentence[0]).capitalize(), text)

    def in_place(self, text: str, pattern: str = WORD) -> str:
        """Shuffles the pattern's matches, and leaves all that is between them where it is."""
        matches = iter(self.shuffled(re.findall(pattern, text)))
        return re.sub(pattern, lambda _: next(matches), text)

    def under_labels(self, text: str) -> str:
        words = self.shuffled(text.split())
        middle = len(words) // 2
        return f"Question: {' '.join(words[:middle])} Answer: {' '.join(words[middle:])} That is the final answer."

    def in_fixed_sentences(self, text: str, gap: int, sentences: tuple[str, ...] = FIXED_SENTENCES) -> str:
        """Puts `gap` shuffled words after each fixed sentence."""
        words = self.shuffled(text.split())
        gaps = [" ".join(words[start : start + gap]) for start in range(0, len(words), gap)]
        return " ".join(f"{sentence} {words}" for sentence, words in zip(cycle(sentences), gaps))

    def in_json(self, text: str) -> str:
        return json.dumps({"role": "assistant", "content": self.words(text)}, ensure_ascii=False)

    def word_pairs(self, text: str) -> str:
        return " ".join(self.shuffled(re.findall(r"\S+\s+\S+", text)))

    def phrases(self, text: str, sizes: tuple[int, ...]) -> str:
        """Shuffles phrases whose numbers of words are drawn from `sizes`."""
        words = iter(text.split())
        phrases = []
        while phrase := list(islice(words, self.rng.choice(sizes))):
            phrases.append(" ".join(phrase))
        return " ".join(self.shuffled(phrases))

    def markov_chain(self, texts: list[str], order: int = 1) -> list[str]:
        """Returns texts as long as these, in which each word is one that follows the `order` before it somewhere."""
        all_words = " ".join([*texts, *texts[:order]]).split()
        successors: dict[tuple[str, ...], list[str]] = {}
        for end in range(order, len(all_words)):
            successors.setdefault(tuple(all_words[end - order : end]), []).append(all_words[end])
        chains = []
        for text in texts:
            words = text.split()[:order]
            for _ in text.split()[order:]:
                words.append(self.rng.choice(successors[tuple(words[-order:])]))
            chains.append(" ".join(words))
        return chains

    def pieces(self, text: str, sizes: tuple[int, ...]) -> str:
        """Shuffles pieces whose numbers of characters are drawn from `sizes`."""
        pieces = []
        start = 0
        while start < len(text):
            size = self.rng.choice(sizes)
            pieces.append(text[start : start + size])
            start += size
        return "".join(self.shuffled(pieces))


def salad_sources(real: dict[str, list[Document]]) -> Iterator[tuple[str, list[Document]]]:
    """Yields salad made from the real sources, by a name that starts with its kind."""
    make = SaladMaker()
    spaced: dict[str, Callable[[str], str]] = {
        "words": make.words,
        "characters": make.characters,
        "one word a line": make.one_word_a_line,
        "within sentences": make.within_sentences,
        "punctuation in place": make.in_place,
        "under labels": make.under_labels,
        "in JSON": make.in_json,
        "fixed sentences, 3 words apart": lambda text: make.in_fixed_sentences(text, 3),
        "fixed sentences, 10 words apart": lambda text: make.in_fixed_sentences(text, 10),
        "fixed phrases of 2 words": lambda text: make.in_fixed_sentences(text, 4, ("and then", "so we", "which is")),
        "pairs of words": make.word_pairs,
    }
    chinese: dict[str, Callable[[str], str]] = {
        "Chinese characters": make.characters,
        "Chinese pieces of 2": lambda text: make.pieces(text, (2,)),
        "Chinese pieces of 3": lambda text: make.pieces(text, (3,)),
        "Chinese pieces of 1 to 4": lambda text: make.pieces(text, (1, 2, 2, 2, 3, 4)),
        "Chinese pieces of 2, punctuation in place": lambda text: make.in_place(text, "[\u4e00-\u9fff]{1,2}"),
    }
    spaced_names = ("math: GSM8K", "math: MATH", "prose: WikiText-2", "code: stdlib", "other languages: ru")
    spaced_names += ("prose: novels", "chat: airline", "other languages: hi")
    chinese_names = ("other languages: textbook zh", "other languages: classical zh", "other languages: zh")
    for makers, names in ((spaced, spaced_names), (chinese, chinese_names)):
        for kind, maker in makers.items():
            for name in names:
                yield f"{kind}: {name}", as_documents([maker("".join(document)) for document in sample(real[name])])
    for name in ("math: GSM8K", "math: Socratic", "math: MATH"):
        for style, maker in (("words", make.words), ("punctuation in place", make.in_place)):
            documents = [Document(prompt, maker(response)) for prompt, response in sample(real[name])]
            yield f"under a declared prompt: {name}, {style}", documents
            yield f"under an undeclared prompt: {name}, {style}", as_documents(list(map("".join, documents)))
    for name in spaced_names:
        yield f"Markov chain: {name}", as_documents(make.markov_chain(list(map("".join, sample(real[name])))))
    phrase_sizes = {"4": (4,), "5": (5,), "3 to 8": (3, 4, 5, 6, 7, 8), "8": (8,), "12": (12,)}
    for name in (*spaced_names, *chinese_names):
        texts = list(map("".join, sample(real[name])))
        for label, sizes in phrase_sizes.items():
            shuffle = make.pieces if name in chinese_names else make.phrases
            unit = "characters" if name in chinese_names else "words"
            yield f"phrases of {label} {unit}: {name}", as_documents([shuffle(text, sizes) for text in texts])
        if name in spaced_names:
            yield f"Markov chain of order 2: {name}", as_documents(make.markov_chain(texts, order=2))


def shown_share(documents: list[Document]) -> float | None:
    """Returns the largest share of salad that is shown in any view, or None if there is too little text to tell."""
    shares = list(shown_salad_shares(map("".join, documents)))
    if any(document.prompt for document in documents):
        shares += shown_salad_shares(document.response for document in documents)
    return max((round(share, 3) for share in shares), default=None)


def judge(documents: list[Document]) -> dict:
    """Returns what the tests say of a source, and whether that flags it."""
    share = shown_share(documents)
    has_seams = is_shuffled_phrases(map("".join, documents))
    if any(document.prompt for document in documents):
        has_seams |= is_shuffled_phrases(document.response for document in documents)
    return {"shown_share": share, "shuffled_phrases": has_seams, "flagged": has_seams or (share or 0) > MAX_SALAD_SHARE}


def summarize(results: dict[str, dict]) -> dict:
    return {"sources": len(results), "flagged": sum(row["flagged"] for row in results.values()), "results": results}


if __name__ == "__main__":
    real = real_sources()
    sets = {
        "real": {name: judge(sample(documents)) for name, documents in real.items()},
        "real, small": {name: judge(sample(documents, SMALL_SAMPLE_BYTES)) for name, documents in real.items()},
        "salad": {name: judge(sample(documents)) for name, documents in salad_sources(real)},
    }
    print(json.dumps({name: summarize(results) for name, results in sets.items()}, indent=1, ensure_ascii=False))
