"""`ruler`: RULER's tasks, filled to a length in tokens, answered greedily and scored by the answers' strings."""

import contextlib
import json
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, takewhile
from typing import Any, NotRequired, Self, TypedDict

from data_prep.read.passage_questions import PassageQuestion, read_passage_questions
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures import ruler_tasks
from evals.measures.base import (
    ABSENT_BENCHMARKS,
    STAND_IN_ITEMS,
    HarnessMeasure,
    MeasureContext,
    ScoreFiles,
    StandInMaker,
)
from evals.measures.display import LinePlot, Points, Table
from evals.measures.loss import MeanLoss
from evals.measures.ruler_tasks import NEEDLE_TASKS, NEW_TOKENS, NOISE, Library, Sample, word_list
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest
from recipes.schema.ruler import INPUT_KEYS, TASKS_IN_TEXT, Ruler, RulerCell

REVISION = 1
"""Raise it when the same settings come to give other prompts or scores."""
MAX_UNFILLED = 0.005
"""A prompt is long enough once it leaves at most this share of its length unused."""
SAMPLE_SPREAD = 1.1
"""How much longer than a task's first sample, at their smallest, the others are assumed to be."""
MAX_SIZE_PER_TOKEN = 100
"""A prompt that is still too short at this size for each token does not grow any more."""
MAX_CHARACTERS_PER_TOKEN = 8
"""Enough text is kept to fill a length without a repeat, if its tokens are no longer than this on average."""
FITS_ANY_TASK = 16_384
"""No task needs this many tokens, even of single bytes, so longer lengths are not checked beforehand."""
STAND_IN_LENGTH = 2048
"""Every task fits in this many tokens of a rehearsal's small tokenizer."""


class RulerResult(TypedDict):
    task: str
    length: int
    score: float
    items: list[float]
    responses: NotRequired[list[str]]
    shortest_prompt: NotRequired[int]
    """In tokens, as is `longest_prompt`."""
    longest_prompt: NotRequired[int]
    past_context: NotRequired[int]
    """The model's context, if the length exceeds it. Then nothing was run, and every item counts as 0."""


def score_reply(task: str, reply: str, answers: Sequence[str]) -> float:
    """Returns the share of the answers that the reply holds, in any case. Of a question's answers, one is enough."""
    is_found = [answer.lower() in reply.lower() for answer in answers]
    return float(any(is_found)) if task.startswith("qa") else statistics.fmean(is_found)


def count_tokens(tokenizer: Tokenizer, prompt: str) -> int:
    """Returns the number of ids that the model reads: any BOS, and no end-of-document token."""
    return len(tokenizer.encode_corpus([prompt])[0]) - 1


def require_english(tokenizer: Tokenizer) -> None:
    if tokenizer.count_unknown(tokenizer.codec.encode([NOISE])[0]):
        raise MidtrainError("the tokenizer has no tokens for its English, so it would measure nothing.")


def largest_size(tokens_at: Callable[[int], int], min_size: int, guess: int, room: int) -> int:
    """Returns a size whose prompt has at most `room` tokens, and either nearly that many or no larger size that fits.

    Tokenizing is the cost, so each try is interpolated from the last ones. `min_size` must fit.
    """
    target = room * (1 - MAX_UNFILLED / 2)
    low, low_tokens = min_size, tokens_at(min_size)
    least_tokens = low_tokens
    too_large = None
    size = max(guess, low + 1)
    while low_tokens < room * (1 - MAX_UNFILLED) and too_large != low + 1:
        if (tokens := tokens_at(size)) <= room:
            low, low_tokens = size, tokens
        else:
            too_large = size
        size = min_size + round((size - min_size) * (target - least_tokens) / max(tokens - least_tokens, 1))
        if low > MAX_SIZE_PER_TOKEN * room:
            raise MidtrainError(f"its prompts cannot be filled beyond {low_tokens:,} tokens of this tokenizer.")
        size = max(size, low + 1) if too_large is None else min(max(size, low + 1), too_large - 1)
    return low


def read_prose(config: Ruler, context: MeasureContext) -> str:
    """Returns the start of the documents of `text` as one line, enough of it for the greatest length."""
    needed = MAX_CHARACTERS_PER_TOKEN * max(config.lengths)
    tokenizer = context.tokenizer
    pieces: list[str] = []
    for loss_set in config.text:
        for ids in replace(context, limit=None).read_texts(loss_set).documents:
            if needed <= 0:
                break
            words = tokenizer.codec.decode(ids[len(tokenizer.opening) : -1].tolist()).split()
            pieces += words
            needed -= sum(map(len, words))
    if not pieces:
        raise MidtrainError("'text' holds no words.")
    return " ".join(pieces)


@dataclass(frozen=True)
class QuestionSet:
    """The questions of a QA task that have an answer, with the passages of all."""

    questions: list[PassageQuestion]
    library: Library
    digest: str

    @classmethod
    def read(cls, files: list[str]) -> Self:
        questions = read_passage_questions(files)
        library = Library(questions)
        if len(library.passages) <= max(len(question.passages) for question in questions):
            raise MidtrainError(f"{', '.join(files)} has no passages to put around a question's own.")
        # Without their names, which may hold the file's path.
        content = digest([[each.question, each.answers, each.passages, each.article] for each in questions])
        return cls([question for question in questions if question.answers], library, content)


@dataclass(frozen=True)
class RulerMeasure(HarnessMeasure[RulerCell, RulerResult]):
    """One task at one length. Its prompts are made only when a model is scored, since they may take gigabytes."""

    config_type = RulerCell
    section = "ruler"

    cell: RulerCell
    num_samples: int
    prose: str
    """The haystack, for a task that has its needles in text."""
    question_set: QuestionSet | None
    harness_key: Json

    @classmethod
    def build(cls, config: RulerCell, context: MeasureContext) -> Self:
        return cls.build_all([config], context)[0]

    @classmethod
    def build_all(cls, configs: Sequence[RulerCell], context: MeasureContext) -> list[Self]:
        ruler = configs[0].ruler
        with error_context(cls.section):
            require_english(context.tokenizer)
            prose = read_prose(ruler, context) if any(cell.loss_sets for cell in configs) else ""
            question_sets = {task: QuestionSet.read(files) for task, files in ruler.question_files.items()}
            num_samples = min(ruler.samples, context.limit or ruler.samples)
            measures = []
            for cell in configs:
                own_prose = prose[: MAX_CHARACTERS_PER_TOKEN * cell.length] if cell.task in TASKS_IN_TEXT else ""
                measures.append(cls(cell, num_samples, own_prose, question_sets.get(cell.task), context.harness_key))
            cls._refuse_any_too_short(measures, context.tokenizer)
        return measures

    @classmethod
    def check_lengths(cls, configs: Sequence[RulerCell], tokenizer: Tokenizer) -> None:
        question_files = configs[0].ruler.question_files
        question_sets = {}
        for task, files in question_files.items():
            # They may not be downloaded yet. `build_all` says what is wrong with them.
            with contextlib.suppress(MidtrainError):
                question_sets[task] = QuestionSet.read(files)
        cells = [cell for cell in configs if cell.task not in question_files.keys() - question_sets.keys()]
        # The smallest prompt has one character of the prose, so any text serves.
        measures = [cls(cell, 1, NOISE, question_sets.get(cell.task), {}) for cell in cells]
        with error_context(cls.section):
            require_english(tokenizer)
            cls._refuse_any_too_short(measures, tokenizer)

    @classmethod
    def _refuse_any_too_short(cls, measures: Sequence[Self], tokenizer: Tokenizer) -> None:
        if short := [measure for measure in measures if measure.cell.length < FITS_ANY_TASK]:
            words = word_list(tokenizer, [measure.cell.length for measure in short])
            for measure in short:
                measure._refuse_too_short(tokenizer, words)

    @property
    def key(self) -> Json:
        return {
            "task": self.cell.task,
            "length": self.cell.length,
            "samples": self.num_samples,
            "new_tokens": self.new_tokens,
            "inputs": self.question_set.digest if self.question_set else digest(self.prose),
            "revision": REVISION,
            **self.harness_key,
        }

    @property
    def label(self) -> str:
        return f"RULER {self.cell.label}"

    @property
    def new_tokens(self) -> int:
        return self.cell.ruler.max_new_tokens or NEW_TOKENS[self.cell.task]

    @property
    def room(self) -> int:
        """The most tokens of a prompt."""
        return self.cell.length - self.new_tokens

    def _refuse_too_short(self, tokenizer: Tokenizer, words: Sequence[str]) -> None:
        """Raises now, and not after the training that it was to judge, if the task does not fit in its length."""
        sample = next(self._samples(tokenizer, words), None)
        spread = 1 if self.question_set else SAMPLE_SPREAD
        if not sample or spread * count_tokens(tokenizer, sample.prompt_of(sample.min_size)) > self.room:
            raise self._too_short()

    def _too_short(self) -> MidtrainError:
        return MidtrainError(
            f"'{self.cell.task}' does not fit in {self.cell.length:,} tokens with {self.new_tokens} for its answer. "
            "Use a greater length, or list 'tasks' without it."
        )

    def _samples(self, tokenizer: Tokenizer, words: Sequence[str]) -> Iterator[Sample]:
        """Yields samples that depend only on the task, the length and their number.

        A question whose own passages do not fit is passed over.
        """
        task, length = self.cell.task, self.cell.length
        for number in range(len(self.question_set.questions) if self.question_set else self.num_samples):
            rng = random.Random(digest([task, length, number]))
            if self.question_set:
                sample = ruler_tasks.question_sample(
                    self.question_set.questions[number], self.question_set.library, rng
                )
                if count_tokens(tokenizer, sample.prompt_of(0)) <= self.room:
                    yield sample
            elif task == "vt":
                yield ruler_tasks.variable_tracking_sample(length, rng)
            elif task == "cwe":
                yield ruler_tasks.common_words_sample(length, words, rng)
            elif task == "fwe":
                yield ruler_tasks.frequent_words_sample(length, rng)
            else:
                yield ruler_tasks.needle_sample(NEEDLE_TASKS[task], words, self.prose, rng)

    def prompts(self, tokenizer: Tokenizer) -> Iterator[tuple[str, int, Sequence[str]]]:
        """Yields each sample's prompt, its number of tokens and its answers."""
        words = word_list(tokenizer, [self.cell.length])
        size = 100
        for sample in islice(self._samples(tokenizer, words), self.num_samples):
            tokens_at = cache(lambda size, sample=sample: count_tokens(tokenizer, sample.prompt_of(size)))
            if tokens_at(sample.min_size) > self.room:
                raise self._too_short()
            size = largest_size(tokens_at, sample.min_size, size, self.room)
            yield sample.prompt_of(size), tokens_at(size), sample.answers

    def _unanswered(self, model: Any) -> RulerResult:
        """Returns the result of a model whose context is shorter than the length, such as an extension's base."""
        if self.cell.length <= model.runner.own_context:
            raise MidtrainError(
                f"the model has a context of {model.runner.own_context:,} tokens, but its back end takes only "
                f"{model.max_length:,}. Raise lm_eval.args.max_length, or the server's limit."
            )
        tokenizer = model.runner.training_tokenizer
        # Its items must pair with those of a model that can be asked.
        count = len(list(islice(self._samples(tokenizer, []), self.num_samples))) if self.question_set else None
        items = [0.0] * (count or self.num_samples)
        return RulerResult(
            task=self.cell.task, length=self.cell.length, score=0.0, items=items, past_context=model.max_length
        )

    def run(self, model: Any, results: ScoreFiles) -> RulerResult:
        from lm_eval.api.instance import Instance

        with error_context(self.label):
            if self.cell.length > model.max_length:
                return self._unanswered(model)
            prompts, lengths, answers = zip(*self.prompts(model.runner.training_tokenizer), strict=True)
            gen_kwargs = {"do_sample": False, "until": [], "max_gen_toks": self.new_tokens}
            model.may_truncate = False
            replies = model.generate_until([Instance("generate_until", {}, (text, gen_kwargs), 0) for text in prompts])
        items = [score_reply(self.cell.task, *pair) for pair in zip(replies, answers, strict=True)]
        return RulerResult(
            task=self.cell.task,
            length=self.cell.length,
            score=statistics.fmean(items),
            items=items,
            responses=replies,
            shortest_prompt=min(lengths),
            longest_prompt=max(lengths),
        )

    @classmethod
    def summary(cls, measures: Mapping[str, Self], results: ScoreFiles) -> Json:
        cells = {label: measure.brief(results) for label, measure in measures.items()}
        by_length = means_by_length(cells.values())
        threshold = next(iter(measures.values())).cell.ruler.threshold
        effective = takewhile(lambda length: by_length[length] > threshold, by_length)
        totals = {
            "score": statistics.fmean(by_length.values()),
            "by_length": {str(length): score for length, score in by_length.items()},
            "effective_length": max(effective, default=0),
        }
        return {"ruler": cells, "ruler_totals": totals}

    @classmethod
    def columns(cls, summary: Json) -> dict[str, float]:
        totals = summary["ruler_totals"]
        return {"RULER": totals["score"], "effective length": totals["effective_length"]}

    @classmethod
    def tables(cls, capability: str, entries: Mapping[str, Json]) -> list[Table]:
        lengths = sorted({cell["length"] for cells in entries.values() for cell in cells.values()})
        rows = []
        for model, cells in entries.items():
            groups: dict[str, list[Json]] = {}
            for cell in cells.values():
                groups.setdefault(cell["task"], []).append(cell)
            groups["mean"] = list(cells.values())
            rows += [[model, name, *(format_at(group, length) for length in lengths)] for name, group in groups.items()]
        title = f"{capability}: RULER's scores in percent, by length in tokens"
        return [Table(title, ["", "task", *(f"{length:,}" for length in lengths)], rows)]

    @classmethod
    def plots(cls, capability: str, entries: Mapping[str, Json]) -> list[LinePlot]:
        lines: dict[str, Points] = {}
        for model, cells in entries.items():
            if asked := [cell for cell in cells.values() if "past_context" not in cell]:
                lines[model] = list(means_by_length(asked).items())
        title = f"{capability}: RULER by length, within each model's context"
        return [LinePlot(title, "tokens", "mean score", lines)] if lines else []

    @classmethod
    def stand_in(cls, configs: Sequence[RulerCell], capability: str, maker: StandInMaker) -> Json:
        ruler = configs[0].ruler
        small: Json = {"lengths": STAND_IN_LENGTH, "tasks": ruler.tasks, "samples": 1, "max_new_tokens": 4}
        if any(cell.loss_sets for cell in configs):
            small["text"] = MeanLoss.stand_in(ruler.text, f"{capability}.ruler", maker)
        for task, files in ruler.question_files.items():
            # Real passages might not fit, in the small tokenizer's tokens. So real files are only checked.
            if maker.is_absent(files):
                maker.note(f"Generated text stands in for {ABSENT_BENCHMARKS}", f"{capability}.ruler.{task}")
            else:
                QuestionSet.read(files)
            rows = maker.generated_rows(f"{capability}.{task}", STAND_IN_ITEMS, sentences=2)
            lines = [json.dumps(row | {"context": row["text"], "question": "Which number is it?"}) for row in rows]
            small[INPUT_KEYS[task]] = maker.write_file(f"generated-{capability}.{task}.jsonl", "\n".join(lines))
        return small


def means_by_length(cells: Iterable[Json]) -> dict[int, float]:
    """Returns the mean score over the tasks at each length, from the shortest."""
    scores: dict[int, list[float]] = {}
    for cell in cells:
        scores.setdefault(cell["length"], []).append(cell["score"])
    return {length: statistics.fmean(scores[length]) for length in sorted(scores)}


def format_at(cells: Iterable[Json], length: int) -> str:
    """Returns the mean score of those cells that have the length."""
    matching = [cell for cell in cells if cell["length"] == length]
    if any("past_context" in cell for cell in matching):
        return "past context"
    return f"{100 * means_by_length(matching)[length]:.1f}" if matching else ""
