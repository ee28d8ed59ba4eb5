"""`proximity`: how close each source and mix is to each capability, and how much closer than the anchor is."""

from data_prep import proximity
from data_prep.loader.data_loader import DataLoader
from data_prep.shards.dataset import TokenizedDataset
from evals.measures.texts import Texts
from midtrain.console import activity, echo, show_table
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json
from recipes.expand.runs import TrainRun
from recipes.schema.evals import Capability


def target_pool(workspace: Workspace, capability: Capability) -> proximity.Pool:
    documents = []
    for texts in capability.loss:
        own = list(TokenizedDataset(workspace.shards(texts.source)).held_out()) if texts.source else None
        documents += Texts.read(texts, None, workspace.tokenizer).documents if own is None else own
    if not documents:
        raise MidtrainError("it has no text. Check data.holdout_tokens.")
    return proximity.as_pool(documents)


def stage_shares(workspace: Workspace) -> dict[str, dict[str, float]]:
    lineage, shares = Lineage(workspace), {}
    for step in workspace.steps.by_name.values():
        if isinstance(step, TrainRun) and not step.is_arm and step.stage not in shares:
            counts = DataLoader(lineage.feed_plan(step)).counts(step.settings.steps)
            shares[step.stage] = {
                name: float(count) for name, count in counts.items() if name in workspace.recipe.sources
            }
    return shares


def measure(workspace: Workspace) -> Json:
    recipe = workspace.recipe
    if not (capabilities := {name: one for name, one in recipe.evals.items() if one.loss}):
        raise MidtrainError("evals: proximity is to the texts under a capability's 'loss', and there are none.")
    corpora = {name: TokenizedDataset(workspace.shards(name)) for name in recipe.sources}
    pools = {name: proximity.source_pool(corpus) for name, corpus in corpora.items()}
    anchor = {name: corpora[name].tokens for name, source in recipe.sources.items() if source.role_as(name) == "anchor"}
    mixes = {"sources": {name: {name: 1.0} for name in pools}, "stages": stage_shares(workspace)}
    small, results = [name for name, pool in pools.items() if proximity.is_small(pool)], {}
    for name, capability in capabilities.items():
        with error_context(f"evals.{name}"), activity(f"{name}: sampling"):
            target = target_pool(workspace, capability)
            small += [f"evals.{name}"] * proximity.is_small(target)
            baseline = proximity.draws(pools, anchor, target) if anchor else None
            results[name] = {
                kind: {
                    label: proximity.summarize(proximity.draws(pools, mix, target), baseline)
                    for label, mix in own.items()
                }
                for kind, own in mixes.items()
            }
    return {"capabilities": results, "anchor": list(anchor), "small": small}


def show_proximity(found: Json) -> None:
    def interval(value: Json | None, sign: str = "") -> str:
        return f"{value['mean']:{sign}.3f} [{value['low']:{sign}.3f}, {value['high']:{sign}.3f}]" if value else ""

    for name, results in found["capabilities"].items():
        rows = [
            [kind[:-1], label, interval(one["proximity"]), interval(one["advantage"], "+")]
            + [f"{one[key]['mean']:.3f}" for key in proximity.COMPONENTS[1:]]
            for kind, own in results.items()
            for label, one in sorted(own.items(), key=lambda pair: -pair[1]["proximity"]["mean"])
        ]
        show_table(
            f"Proximity to {name}, with 95% intervals",
            ["", "", "proximity", "advantage", "cosine", "Jaccard", "JSD"],
            rows,
            2,
        )
    if not found["anchor"]:
        echo("Note: no source is an anchor, so there is no advantage. Give one `bucket: anchor` or `role: anchor`.")
    if found["small"]:
        size = proximity.PIECE * proximity.SAMPLE_PIECES
        echo(f"Note: {', '.join(found['small'])}: under the sample's {size:,} tokens, so the Jaccard is too low.")
