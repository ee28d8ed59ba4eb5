"""What a command tells the ranks of a DPO probe. Importing it loads neither torch nor Megatron."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from megatron_ext.job_specs import ObjectiveSpec


@dataclass(frozen=True)
class DpoSpec(ObjectiveSpec):
    objective_class: ClassVar[str] = "megatron_ext.training.dpo:Dpo"
    beta: float
    figures: Path
    """The file that gets the held-out accuracy and margin."""
