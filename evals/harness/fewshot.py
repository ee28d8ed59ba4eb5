"""Keeping an item out of its own few-shot examples.

lm-eval does that only where the examples' split has the test split's name, and only for a row that is equal in every
field. Here its sampler draws as ever, and a copy of the item is replaced afterwards. So a prompt without such a copy is
the one that lm-eval's command line makes.
"""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any
from unittest import mock

import numpy as np
from lm_eval.api.samplers import FirstNSampler
from lm_eval.defaults import DEFAULT_OTHER_SEED

from evals.harness.items import LETTER, choices_of, shown_fields, texts_in
from midtrain_common.files import Json


@contextmanager
def keeping_rng_state() -> Iterator[None]:
    """Some tasks shuffle choices as they write a prompt, so writing one more would change all later ones."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def without_spaces(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())


def loosely(text: str) -> str:
    return re.sub(r"[.,?:;。\"'“”‘’]", "", without_spaces(text).casefold())


@dataclass(frozen=True)
class Shown:
    """What a task shows of a row, whatever its other fields and the order of its choices."""

    question: str
    choices: tuple[str, ...]
    answer: str

    @staticmethod
    def of(leaf: Any, doc: Json) -> "Shown":
        with keeping_rng_state():
            prompt, choices, target = leaf.doc_to_text(doc), choices_of(leaf, doc), leaf.doc_to_target(doc)
        # Where the choices are starts of a sentence, the prompt is a number and the target is the sentence's rest.
        lines = (str(target) if leaf.multiple_input else prompt).splitlines()
        lettered = [re.sub(LETTER, "", line) for line in lines if re.match(LETTER, line)]
        question = "".join(line for line in lines if not re.match(LETTER, line))
        options = sorted(without_spaces(str(choice)) for choice in (*choices, *lettered))
        return Shown(without_spaces(question), tuple(options), str(target))

    def loose(self) -> tuple:
        return loosely(self.question), sorted(map(loosely, self.choices)), loosely(self.answer)


class Examples:
    """One task's examples."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf
        self.leaks = 0
        """Prompts for which lm-eval drew a copy of their item."""
        self._shown: dict[int, tuple[Json, Shown | None]] = {}

    @cached_property
    def _prompt_is_fixed(self) -> bool:
        """Whether all items have one prompt, so that the answer is what tells them apart."""
        with keeping_rng_state():
            shown = (Shown.of(self.leaf, doc) for doc in self.leaf.eval_docs)
            first, answers = next(shown), set()
            for other in shown:
                if (other.question, other.choices) != (first.question, first.choices):
                    return False
                answers.add(other.answer)
        return bool(answers - {first.answer})

    def _as_item(self, example: Json) -> Shown | None:
        """None if it has other fields than the items, and a template of its own."""
        if id(example) not in self._shown:
            try:
                shown = Shown.of(self.leaf, example)
            except Exception:  # A task's template is a program, and can raise anything.
                shown = None
            # The example is kept, so that no other gets its id.
            self._shown[id(example)] = example, shown
        return self._shown[id(example)][1]

    def _is_copy(self, example: Json, doc: Json, item: Shown) -> bool:
        if not (shown := self._as_item(example)):
            with keeping_rng_state():
                parts, lettered = shown_fields(doc, prompt := str(self.leaf.doc_to_text(doc)))
            fields = [loosely(text) for text in texts_in(example)]
            if parts:
                return all(any(loosely(text) in field for field in fields) for text in (*parts, *lettered))
            # A short question may stand inside any other, so it must be a whole field.
            short = [loosely(text) for text in texts_in(doc) if loosely(text) and text.strip() in prompt]
            return bool(short) and set(short) <= set(fields)
        # Case and punctuation can make another question, as in genetics or arithmetic. Then the answer differs too.
        if shown.loose() == item.loose():
            return True
        return (shown.question, shown.choices) == (item.question, item.choices) and not self._prompt_is_fixed

    def without_copies(self, doc: Json, drawn: Sequence[Json]) -> Sequence[Json]:
        """If the pool has no others to offer, as where it holds just the five that MMLU shows, there are fewer."""
        item = Shown.of(self.leaf, doc)
        kept = [example for example in drawn if not self._is_copy(example, doc, item)]
        if len(kept) == len(drawn):
            return drawn
        self.leaks += 1
        pool = list(self.leaf.sampler.df)
        if not isinstance(self.leaf.sampler, FirstNSampler):
            random.Random(item.question).shuffle(pool)
        spare = (example for example in pool if example not in kept and not self._is_copy(example, doc, item))
        return [*kept, *islice(spare, len(drawn) - len(kept))]

    def guard(self) -> None:
        """From here on, the task's prompts go through `without_copies`."""
        make_context, draw = self.leaf.fewshot_context, self.leaf.sampler.sample

        def sample(doc: Json, *arguments: Any, **named: Any) -> Sequence[Json]:
            return self.without_copies(doc, draw(*arguments, **named))

        def fewshot_context(doc: Json, *arguments: Any, **named: Any) -> Any:
            with mock.patch.object(self.leaf.sampler, "sample", partial(sample, doc)):
                return make_context(doc, *arguments, **named)

        self.leaf.fewshot_context = fewshot_context

    def first_leak(self) -> int | None:
        """The number of the first item that lm-eval by itself would show among its own examples."""
        leaf = self.leaf
        leaf.set_fewshot_seed(DEFAULT_OTHER_SEED)
        is_test_split = leaf.fewshot_cfg.split == leaf.config.test_split
        for number, doc in enumerate(leaf.eval_docs):
            self.without_copies(doc, leaf.sampler.sample(leaf.config.num_fewshot, doc if is_test_split else None))
            if self.leaks:
                return number
        return None


def examples_of(leaves: dict[str, Any]) -> list[Examples]:
    """For each task that shows any."""
    return [Examples(leaf) for leaf in leaves.values() if leaf.config.num_fewshot and hasattr(leaf, "sampler")]
