"""The settings of a run whose batch is a number of examples, such as preference pairs."""

from typing import Any, Literal

from recipes.schema.stages import TrainStage


class ExampleTraining(TrainStage):
    """A run for which the data loader makes each document one sequence. Probes make these; no recipe names one.

    So `batch_sequences` counts examples, and `batch_tokens` and `tokens` are only those counts times `seq_len`.
    """

    packing: Literal["whole"] = "whole"  # type: ignore[assignment]

    @classmethod
    def of(cls, settings: TrainStage, batch_examples: int, steps: int) -> "ExampleTraining":
        batch_tokens = batch_examples * settings.seq_len
        sizes: dict[str, Any] = {"packing": "whole", "batch_tokens": batch_tokens, "tokens": steps * batch_tokens}
        return cls.model_construct(**dict(settings) | sizes)
