"""Keeping an item out of its own few-shot examples.

lm-eval does that only where the examples' split has the test split's name, and only for a row that is equal in every
field. Here its sampler draws as usual, and a copy of the item is replaced afterwards. So a prompt without such a copy
is the one that lm-eval's command line makes.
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

from data_prep.text.escapes import unescaped
from evals.harness.items import CHOICE_LETTER, choices_of, fields_in_prompt, texts_in
from midtrain_common.files import Json

MATH_DELIMITER_OR_SPACE = re.compile(r"\$|\\[][(),;:! ]")
STRAIGHT_QUOTES = str.maketrans("“”‘’", "\"\"''")


@contextmanager
def keeping_rng_state() -> Iterator[None]:
    """Restores the global RNGs. Some tasks shuffle choices as they render a prompt, so an extra one shifts the rest."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def canonical(text: str) -> str:
    """Returns a text without its white space, and with one spelling for its escapes, LaTeX and quotes."""
    plain = MATH_DELIMITER_OR_SPACE.sub("", unescaped(text)).translate(STRAIGHT_QUOTES)
    return "".join(unicodedata.normalize("NFKC", plain).split())


def fold(text: str) -> str:
    """Returns the `canonical` text without its letter case and sentence punctuation."""
    return re.sub(r"[.,?:;。\"']", "", canonical(text).casefold())


@dataclass(frozen=True)
class RenderedItem:
    """What a task shows of a dataset row. It ignores the row's other fields, and the order of its choices."""

    question: str
    choices: tuple[str, ...]
    answer: str

    @staticmethod
    def of(leaf: Any, doc: Json) -> "RenderedItem":
        with keeping_rng_state():
            prompt = leaf.doc_to_text(doc)
            choices = choices_of(leaf, doc)
            target = leaf.doc_to_target(doc)
        # Where the choices are starts of a sentence, the prompt is an index and the target is the sentence's rest.
        lines = (str(target) if leaf.multiple_input else prompt).splitlines()
        lettered = [re.sub(CHOICE_LETTER, "", line) for line in lines if re.match(CHOICE_LETTER, line)]
        question = "".join(line for line in lines if not re.match(CHOICE_LETTER, line))
        all_choices = sorted(canonical(str(choice)) for choice in (*choices, *lettered))
        return RenderedItem(canonical(question), tuple(all_choices), str(target))

    def folded(self) -> "RenderedItem":
        return RenderedItem(fold(self.question), tuple(sorted(map(fold, self.choices))), fold(self.answer))

    def asks_the_same_as(self, other: "RenderedItem") -> bool:
        return self.question == other.question and self.choices == other.choices


class ExampleGuard:
    """Finds and replaces copies of an item among the few-shot examples that one leaf task draws for it."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf
        self.leaks = 0
        """The number of prompts for which lm-eval drew a copy of their item."""
        self._rendered: dict[int, tuple[Json, RenderedItem | None]] = {}
        """By `id` of the example. The example is kept too, so that no other object gets its id."""

    @cached_property
    def _prompt_is_fixed(self) -> bool:
        """Whether all items have the same prompt, so that only the answer tells them apart."""
        with keeping_rng_state():
            items = (RenderedItem.of(self.leaf, doc) for doc in self.leaf.eval_docs)
            first = next(items)
            answers = {first.answer}
            for item in items:
                if not item.asks_the_same_as(first):
                    return False
                answers.add(item.answer)
        return len(answers) > 1

    def _render_example(self, example: Json) -> RenderedItem | None:
        """Renders an example as if it were an item. None if it has other fields, and a template of its own."""
        if id(example) not in self._rendered:
            try:
                rendered = RenderedItem.of(self.leaf, example)
            except Exception:  # A task's template is a program, and can raise anything.
                rendered = None
            self._rendered[id(example)] = example, rendered
        return self._rendered[id(example)][1]

    def _fields_hold_question(self, example: Json, doc: Json) -> bool:
        """Whether the fields of an example that cannot be rendered hold the doc's question and lettered choices."""
        with keeping_rng_state():
            prompt = str(self.leaf.doc_to_text(doc))
        parts, lettered = fields_in_prompt(doc, prompt)
        example_fields = [fold(text) for text in texts_in(example)]
        if parts:
            return all(any(fold(text) in field for field in example_fields) for text in (*parts, *lettered))
        # A short question may stand inside any other, so it must be a whole field.
        short_texts = {fold(text) for text in texts_in(doc) if fold(text) and text.strip() in prompt}
        return bool(short_texts) and short_texts <= set(example_fields)

    def _is_copy(self, example: Json, doc: Json, item: RenderedItem) -> bool:
        """Whether `example` is a copy of `doc`, which renders as `item`."""
        rendered = self._render_example(example)
        if not rendered:
            return self._fields_hold_question(example, doc)
        # Case and punctuation can make another question, as in genetics or arithmetic. Then the answer differs too.
        if rendered.folded() == item.folded():
            return True
        return rendered.asks_the_same_as(item) and not self._prompt_is_fixed

    def without_copies(self, doc: Json, drawn: Sequence[Json]) -> Sequence[Json]:
        """Returns the drawn examples, with each copy of `doc` replaced by another example of the pool.

        It returns fewer if the pool has none to spare, as when it holds just the five that MMLU shows.
        """
        item = RenderedItem.of(self.leaf, doc)
        kept = [example for example in drawn if not self._is_copy(example, doc, item)]
        if len(kept) == len(drawn):
            return drawn
        self.leaks += 1
        pool = list(self.leaf.sampler.df)
        if not isinstance(self.leaf.sampler, FirstNSampler):
            random.Random(item.question).shuffle(pool)
        spare = (example for example in pool if example not in kept and not self._is_copy(example, doc, item))
        return [*kept, *islice(spare, len(drawn) - len(kept))]

    def install(self) -> None:
        """Patches the leaf, so that the examples of all its prompts go through `without_copies`."""
        original_fewshot_context = self.leaf.fewshot_context
        original_sample = self.leaf.sampler.sample

        def sample(doc: Json, *args: Any, **kwargs: Any) -> Sequence[Json]:
            return self.without_copies(doc, original_sample(*args, **kwargs))

        def fewshot_context(doc: Json, *args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(self.leaf.sampler, "sample", partial(sample, doc)):
                return original_fewshot_context(doc, *args, **kwargs)

        self.leaf.fewshot_context = fewshot_context

    def first_leak(self) -> int | None:
        """Returns the index of the first item that lm-eval, left to itself, would show among its own examples."""
        leaf = self.leaf
        leaf.set_fewshot_seed(DEFAULT_OTHER_SEED)
        draws_from_test_split = leaf.fewshot_cfg.split == leaf.config.test_split
        for index, doc in enumerate(leaf.eval_docs):
            drawn = leaf.sampler.sample(leaf.config.num_fewshot, doc if draws_from_test_split else None)
            self.without_copies(doc, drawn)
            if self.leaks:
                return index
        return None


def example_guards(leaves: dict[str, Any]) -> list[ExampleGuard]:
    """Returns a guard for each leaf task that shows few-shot examples."""
    return [ExampleGuard(leaf) for leaf in leaves.values() if leaf.config.num_fewshot and hasattr(leaf, "sampler")]
