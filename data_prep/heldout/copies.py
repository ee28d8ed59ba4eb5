"""Finding a source's documents that would teach a held-out one: copies, excerpts and other answers to its prompt."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from data_prep.heldout.index import GRAM, PHRASE, HeldOutDocument, HeldOutIndex
from data_prep.heldout.survey import Survey, run_sizes
from data_prep.heldout.weights import TEMPLATE, Weigh, Weights, load_weights
from data_prep.parts.drop_list import write_findings
from data_prep.parts.part import Part, in_text_batches
from data_prep.read.tasks import RunPass
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import NormalizedText
from midtrain_common.files import Json, digest, write_bytes

VERSION = 3
"""Part of every build's key. Raise it when the matching changes."""
REASON = "heldout_copy"
HALF, MOST = 0.5, 0.75
LONG = 25
"""Shared grams from which half of a document is enough. Short texts of one pattern share half by chance."""
PASSAGE, LONGEST_GAP = 100, 10
"""Words of a held-out document's own that count however long both texts are, and what may stand between them."""


def saved_index(documents: Sequence[HeldOutDocument], folder: Path) -> Path:
    path = folder / f"heldout-{digest([VERSION, [list(vars(document).values()) for document in documents]])}.pickle"
    if not path.is_file():
        write_bytes(path, pickle.dumps(HeldOutIndex(documents)))
    return path


def near_copies(texts: Sequence[str], weights: Weights) -> Iterator[tuple[int, int, str]]:
    """Each is the number of a text, that of a held-out document, and how they are alike."""
    units, count = NormalizedText(texts), len(weights.names)
    first, grams = units.grams(GRAM)
    asked, row = weights.table.find(grams)
    text, is_template = units.owner_of(first[asked]), weights.owners[row] == TEMPLATE
    sizes = np.bincount(units.owner_of(first), minlength=len(texts)) - np.bincount(text[is_template], None, len(texts))
    once = np.unique(text * len(weights.owners) + row, return_index=True)[1]
    once = once[~is_template[once]]
    pair, place = text[once] * count + weights.owners[row[once]], first[asked[once]]
    order = np.lexsort((place, pair))
    pair, place = pair[order], place[order]
    pairs, starts, shared = np.unique(pair, return_index=True, return_counts=True)
    runs = run_sizes((np.diff(pair, prepend=-1) != 0) | (np.diff(place, prepend=0) > LONGEST_GAP))
    text, held_out = np.divmod(pairs, count)
    has_own_text, needed = weights.has_own_text[held_out], np.where(shared >= LONG, HALF, MOST)
    holds_it, is_made_of_it = shared >= needed * weights.totals[held_out], shared >= needed * sizes[text]
    ways = {
        # What has no text of its own, such as a bare licence, stands in many documents that are no copies of it.
        "near_copy": holds_it & (has_own_text | is_made_of_it) & (shared > PHRASE - GRAM),
        "excerpt": is_made_of_it & has_own_text & (shared >= PHRASE),
        "passage": has_own_text & (np.maximum.reduceat(runs, starts) >= PASSAGE),
    }
    for method, matches in ways.items():
        yield from ((a, b, method) for a, b in zip(text[matches].tolist(), held_out[matches].tolist(), strict=True))


@dataclass(frozen=True)
class Judge:
    """The second look at one part, only at the documents that its survey marked."""

    part: Part
    survey: Path
    weights: Path

    @property
    def output(self) -> Path:
        return self.part.output.with_name(f"{self.weights.stem}-{self.part.output.name}")

    def _matches(self, weights: Weights) -> Iterator[tuple[int, int, str]]:
        with np.load(self.survey) as survey:
            copies, same_words, prompts, suspects = (
                survey[name].tolist() for name in ("copies", "same_words", "prompts", "suspects")
            )
        copies += [(number, held_out) for number, held_out in same_words if not weights.is_symbolic[held_out]]
        yield from ((number, held_out, "copy") for number, held_out in copies)
        wanted, done = set(suspects), 0
        texts = islice(self.part.texts(), max(suspects, default=-1) + 1)
        for batch in in_text_batches(unescaped(text) for number, text in enumerate(texts) if number in wanted):
            yield from ((suspects[done + at], held_out, method) for at, held_out, method in near_copies(batch, weights))
            done += len(batch)
        for number, prompt in prompts:
            if not weights.is_stock_prompt[prompt]:
                yield number, weights.prompt_owners[prompt], "same_prompt"

    def do(self) -> None:
        weights, evidence = load_weights(self.weights), dict[int, dict[str, Json]]()
        for number, held_out, method in self._matches(weights):
            source, name = weights.names[held_out]
            evidence.setdefault(number, {}).setdefault(source, {"source": source, "document": name, "method": method})
        findings = ({"number": n, "reason": REASON, "evidence": [*evidence[n].values()]} for n in sorted(evidence))
        write_findings(self.output, findings)


def find_copies(parts: Sequence[Part], index: Path, documents: int, run_pass: RunPass) -> list[Path]:
    """A file of findings for each of a source's parts, which are surveyed and hold that many documents."""
    surveys = [Survey(part, index) for part in parts]
    path = parts[0].output.with_name(f"pass-{index.name}")
    run_pass([Weigh(path, index, tuple(survey.output for survey in surveys), documents)], "counting shared text")
    run_pass(judges := [Judge(one.part, one.output, path) for one in surveys], "listing copies of held-out text")
    return [judge.output for judge in judges]
