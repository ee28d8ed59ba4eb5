"""A recipe's models, lengths and budgets, scaled down."""

from dataclasses import dataclass

from megatron_ext.config import rope_config
from megatron_ext.config.architecture import Architecture
from midtrain_common.files import Json
from recipes.schema.recipe import Recipe
from recipes.schema.rope import Rope
from recipes.schema.stages import ExperimentStage, SoupStage, Stage, SweepStage, TrainStage
from recipes.schema.training import StageConfig

BASE_LENGTH, LONGEST = 128, 4096
HEAD_DIM = 16
SEQUENCES = 4
ARM_STEPS = 3
TRAIN = {
    "precision": "fp32",
    "backend": "torch",
    "parallel": {"tensor": 1, "pipeline": 1, "context": 1},
    "micro_batch": 1,
}


def resampled(factors: list[float]) -> list[float]:
    """One for each of the miniature's frequencies."""
    return [factors[at * len(factors) // (HEAD_DIM // 2)] for at in range(HEAD_DIM // 2)]


@dataclass(frozen=True)
class Scale:
    original_length: int
    """The base's, which becomes BASE_LENGTH."""
    steps: int
    """Of a training stage."""

    def length(self, tokens: int, least: int = BASE_LENGTH) -> int:
        return min(max(tokens * BASE_LENGTH // self.original_length, least), LONGEST)

    def model(self, real: Architecture) -> Json:
        """The same family, grouping of heads, pattern of layers, tying and RoPE."""
        ropes = {kind: dict(rope) for kind, rope in real.ropes.items()}
        for rope in ropes.values():
            rope |= {key: resampled(rope[key]) for key in rope.keys() & {"short_factor", "long_factor"}}
            rope |= (
                {rope_config.ORIGINAL: self.length(rope[rope_config.ORIGINAL])} if rope_config.ORIGINAL in rope else {}
            )
        layers = real.layer_types[-4:] if real.window else real.layer_types[-2:]
        sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": HEAD_DIM, "num_hidden_layers": len(layers)}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4 if real.kv_heads == real.heads else 2}
        window = {"sliding_window": self.length(real.window, 8), "layer_types": list(layers)} if real.window else {}
        own = {"model_type": real.family.model_type, "tie_word_embeddings": real.tied, "rms_norm_eps": real.norm_eps}
        return (
            own
            | sizes
            | window
            | rope_config.to_hf_config(ropes)
            | {"max_position_embeddings": self.length(real.max_length)}
        )

    def rope(self, rope: Rope) -> Json:
        given = rope.model_dump(exclude_unset=True)
        given |= {key: resampled(given[key]) for key in given.keys() & {"short_factor", "long_factor"}}
        given |= {"original_length": self.length(rope.original_length)} if rope.original_length else {}
        return given | ({"search": {"population": 4, "generations": 1, "samples": 1}} if rope.needs_search else {})

    def _budget(self, stage: StageConfig, saves_often: bool) -> Json:
        length, steps = self.length(stage.seq_len), self.steps if isinstance(stage, TrainStage) else ARM_STEPS
        batch = length * (SEQUENCES if length <= 4 * BASE_LENGTH else 2)
        lr = {"warmup": f"{min(stage.schedule.warmup_steps, 1)} steps"} | (
            {"cooldown": "1 step"} if stage.lr.decay == "wsd" else {}
        )
        changes = TRAIN | {"seq_len": length, "batch_tokens": batch, "tokens": steps * batch, "lr": lr, "wandb": None}
        if short := stage.short_context:
            changes["short_context"] = {"seq_len": min(self.length(short.seq_len, 16), length // 2)}
        if rope := getattr(stage, "rope", None):
            changes["rope"] = self.rope(rope)
        if isinstance(stage, TrainStage) and stage.gate:
            # It is measured as usual, and a model this small passes it.
            lenient = {"short_loss": 1000, "retrieval": 0}
            changes["gate"] = {key: lenient[key] for key in stage.gate.model_dump(exclude_none=True)}
        return changes | {"save_every": "1 step" if saves_often else "100%"}

    def stage(self, stage: Stage, recipe: Recipe, from_a_base: bool) -> Json:
        """What to merge into it."""
        if isinstance(stage, SoupStage | SweepStage):
            return {}
        changes = self._budget(stage, any(getattr(other, "last", None) for other in recipe.stages.values()))
        if isinstance(stage, ExperimentStage) and stage.fit_mix:
            changes["fit_mix"] = {"for_tokens": changes["tokens"]}
        # Random weights come without moments.
        return changes | ({"optimizer": {"state": "fresh"}} if from_a_base else {})
