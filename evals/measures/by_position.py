"""`by_position`: the loss at each position of a long window, which shows whether distant context helps.

With `cut_to`, each window is also scored in short pieces. The gap between the two curves is what the model gains from
context further back than a piece.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NotRequired, Self, TypedDict

import numpy as np

from data_prep.loader.batch import PackedBatch, make_batch
from evals.measures.base import CROSS_ENTROPY, MeasureContext, ScoreFiles, StandInMaker, TrainerMeasure
from evals.measures.display import LinePlot, Points, Table
from evals.measures.texts import tokens_digest
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.measures import ByPosition


class ByPositionResult(TypedDict):
    """One model's curve of loss by position, in nats per token."""

    edges: list[int]
    """The bins' boundaries, as positions: [bins + 1]."""
    loss: list[float]
    """The mean loss in each bin: [bins]."""
    windows: int
    """The number of windows that were scored."""
    items: list[float]
    """Each window's mean loss, [windows]."""
    cut_to: NotRequired[int]
    cut_loss: NotRequired[list[float]]
    """Like `loss`, with at most `cut_to` tokens of context."""


class LossByPosition(TrainerMeasure[ByPosition, ByPositionResult]):
    """The loss by position, averaged over windows that each lie inside one document."""

    config_type = ByPosition
    section = "by_position"

    def __init__(self, documents: list[np.ndarray], config: ByPosition) -> None:
        self.config = config
        length = config.length
        windows = [
            ids[start : start + length] for ids in documents for start in range(0, len(ids) - length + 1, length)
        ]
        if not windows:
            longest = max(map(len, documents))
            raise MidtrainError(f"by_position needs a document of {length:,} tokens, and the longest has {longest:,}.")
        evenly_spread = np.linspace(0, len(windows) - 1, min(config.windows, len(windows))).astype(int)
        self.windows = [windows[index] for index in evenly_spread]

    @classmethod
    def build(cls, config: ByPosition, context: MeasureContext) -> Self:
        return cls([ids for loss_set in config.text for ids in context.read_texts(loss_set).documents], config)

    @cached_property
    def key(self) -> Json:
        return {"text": tokens_digest(self.windows), **self.config.model_dump(exclude={"text"})}

    def _short_starts(self, cut_to: int) -> list[int]:
        """Returns where a window's short pieces start. They overlap by half, so later tokens keep half that context."""
        last_start = self.config.length - cut_to
        return [*range(0, last_start, cut_to // 2), last_start]

    def rows(self) -> list[PackedBatch]:
        """Returns the whole windows, and then each window's short pieces."""
        pieces = list(self.windows)
        if cut_to := self.config.cut_to:
            starts = self._short_starts(cut_to)
            pieces += [window[start : start + cut_to] for window in self.windows for start in starts]
        return [make_batch([piece], len(piece)) for piece in pieces]

    def _short_context_losses(self, piece_losses: list[np.ndarray], cut_to: int) -> np.ndarray:
        """Returns the mean loss at each position, [length], from the losses of the short pieces, each [cut_to]."""
        starts = self._short_starts(cut_to)
        by_start = np.reshape(piece_losses, (len(self.windows), len(starts), cut_to)).mean(0, dtype=np.float64)
        losses = np.zeros(self.config.length)
        # The earliest piece that predicts a token has the most context for it, so it is written last.
        for start, piece in reversed(list(zip(starts, by_start, strict=True))):
            losses[start : start + cut_to - 1] = piece[:-1]
        return losses

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> ByPositionResult:
        edges = np.linspace(0, self.config.length, self.config.bins + 1).astype(int)

        def bin_means(losses: np.ndarray) -> list[float]:
            # The last position has no label.
            return [float(part.mean()) for part in np.split(losses[:-1], edges[1:-1])]

        row_losses = [row_scores[CROSS_ENTROPY] for row_scores in scores]
        window_losses = row_losses[: len(self.windows)]
        result: ByPositionResult = {
            "edges": edges.tolist(),
            "loss": bin_means(np.mean(window_losses, axis=0, dtype=np.float64)),
            "windows": len(self.windows),
            "items": [float(losses[:-1].mean(dtype=np.float64)) for losses in window_losses],
        }
        if cut_to := self.config.cut_to:
            result["cut_to"] = cut_to
            result["cut_loss"] = bin_means(self._short_context_losses(row_losses[len(self.windows) :], cut_to))
        return result

    @classmethod
    def curve_scores(cls, measures: Mapping[str, Self], results: ScoreFiles) -> dict[str, tuple[float, Self]]:
        return {label: (cls.metric([measure], results).value, measure) for label, measure in measures.items()}

    @classmethod
    def columns(cls, summary: Json) -> dict[str, float]:
        """A curve has no single figure. It has a table and a plot of its own."""
        return {}

    @classmethod
    def tables(cls, capability: str, entries: Mapping[str, Json]) -> list[Table]:
        edges = next(iter(entries.values()))["edges"]
        rows = []
        for model, entry in entries.items():
            # A model that was last scored under other settings does not fit these columns.
            if entry["edges"] != edges:
                continue
            rows.append([model, *(f"{loss:.3f}" for loss in entry["loss"])])
            if "cut_loss" in entry:
                rows.append([f"  cut to {entry['cut_to']}", *(f"{loss:.3f}" for loss in entry["cut_loss"])])
        # Each column is headed by its bin's upper edge, which completes the title.
        return [Table(f"{capability}: loss by position, up to", ["", *map(str, edges[1:])], rows)]

    @classmethod
    def plots(cls, capability: str, entries: Mapping[str, Json]) -> list[LinePlot]:
        lines: dict[str, Points] = {}
        for model, entry in entries.items():
            bin_centres = [(start + end) / 2 for start, end in pairwise(entry["edges"])]
            lines[model] = list(zip(bin_centres, entry["loss"], strict=True))
        return [LinePlot(f"{capability}: loss by position", "position", "loss", lines)]

    @classmethod
    def stand_in(cls, configs: Sequence[ByPosition], capability: str, maker: StandInMaker) -> Json:
        (config,) = configs
        length = maker.scaled_length(config.length)
        # A generated sentence has seven words, so each document holds at least one window.
        path = maker.generated_file(f"{capability}.by_position", "long documents", count=2, sentences=length // 6)
        stand_in: Json = {"text": {"files": path}, "length": length, "bins": 4, "windows": 2}
        if config.cut_to:
            stand_in["cut_to"] = length // 2
        return stand_in
