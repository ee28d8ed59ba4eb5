"""OLMo 3."""

from megatron_ext.config import rope_config
from megatron_ext.config.families.base import layer_types_of
from megatron_ext.config.families.olmo2 import Olmo2
from megatron_ext.config.rope_config import RopeByLayerType
from megatron_ext.config.sizes import FULL_ATTENTION, SLIDING_ATTENTION
from midtrain_common.files import Json

FULL_ATTENTION_EVERY = 4


class Olmo3(Olmo2):
    """OLMo 2 with sliding-window attention in three layers of four. Full and sliding layers each have their RoPE."""

    model_type = "olmo3"
    hf_class = "Olmo3ForCausalLM"
    config_defaults = {**Olmo2.config_defaults, "rope_theta": 500_000.0, "sliding_window": 4096}

    def read_layer_types(self, config: Json) -> tuple[str, ...]:
        layer_numbers = range(1, config["num_hidden_layers"] + 1)
        default = [
            FULL_ATTENTION if number % FULL_ATTENTION_EVERY == 0 else SLIDING_ATTENTION for number in layer_numbers
        ]
        return layer_types_of(config, default, allowed={FULL_ATTENTION, SLIDING_ATTENTION})

    def read_sliding_window(self, config: Json) -> int:
        return config["sliding_window"]

    def read_ropes(self, config: Json) -> RopeByLayerType:
        return rope_config.read_rope_by_layer_type(config)


SPEC = Olmo3()
