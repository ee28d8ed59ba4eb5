"""Scaling a recipe's models, sequence lengths and token budgets down for a rehearsal."""

from dataclasses import dataclass
from functools import singledispatchmethod

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.miniature import miniature_config, resample_factors
from midtrain_common.files import Json
from recipes.schema.dpo import DpoStage
from recipes.schema.experiments import GRADIENT_BATCHES
from recipes.schema.published import PublishedStage
from recipes.schema.rlvr import RlvrStage
from recipes.schema.rope import Rope
from recipes.schema.stages import BaseStage, ExperimentStage, ProbeStage, TrainStage
from recipes.schema.training import StageConfig

BASE_LENGTH = 128
"""The context length of the miniature base, in tokens."""
MAX_LENGTH = 4096
HEAD_DIM = 16
ARM_STEPS = 3
"""The optimizer steps of an experiment's arm or a probe."""
TRAIN_OVERRIDES: Json = {
    "precision": "fp32",
    "backend": "torch",
    "parallel": {"tensor": 1, "pipeline": 1, "virtual": 1, "layers": None, "context": 1, "expert": 1},
    "megatron": None,
    "micro_batch": 1,
    "wandb": None,
}


@dataclass(frozen=True)
class Scale:
    """The proportions of one rehearsal."""

    original_length: int
    """The real base's context length, which becomes BASE_LENGTH. All other lengths shrink by the same factor."""
    steps: int
    """The optimizer steps of a training stage."""
    rotary_dim: int = HEAD_DIM
    """How many of a head's elements RoPE rotates in the miniature base."""

    def length(self, tokens: int, least: int = BASE_LENGTH) -> int:
        """Returns the miniature's counterpart of a length in tokens, from `least` to MAX_LENGTH."""
        return min(max(tokens * BASE_LENGTH // self.original_length, least), MAX_LENGTH)

    def model(self, real: Architecture) -> Json:
        """Returns the config of a tiny model with the same family, grouping of heads, layer pattern, tying and RoPE."""
        return miniature_config(
            real,
            ffn_hidden_size=128,
            head_dim=HEAD_DIM,
            num_heads=4,
            num_kv_heads=4 if real.num_kv_heads == real.num_heads else 2,
            layer_types=real.layer_types[-4:] if real.sliding_window else real.layer_types[-2:],
            sliding_window=self.length(real.sliding_window or 0, least=8),
            scale_length=self.length,
        )

    @singledispatchmethod
    def stage_overrides(self, stage: BaseStage) -> Json:
        """Returns the keys to merge over a stage as it is written. Soups and sweeps have no size of their own."""
        return {}

    @stage_overrides.register
    def _train_overrides(self, stage: TrainStage) -> Json:
        overrides = self._size_overrides(stage, self.steps)
        if stage.rope:
            overrides["rope"] = self._rope(stage.rope)
        return overrides

    @stage_overrides.register
    def _published_overrides(self, stage: PublishedStage) -> Json:
        # The miniature bases have random weights, which come without Adam's moments.
        return self._size_overrides(stage, self.steps) | {"rewarmup": "1 step", "optimizer": {"state": "fresh"}}

    @stage_overrides.register
    def _experiment_overrides(self, stage: ExperimentStage) -> Json:
        overrides = self._size_overrides(stage, ARM_STEPS)
        if stage.rope:
            overrides["rope"] = self._rope(stage.rope)
        if stage.fit_mix:
            overrides["fit_mix"] = {"for_tokens": overrides["tokens"]}
        if stage.integration and stage.integration.gradient_sequences:
            overrides["integration"] = {"gradient_sequences": GRADIENT_BATCHES}
        return overrides

    @stage_overrides.register
    def _probe_overrides(self, stage: ProbeStage) -> Json:
        return self._size_overrides(stage, ARM_STEPS)

    @stage_overrides.register
    def _dpo_overrides(self, stage: DpoStage) -> Json:
        design = stage.dpo.model_dump(exclude_unset=True) | {"batch_pairs": 4, "pairs": 4 * ARM_STEPS}
        lr = {"warmup": "1 step"} | ({"cooldown": "1 step"} if stage.lr.decay == "wsd" else {})
        return TRAIN_OVERRIDES | {"seq_len": self.length(stage.seq_len), "tokens": None, "dpo": design, "lr": lr}

    @stage_overrides.register
    def _rlvr_overrides(self, stage: RlvrStage) -> Json:
        sizes = {"steps": ARM_STEPS, "prompts": 2, "samples": 2, "rounds": 2, "heldout_problems": 2, "k": 2}
        lengths = {"max_new_tokens": 8, "max_prompt_tokens": BASE_LENGTH - 8}
        return TRAIN_OVERRIDES | {
            "seq_len": BASE_LENGTH,
            "lr": self._size_overrides(stage, ARM_STEPS)["lr"],
            "rlvr": {"data": stage.rlvr.data, "sampler": None, **sizes, **lengths},
        }

    def _size_overrides(self, stage: StageConfig, steps: int) -> Json:
        """Returns the lengths, batch and schedule with which the stage takes `steps` small steps on one rank."""
        seq_len = self.length(stage.seq_len)
        batch_sequences = 4 if seq_len <= 4 * BASE_LENGTH else 2
        batch_tokens = seq_len * batch_sequences
        lr = {"warmup": f"{min(stage.schedule.warmup_steps, 1)} steps"}
        if stage.lr.decay == "wsd":
            lr["cooldown"] = "1 step"
        overrides = TRAIN_OVERRIDES | {
            "seq_len": seq_len,
            "batch_tokens": batch_tokens,
            "tokens": steps * batch_tokens,
            "lr": lr,
        }
        if stage.short_context:
            short_seq_len = min(self.length(stage.short_context.seq_len, least=16), seq_len // 2)
            overrides["short_context"] = {"seq_len": short_seq_len}
        return overrides

    def _rope(self, rope: Rope) -> Json:
        settings = rope.model_dump(exclude_unset=True)
        for key in settings.keys() & {"short_factor", "long_factor"}:
            if settings[key]:
                settings[key] = resample_factors(settings[key], self.rotary_dim)
        if rope.original_length:
            settings["original_length"] = self.length(rope.original_length)
        if rope.needs_search:
            settings["search"] = {"population": 4, "generations": 1, "samples": 1}
        return settings
