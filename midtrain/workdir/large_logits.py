"""The settings that have no safe default for a base whose logits may all be large, as Pythia's are."""

from collections.abc import Iterable

from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError

SAFE_VALUES = {"precision": "fp32", "z_loss": "0"}
HARMS = {
    "precision": "bf16 rounds away the differences between them, which adds 0.5 to 2 nats to the loss",
    "z_loss": "the default z-loss is then larger than the loss itself",
}


def require_stated_settings(workspace: Workspace, bases: Iterable[str], trains: bool) -> None:
    """Refuses to score or train such a base under the default `precision`, or to train it under the default z-loss."""
    recipe = workspace.recipe
    stated = recipe.written.get("train") or {}
    unstated = [key for key in SAFE_VALUES if key not in stated and (trains or key != "z_loss")]
    for name in bases:
        # Random weights start with small logits, and z-loss keeps them so.
        if not unstated or not recipe.all_bases.get(name) or not recipe.all_bases[name].path:
            continue
        spec = workspace.base_named(name).architecture.spec
        if spec.may_have_large_logits:
            raise MidtrainError(
                f"train: state {' and '.join(unstated)} for a {spec.model_type} model. The small Pythias have logits "
                f"near 1,000: {'; '.join(HARMS[key] for key in unstated)}. "
                f"Safe: {', '.join(f'{key}: {SAFE_VALUES[key]}' for key in unstated)}."
            )
