"""What a command sends to the ranks for an RLVR probe. Importing it loads neither torch nor Megatron."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from data_prep.tokenization.tokenizer import TokenizerFile
from megatron_ext.job_specs import ObjectiveSpec
from recipes.schema.rlvr import Rlvr


@dataclass(frozen=True)
class RlvrSpec(ObjectiveSpec):
    objective_class: ClassVar[str] = "megatron_ext.rlvr.objective:PolicyObjective"

    design: Rlvr
    sampler_class: str
    """The `Sampler` that each rank makes, as `module:Class`."""
    tokenizer: TokenizerFile
    stop_ids: tuple[int, ...]
    """The tokens that end a turn, if the prompts are in a chat template."""
    figures: Path
    """The file for the run's summary."""
