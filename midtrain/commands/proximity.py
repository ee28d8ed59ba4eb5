"""`midtrain proximity`: how close each source and mix is to each capability, and how much closer than the anchor."""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from data_prep import proximity
from data_prep.loader.data_loader import DataLoader
from data_prep.shards.dataset import TokenizedDataset
from evals.measures.texts import Texts
from midtrain.console import activity, echo, show_table
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json
from recipes.schema.evals import Capability

SourceWeights = Mapping[str, float]
"""The weight of each source in a mix, by name. They need not sum to one."""


class CapabilityProximity(TypedDict):
    """The proximity to one capability of each source and of each stage's mix, by name."""

    sources: dict[str, Json]
    stages: dict[str, Json]


class ProximityReport(TypedDict):
    """The command's result, as `--json` prints it."""

    capabilities: dict[str, CapabilityProximity]
    anchor: list[str]
    """The sources that a mix's advantage is measured against."""
    small: list[str]
    """The sources and capabilities that have fewer tokens than one sample."""


def target_pool(workspace: Workspace, capability: Capability) -> proximity.Pool:
    """Returns the tokens of the texts under the capability's `loss`."""
    documents: list[np.ndarray] = []
    for loss_set in capability.loss:
        if loss_set.source:
            documents += TokenizedDataset(workspace.shards(loss_set.source)).held_out()
        else:
            documents += Texts.read(loss_set, None, workspace.tokenizer).documents
    if not documents:
        raise MidtrainError("it has no text. Check data.holdout_tokens.")
    return proximity.as_pool(documents)


def stage_mixes(workspace: Workspace) -> dict[str, SourceWeights]:
    """Returns how much each training stage reads of each source over its whole length. Experiments are left out."""
    lineage = Lineage(workspace)
    mixes: dict[str, SourceWeights] = {}
    for run in workspace.runs.training.values():
        if not run.is_arm and run.stage not in mixes:
            counts = DataLoader(lineage.loader_config(run)).counts(run.settings.steps)
            mixes[run.stage] = {
                name: float(count) for name, count in counts.items() if name in workspace.recipe.sources
            }
    return mixes


def compare_mixes(
    mixes: Mapping[str, SourceWeights],
    anchor_draws: np.ndarray | None,
    pools: Mapping[str, proximity.Pool],
    target: proximity.Pool,
) -> dict[str, Json]:
    """Returns each mix's proximity to `target`, and its advantage over the anchor if there is one."""
    return {name: proximity.summarize(proximity.draws(pools, mix, target), anchor_draws) for name, mix in mixes.items()}


def measure_proximity(workspace: Workspace) -> ProximityReport:
    recipe = workspace.recipe
    capabilities = {name: capability for name, capability in recipe.evals.items() if capability.loss}
    if not capabilities:
        raise MidtrainError("evals: proximity is to the texts under a capability's 'loss', and there are none.")
    datasets = {name: TokenizedDataset(workspace.shards(name)) for name in recipe.sources}
    pools = {name: proximity.source_pool(dataset) for name, dataset in datasets.items()}
    anchor = {
        name: datasets[name].tokens for name, source in recipe.sources.items() if source.role_as(name) == "anchor"
    }
    single_sources = {name: {name: 1.0} for name in pools}
    stages = stage_mixes(workspace)
    small = [name for name, pool in pools.items() if proximity.is_small(pool)]
    results = {}
    for name, capability in capabilities.items():
        with error_context(f"evals.{name}"), activity(f"{name}: sampling"):
            target = target_pool(workspace, capability)
            if proximity.is_small(target):
                small.append(f"evals.{name}")
            anchor_draws = proximity.draws(pools, anchor, target) if anchor else None
            results[name] = CapabilityProximity(
                sources=compare_mixes(single_sources, anchor_draws, pools, target),
                stages=compare_mixes(stages, anchor_draws, pools, target),
            )
    return ProximityReport(capabilities=results, anchor=list(anchor), small=small)


def format_interval(estimate: Json | None, sign: str = "") -> str:
    """Returns `mean [low, high]`. `sign` is `+` to print the sign of positive numbers too."""
    if not estimate:
        return ""
    return f"{estimate['mean']:{sign}.3f} [{estimate['low']:{sign}.3f}, {estimate['high']:{sign}.3f}]"


def table_rows(kind: str, summaries: dict[str, Json]) -> list[list[str]]:
    """Returns a row for each source or stage, the closest first."""
    rows = []
    for name, summary in sorted(summaries.items(), key=lambda item: -item[1]["proximity"]["mean"]):
        intervals = [format_interval(summary["proximity"]), format_interval(summary["advantage"], "+")]
        components = [f"{summary[key]['mean']:.3f}" for key in ("cosine", "jaccard", "jsd")]
        rows.append([kind, name, *intervals, *components])
    return rows


def show_proximity(report: ProximityReport) -> None:
    header = ["", "", "proximity", "advantage", "cosine", "Jaccard", "JSD"]
    for name, result in report["capabilities"].items():
        rows = table_rows("source", result["sources"]) + table_rows("stage", result["stages"])
        show_table(f"Proximity to {name}, with 95% intervals", header, rows, text_columns=2)
    if not report["anchor"]:
        echo("Note: no source is an anchor, so there is no advantage. Give one `bucket: anchor` or `role: anchor`.")
    if report["small"]:
        size = proximity.PIECE * proximity.SAMPLE_PIECES
        echo(f"Note: {', '.join(report['small'])}: under the sample's {size:,} tokens, so the Jaccard is too low.")
