"""Filters that judge one document at a time: language, repetition, and the reliability of its site."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.text.normalize import NormalizedText
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError, suggest
from recipes.schema.source_steps import Language, Reliability, Repetition, Sample

SAMPLE_CHARACTERS = 4000
FEWEST_BYTES = 80
LEAST_LIKELY = 0.2
REPEATED_UNITS = 10


@functools.cache
def identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def prose_of(text: str) -> str:
    """Lines that are mostly letters, without their formulas."""
    lines = (
        re.sub(r"\$[^$]*\$|\\\w+|\w*[0-9_]\w*", " ", line, flags=re.ASCII)
        for line in text[:SAMPLE_CHARACTERS].splitlines()
    )
    plain = (" ".join(line.split()) for line in lines)
    return " ".join(
        line for line in plain if len(re.findall(r"[;{}\[\]=<>()*+/^|]", line)) * 25 < len(line.encode()) > 30
    )


def select_language(items: Iterable[DocumentOrDrop], rule: Language, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    """Drops only what is surely prose in another language."""
    wanted = {re.split("[-_]", code.lower())[0] for code in rule.keep}
    if unknown := wanted - set(identifier().nb_classes):
        raise MidtrainError(
            f"language: '{min(unknown)}' is no ISO 639 code that we can tell. {suggest('', identifier().nb_classes)}"
        )
    # Scripts and varieties that the identifier tells apart, and that `zh` is meant to cover.
    wanted |= {"yue", "wuu", "lzh"} if "zh" in wanted else set()

    def judge(document: Document) -> DocumentOrDrop:
        if len((prose := prose_of(document.text)).encode()) < FEWEST_BYTES:
            return document
        ranked = identifier().rank(prose)
        is_a_language = ranked[0][0] != "zxx" and ranked[0][1] >= LEAST_LIKELY
        if is_a_language and 1 - sum(chance for code, chance in ranked if code in wanted) >= rule.confidence:
            return document.dropped("language", f"{ranked[0][0]} ({ranked[0][1]:.2f})")
        return document.noting(language=ranked[0][0])

    return each_document(judge, items)


def select_sample(items: Iterable[DocumentOrDrop], rule: Sample, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    def judge(document: Document) -> DocumentOrDrop:
        place = document.chance("sample").random()
        return (
            document if rule.skip <= place < rule.skip + rule.share else document.dropped("sample", f"at {place:.1%}")
        )

    return each_document(judge, items)


def repeated_share(text: str) -> float:
    """Of its runs of ten units, the share that it has had before."""
    _, grams = NormalizedText([text]).grams(REPEATED_UNITS)
    return 1 - len(np.unique(grams)) / len(grams) if len(grams) else 0.0


def select_unrepetitive(
    items: Iterable[DocumentOrDrop], rule: Repetition, _tokenizer: Tokenizer
) -> Iterator[DocumentOrDrop]:
    def judge(document: Document) -> DocumentOrDrop:
        share = repeated_share(document.text)
        return document.dropped("repetition", f"{share:.0%} repeats") if share > rule.max_share else document

    return each_document(judge, items)


def read_list(path: str | None) -> list[str]:
    """One entry a line. Lines that start with # are comments."""
    lines = map(str.strip, Path(path).read_text(encoding="utf-8-sig").splitlines() if path else ())
    return [line for line in lines if line and not line.startswith("#")]


def host_of(address: str) -> str:
    try:
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").strip("*.")
    except ValueError:
        return ""


def select_reliable(
    items: Iterable[DocumentOrDrop], rule: Reliability, _tokenizer: Tokenizer
) -> Iterator[DocumentOrDrop]:
    """A domain stands for its subdomains too."""
    allowed, blocked = (
        set(map(host_of, rule.allow or ())),
        set(map(host_of, [*rule.block, *read_list(rule.block_file)])),
    )

    def judge(document: Document) -> DocumentOrDrop:
        labels = host_of((document.fill(rule.url) or "").strip()).split(".")
        domains = {".".join(labels[start:]) for start in range(len(labels))} - {""}
        if domains & blocked:
            return document.dropped("reliability", f"{min(domains & blocked)} is blocked")
        if allowed and not domains & allowed:
            return document.dropped("reliability", f"{'.'.join(labels) or 'a missing address'} is not allowed")
        return document

    return each_document(judge, items)
