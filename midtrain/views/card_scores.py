"""The scores section of the exports' model cards. The card has no checksum, and no model's identity depends on it."""

import os
from collections.abc import Iterator

from evals.stats.differences import difference, own_margin
from evals.stats.margins import CONFIDENCE
from evals.stats.metric import Metric
from megatron_ext.checkpoint.model_card import escape_markdown, markdown_table, scores_section, with_scores_section
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.provenance import name_in_history
from midtrain_common.files import digest, file_digest, write_bytes
from recipes.expand.runs import CheckpointRef


def named_metrics(scores: ScoreStore, model: CheckpointRef) -> Iterator[tuple[str, Metric]]:
    """Each capability's metrics, each followed by its tasks or sets if it has several; then the held-out losses."""
    results = scores.results(model)
    for name, capability in scores.suite.capabilities.items():
        for metric in scores.recipe.evals[name].metric_names():
            parts = [(config, measure) for config, measure in capability.with_configs if config.metric_name == metric]
            if len(parts) > 1:
                yield f"{name} {metric}", capability.metric(metric, results)
            for config, measure in parts:
                part = "" if config.label == metric else f": {config.label}"
                yield f"{name} {metric}{part}", measure.metric([measure], results)
    for source, loss in scores.suite.held_out.items():
        yield f"held-out loss: {source}", loss.metric([loss], results)


def with_margin(value: float, margin: float | None, sign: str = "") -> str:
    return f"{value:{sign}.4f}" if margin is None else f"{value:{sign}.4f} ± {margin:.4f}"


def score_cell(metric: Metric) -> str:
    return with_margin(metric.value, own_margin(metric))


def scores_text(scores: ScoreStore, model: CheckpointRef, origin: CheckpointRef | None) -> str:
    """The section's Markdown. `origin` is the model that it began from, if that is scored."""
    header = ["Measure", "Better", "This model"]
    metrics = list(named_metrics(scores, model))
    rows = [[label, "higher" if own.higher_is_better else "lower", score_cell(own)] for label, own in metrics]
    if not rows:
        return ""
    if origin:
        header += [f"{escape_markdown(name_in_history(scores.lineage, origin))}, which it began from", "Change"]
        for row, (_, own), (_, before) in zip(rows, metrics, named_metrics(scores, origin), strict=True):
            change = difference([before], [own], paired=len(own.items) == len(before.items))
            row += [score_cell(before), with_margin(change.value, change.margin, "+")]
    notes = (
        f"Losses are in nats per token. ± is a {CONFIDENCE:.0%} interval over the choice of items, paired for a "
        "change. It leaves out the noise between seeds."
    )
    limits = [f"{name} {entry.limit:,}" for name, entry in scores.recipe.evals.items() if entry.limit]
    if limits:
        notes += f" At most this many items of each set were scored: {escape_markdown(', '.join(limits))}."
    return "\n".join(["## Scores", "", *markdown_table(header, rows), "", notes, ""])


def update_card(scores: ScoreStore, name: str) -> None:
    """Brings the scores in a run's card up to date, once it is scored. All else in the card stays as it is.

    A card without the section's marks is left alone: the user has taken them out, or the first release wrote it.
    """
    layout = scores.workspace.layout
    path = layout.model_card(name)
    model = CheckpointRef(name)
    if not layout.evals(model).is_file() or not path.is_file() or not os.access(path.parent, os.W_OK):
        return
    card = path.read_bytes().decode(errors="surrogateescape")
    if (section := scores_section(card)) is None:
        return
    origin = scores.workspace.runs.began_from(name)
    assert origin, "Only a base began from nothing, and a base has no card."

    def stamped(text: str, *models: CheckpointRef) -> str:
        summaries = [summary.is_file() and file_digest(summary) for summary in map(layout.evals, models)]
        return f"<!-- {digest([summaries, text])} -->\n{text}"

    # Every scoring job comes here for every card, so one that is up to date must cost no look at the scores.
    is_up_to_date = section == stamped(section.partition("\n")[2], model, origin)
    if is_up_to_date or scores.why_unscored(model) or not scores.is_scored(model):
        return
    if not scores.why_unscored(origin) and scores.is_scored(origin):
        new_section = stamped(scores_text(scores, model, origin), model, origin)
    else:
        new_section = stamped(scores_text(scores, model, None), model)
    if new_section != section:
        write_bytes(path, with_scores_section(card, new_section).encode(errors="surrogateescape"))
