"""`Measure`, the base of every kind of measurement, and `ScoreFiles`, the files that hold one model's scores.

To add a kind, give `Capability` a field with a new `MeasureConfig`, and put one file in this folder. The class that
its measure derives from says where it runs: `TrainerMeasure`, `HarnessMeasure` or `ExportMeasure`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, cast

import numpy as np

from data_prep.loader.batch import PackedBatch
from data_prep.tokenization.tokenizer import Tokenizer
from evals.harness.journal import AnswerJournal
from evals.measures.display import LinePlot, Table
from evals.measures.texts import Texts
from evals.stats.metric import Metric
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest, read_json, write_json
from recipes.schema.measures import LossSet, MeasureConfig, TaskConfig

Scorer = Callable[[list[PackedBatch]], list[np.ndarray]]
"""Runs a model on rows of any lengths. For each row it returns a [3, seq_len] array, indexed as below."""
CROSS_ENTROPY = 0
GREEDY_HIT = 2
"""1 where the label is the most likely token. Index 1 is the z-loss."""

DETAIL_KEYS = frozenset({"model", "settings", "items", "weights", "ids", "responses", "by_task"})
"""Keys that stay in a score's own file, and out of `evals.json`."""
RELEASED_SECTIONS = frozenset({"loss", "tasks", "pass_at_k", "commands", "by_position", "probes"})
"""The kinds whose stored scores are named without their `section`, which their keys' fields imply. Add none."""
STAND_IN_ITEMS = 4
"""The number of items that a rehearsal scores from each set."""
ABSENT_BENCHMARKS = "benchmarks that are not here"


@dataclass(frozen=True)
class MeasureContext:
    """What a measure is built from, besides its own config."""

    tokenizer: Tokenizer
    seq_len: int
    """Losses are scored in pieces of this many tokens, the same for every model."""
    limit: int | None
    """The capability's `limit` on the items of each set."""
    held_out: Mapping[str, Texts]
    """By source, for those that have held-out documents."""
    describe_task: Callable[[TaskConfig], Mapping[str, Any]]
    """Returns a fetched lm-eval task's `TaskDescription`."""
    harness_key: Json
    """What every score from lm-eval's model depends on: the tokenizer and the recipe's `lm_eval`."""

    def read_texts(self, loss_set: LossSet) -> Texts:
        """Returns the first `limit` documents of a set, tokenized."""
        if not loss_set.source:
            return Texts.read(loss_set, self.limit, self.tokenizer)
        if loss_set.source not in self.held_out:
            raise MidtrainError(f"source '{loss_set.source}' has no held-out documents. Check data.holdout_tokens.")
        return self.held_out[loss_set.source].first(self.limit)


class StandInMaker(Protocol):
    """What a rehearsal offers a measure, to replace inputs that are too large or not on this machine."""

    def is_absent(self, files: list[str]) -> bool:
        """Whether these paths or patterns cannot be found on this machine."""

    def generated_rows(self, name: str, count: int, sentences: int) -> Iterable[Json]:
        """Returns records with a `text` of at least `sentences` generated sentences, and an `answer`."""

    def generated_file(self, name: str, reason: str, count: int, sentences: int) -> str:
        """Writes such records, tells the user that they stand in for `reason`, and returns the file's path."""

    def write_file(self, file_name: str, content: str) -> str:
        """Writes a file among the rehearsal's inputs, and returns its path."""

    def note(self, reason: str, name: str) -> None:
        """Tells the user that `name` is not the real thing."""

    def scaled_length(self, tokens: int, least: int = 128) -> int:
        """Returns the tiny model's counterpart of a length in tokens."""


class Measure[Config: MeasureConfig, Result: Mapping[str, Any]](ABC):
    """One measurement of a model. Its `Result`, a TypedDict, is stored in a file of its own.

    A result has `items`, each item's score, with optional `weights`, or else just a total under `score`.
    The class methods deal with all measures of the kind in one capability. Their defaults suit a kind that a
    capability has once, and whose result has a `score`.
    """

    config_type: ClassVar[type[MeasureConfig]]
    section: ClassVar[str]
    """The kind's key in an entry of the recipe's `evals`, and in that capability's part of `evals.json`."""

    @classmethod
    @abstractmethod
    def build(cls, config: Config, context: MeasureContext) -> Self:
        """Reads and checks the inputs. It is called before any training, so that a mistake costs no GPU time."""

    @classmethod
    def build_all(cls, configs: Sequence[Config], context: MeasureContext) -> list[Self]:
        """Builds a capability's measures of this kind. A kind overrides it if they share inputs, to read those once."""
        return [cls.build(config, context) for config in configs]

    @property
    @abstractmethod
    def key(self) -> Json:
        """All that the result depends on, apart from the model: each setting, and a digest of each input's content.

        When it changes, every model is scored again. A change to anything that it leaves out goes unnoticed.
        """

    @property
    def higher_is_better(self) -> bool:
        """The direction in which guards and experiments judge it. A kind that is no loss may override it."""
        return not self.config_type.IS_LOSS

    def result(self, results: "ScoreFiles") -> Result:
        """Returns the stored result of one model."""
        return cast(Result, results[self])

    def brief(self, results: "ScoreFiles") -> Json:
        """Returns the result without its per-item details, and with the path of the file that has them."""
        totals = {key: value for key, value in results[self].items() if key not in DETAIL_KEYS}
        return totals | {"file": f"{results.folder.name}/{results.path(self).name}"}

    @classmethod
    def metric(cls, measures: Sequence[Self], results: "ScoreFiles") -> Metric:
        """Returns what guards and experiments judge by, for measures whose configs share a `metric_name`."""
        return Metric.mean_of([results[measure] for measure in measures], "score", measures[0].higher_is_better)

    @classmethod
    def summary(cls, measures: Mapping[str, Self], results: "ScoreFiles") -> Json:
        """Returns the kind's entries of a capability in `evals.json`, `section` among them. `measures` is by label."""
        (measure,) = measures.values()
        return {cls.section: measure.brief(results)}

    @classmethod
    def curve_scores(cls, measures: Mapping[str, Self], results: "ScoreFiles") -> dict[str, tuple[float, Self]]:
        """Returns what a checkpoint's stored results add to `evals.jsonl`: by label, a score and its measure."""
        stored = {label: measure for label, measure in measures.items() if not results.missing([measure])}
        briefs = {label: measure.brief(results) for label, measure in stored.items()}
        return {label: (brief["score"], stored[label]) for label, brief in briefs.items() if "score" in brief}

    @classmethod
    def columns(cls, summary: Json) -> dict[str, float]:
        """Returns one model's cells in the table of scores, by heading, from its capability in `evals.json`."""
        return {cls.section: summary[cls.section]["score"]}

    @classmethod
    def tables(cls, capability: str, entries: Mapping[str, Json]) -> list[Table]:
        """Returns further tables for the terminal. `entries` has each model's `section` of `evals.json`."""
        return []

    @classmethod
    def plots(cls, capability: str, entries: Mapping[str, Json]) -> list[LinePlot]:
        """Returns plots for the report. `entries` has each model's `section` of `evals.json`."""
        return []

    @classmethod
    def plan_remarks(cls, config: Config) -> list[str]:
        """Returns what `plan` should say about things that scoring will need, and that this machine lacks."""
        return []

    @classmethod  # noqa: B027
    def check_lengths(cls, configs: Sequence[Config], tokenizer: Tokenizer) -> None:
        """Refuses a length that is too short for its prompts, as `build` would, before any source is prepared."""

    @classmethod
    def runs_code(cls, config: Config) -> bool:
        """Whether scoring runs the model's code in the sandbox, as far as the recipe shows."""
        return False

    @classmethod
    def stand_in(cls, configs: Sequence[Config], capability: str, maker: StandInMaker) -> Any:
        """Returns the value of `section` in a rehearsal's recipe."""
        (config,) = configs
        return config.model_dump(exclude_unset=True)


class TrainerMeasure[Config: MeasureConfig, Result: Mapping[str, Any]](Measure[Config, Result]):
    """A measure that the training ranks score, by forward passes over fixed rows."""

    @abstractmethod
    def rows(self) -> list[PackedBatch]:
        """Returns the sequences to score. They may differ in length."""

    @abstractmethod
    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> Result:
        """Returns the result, given each row's [3, seq_len] array from `Scorer`."""


class HarnessMeasure[Config: MeasureConfig, Result: Mapping[str, Any]](Measure[Config, Result]):
    """A measure that runs in an lm-eval process, which has loaded the model's export and can generate text.

    It is pickled to get there. Its module imports lm-eval only inside `run`.
    """

    @property
    def label(self) -> str:
        """Its name in the progress line."""
        return self.section

    @abstractmethod
    def run(self, model: Any, results: "ScoreFiles") -> Result:
        """Returns the result. `model` is an lm-eval `LM`, and `results` are its scores so far.

        With several workers, a call of the model ends this method, which is run again once they have all answered.
        So it should make the same requests each time, and many in each call.
        """

    def score_with(self, model: Any, results: "ScoreFiles") -> None:
        """Runs the measure and stores its result, unless it must wait for other workers. No request is run twice."""
        journal = AnswerJournal(results.path(self))
        with model.journaling(journal, self.label):
            results.put(self, self.run(model, results))
            journal.remove()


class ExportMeasure[Config: MeasureConfig, Result: Mapping[str, Any]](Measure[Config, Result]):
    """A measure that runs in the main process, on the folder of the model's Hugging Face export."""

    @property
    def label(self) -> str:
        """Its name in the progress line, and that of its log file."""
        return self.section

    @property
    def error_prefix(self) -> str:
        """What its error messages start with."""
        return self.label

    @abstractmethod
    def run(self, export: Path, log: Path) -> Result:
        """Returns the result. It may append to the file `log`."""

    def score_export(self, export: Path, results: "ScoreFiles") -> None:
        """Runs the measure and stores its result."""
        results.folder.parent.mkdir(parents=True, exist_ok=True)
        with error_context(self.error_prefix):
            results.put(self, self.run(export, results.folder.with_name(f"{self.label}.log")))


def score_measures[Result: Mapping[str, Any]](
    measures: Sequence[TrainerMeasure[Any, Result]], score: Scorer
) -> list[Result]:
    """Returns each measure's result. All their rows go into one call of `score`, so that the model is loaded once."""
    rows_by_measure = [measure.rows() for measure in measures]
    scores = iter(score([row for rows in rows_by_measure for row in rows]))
    return [
        measure.summarize(rows, list(islice(scores, len(rows))))
        for measure, rows in zip(measures, rows_by_measure, strict=True)
    ]


@dataclass(frozen=True)
class ScoreFiles:
    """One model's `scores/` folder: a JSON file for each measure, named by a digest of the model and the measure's key.

    Only `put` and `score_missing` write.
    """

    folder: Path
    model: Json
    """What identifies the model: a digest of its weights, and the precision."""

    def path(self, measure: Measure) -> Path:
        """Returns the measure's file. Two kinds may have equal keys, so the kind is part of its name."""
        identity: list[Json | str] = [self.model, measure.key]
        if measure.section not in RELEASED_SECTIONS:
            identity.append(measure.section)
        return self.folder / f"{digest(identity)}.json"

    def __getitem__(self, measure: Measure) -> Json:
        return read_json(self.path(measure))

    def missing[Kind: Measure](self, measures: Iterable[Kind]) -> list[Kind]:
        """Returns the measures that have no result yet. Of several that share a file, it returns one."""
        measure_by_path = {self.path(measure): measure for measure in measures}
        return [measure for path, measure in measure_by_path.items() if not path.is_file()]

    def put(self, measure: Measure, result: Mapping[str, Any]) -> None:
        write_json(self.path(measure), {"model": self.model, "settings": measure.key, **result})

    def score_missing(self, measures: Iterable[TrainerMeasure], score: Scorer) -> bool:
        """Scores and stores the measures that have no result yet, and returns whether there were any."""
        if missing := self.missing(measures):
            for measure, result in zip(missing, score_measures(missing, score), strict=True):
                self.put(measure, result)
        return bool(missing)
