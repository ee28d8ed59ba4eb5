"""`MoeSpec`: what the mixture-of-experts families share. Every layer's MLP is a router and SwiGLU experts."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from megatron_ext.config.families.base import LayerParam, ModelSpec, ReferenceLayer
from megatron_ext.config.rope_config import RopeByLayerType
from megatron_ext.config.sizes import ExpertSizes, ModelSizes, RouterLosses
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.training import RouterSettings, RuntimeConfig

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ext.config.architecture import Architecture

EXPERTS_ALIAS = "num_local_experts"
"""What transformers 5 may call `num_experts`. transformers 4 passes over it, and assumes its default."""
MINIATURE_EXPERTS = 8


class MoeSpec(ModelSpec):
    """A pre-norm layer whose router takes a softmax over all experts, picks the likeliest, and drops no token."""

    inert_fields = (*ModelSpec.inert_fields, "output_router_logits", "router_aux_loss_coef", EXPERTS_ALIAS)
    expert_size_field: ClassVar[str]
    """The config's field for one expert's feed-forward size."""

    def check_config(self, config: Json) -> None:
        super().check_config(config)
        config = with_one_name_for_experts(config)
        for key in ("num_experts", "num_experts_per_tok", self.expert_size_field):
            if not isinstance(config[key], int) or config[key] < 1:
                raise MidtrainError(f"the config needs {key}, a whole number above zero.")
        if config["num_experts_per_tok"] > config["num_experts"]:
            raise MidtrainError("num_experts_per_tok must not be above num_experts.")
        if config["num_experts_per_tok"] == 1 and config["norm_topk_prob"]:
            raise MidtrainError("with norm_topk_prob, a token's only expert has a weight of 1, so no router learns.")

    def read_family_fields(self, config: Json) -> Json:
        return super().read_family_fields(with_one_name_for_experts(config))

    def write_config(self, config: Json, ropes: RopeByLayerType) -> Json:
        written = with_one_name_for_experts(super().write_config(config, ropes))
        # With this on, transformers adds its balance loss to the `loss` that it returns, and so to perplexities.
        return written | {"output_router_logits": False}

    def expert_sizes(self, sizes: ModelSizes) -> ExpertSizes:
        fields = sizes.family_fields
        return ExpertSizes(
            num_experts=fields["num_experts"],
            top_k=fields["num_experts_per_tok"],
            ffn_hidden_size=fields.get(self.expert_size_field, sizes.ffn_hidden_size),
            renormalizes=fields["norm_topk_prob"],
        )

    def router_losses(self, sizes: ModelSizes, config: Json) -> RouterLosses:
        """Returns the auxiliary losses that the base was trained with, given its config as it was published."""
        raise NotImplementedError

    def miniature_fields(self, real: ModelSizes, config: Json) -> Json:
        return {
            "num_experts": MINIATURE_EXPERTS,
            "num_experts_per_tok": 2,
            self.expert_size_field: config["intermediate_size"],
        }

    def mlp_params(self, sizes: ModelSizes) -> list[LayerParam]:
        experts = self.expert_sizes(sizes)
        fc1_shapes = {}
        fc2_shapes = {}
        for expert in range(experts.num_experts):
            for module in ("gate_proj", "up_proj"):
                fc1_shapes[f"mlp.experts.{expert}.{module}.weight"] = (experts.ffn_hidden_size, sizes.hidden_size)
            fc2_shapes[f"mlp.experts.{expert}.down_proj.weight"] = (sizes.hidden_size, experts.ffn_hidden_size)
        return [
            LayerParam("mlp.router.weight", {"mlp.gate.weight": (experts.num_experts, sizes.hidden_size)}),
            LayerParam("mlp.experts.experts.linear_fc1.weight", fc1_shapes, num_experts=experts.num_experts),
            LayerParam("mlp.experts.experts.linear_fc2.weight", fc2_shapes, num_experts=experts.num_experts),
        ]

    def norm_params(self, sizes: ModelSizes) -> list[LayerParam]:
        shape = (sizes.hidden_size,)
        return [
            LayerParam("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": shape}),
            LayerParam("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": shape}),
        ]

    def transformer_config(self, sizes: ModelSizes) -> dict[str, Any]:
        experts = self.expert_sizes(sizes)
        return super().transformer_config(sizes) | {
            "num_moe_experts": experts.num_experts,
            "moe_ffn_hidden_size": experts.ffn_hidden_size,
            "moe_router_topk": experts.top_k,
            # A softmax over the chosen logits alone is the renormalized one.
            "moe_router_pre_softmax": not experts.renormalizes,
            # Megatron's own losses depend on the micro-batch and the layout, so `model/routing.py` attaches them.
            "moe_router_load_balancing_type": "none",
            # One pass for SwiGLU and the router's weights, which keeps only their inputs for the backward pass.
            "bias_activation_fusion": True,
        }

    def reference_layer(self, layer: ReferenceLayer, hidden: "Tensor") -> "Tensor":
        hidden = hidden + self.reference_attention(layer, layer.rms_norm(hidden, "input_layernorm"))
        return hidden + layer.mixture_of_experts(layer.rms_norm(hidden, "post_attention_layernorm"))


def published_balance_coefficient(config: Json, default: float) -> float:
    """Returns a config's `router_aux_loss_coef`, or `default` for none or 0. Each family says what it weights."""
    coefficient = config.get("router_aux_loss_coef")
    # A 0, as in Qwen3-Coder's configs, is no account of the pretraining, and would leave the routers free to collapse.
    if coefficient in (None, 0):
        return default
    if not isinstance(coefficient, int | float) or not 0 <= coefficient < math.inf:
        raise MidtrainError(f"the config's router_aux_loss_coef must be a number from 0 up, and is {coefficient!r}.")
    return coefficient


def router_losses(architecture: "Architecture", settings: RouterSettings) -> RouterLosses | None:
    """Returns the auxiliary losses that a stage trains with, or None for a dense model."""
    stated = settings.model_dump(exclude_none=True)
    if isinstance(architecture.spec, MoeSpec):
        return replace(architecture.spec.router_losses(architecture, architecture.config), **stated)
    if stated:
        raise MidtrainError(f"router is set, and this {architecture.spec.model_type} model has no experts.")
    return None


def check_expert_runtime(architecture: "Architecture", runtime: RuntimeConfig) -> None:
    """Refuses a layout or a precision that does not go with the model's experts, or with its having none."""
    layout = runtime.parallel
    if not (experts := architecture.experts):
        if layout.expert > 1:
            family = architecture.spec.model_type
            raise MidtrainError(f"parallel.expert is {layout.expert}, and this {family} model has no experts.")
        return
    if experts.num_experts % layout.expert:
        raise MidtrainError(
            f"parallel.expert ({layout.expert}) does not divide the model's experts ({experts.num_experts})."
        )
    if layout.tensor > 1 and not layout.sequence:
        raise MidtrainError(
            "a mixture of experts needs parallel.sequence with parallel.tensor, so that each token is routed once."
        )
    if runtime.precision == "fp8":
        raise MidtrainError("experts do not run in fp8. Set precision to bf16.")


def with_one_name_for_experts(config: Json) -> Json:
    """Returns the config with its number of experts under `num_experts`, which every release of transformers reads."""
    renamed = dict(config)
    if (num_experts := renamed.pop(EXPERTS_ALIAS, None)) is not None:
        renamed["num_experts"] = num_experts
    return renamed
