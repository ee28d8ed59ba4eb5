"""The models and batches that steps are timed on."""

from dataclasses import dataclass, replace

from benchmarks.models import OLMO2_1B, OLMO3_7B, OLMO_HYBRID_7B, OLMOE_1B_7B


@dataclass(frozen=True)
class Work:
    """One step: a model's Hugging Face config, and a batch of `sequences` of the kind `documents`."""

    model: dict
    seq_len: int
    micro_batch: int
    sequences: int
    documents: str = "whole"

    @property
    def config(self) -> dict:
        return self.model | {"max_position_embeddings": self.seq_len}

    def miniature(self) -> "Work":
        sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        where_present = {"sliding_window": 16, "num_experts": 4, "num_experts_per_tok": 2}
        sizes |= {key: value for key, value in where_present.items() if key in self.model}
        return replace(
            self, model=self.model | sizes | {"num_hidden_layers": 4}, seq_len=64, micro_batch=1, sequences=2
        )


WORKS = {
    "olmo2": Work(OLMO2_1B, 4096, 4, 16),
    "olmo2-web": Work(OLMO2_1B, 4096, 4, 16, "web"),
    "olmo3": Work(OLMO3_7B | {"num_hidden_layers": 8}, 8192, 1, 8),
    # One of 8 context-parallel ranks does an eighth of a sequence's FLOPs. So does this eighth of the layers and of the
    # vocabulary, on a whole sequence. It leaves out the ranks' communication.
    "olmo3-64k": Work(OLMO3_7B | {"num_hidden_layers": 4, "vocab_size": 12_544}, 65_536, 1, 6, "longmino"),
    "experts": Work(OLMOE_1B_7B | {"num_hidden_layers": 4}, 4096, 2, 16),
    "hybrid": Work(OLMO_HYBRID_7B | {"num_hidden_layers": 4}, 8192, 1, 8),
}


def work_named(name: str, is_miniature: bool) -> Work:
    return WORKS[name].miniature() if is_miniature else WORKS[name]
