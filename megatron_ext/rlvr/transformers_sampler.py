"""Sampling through transformers' model and key-value cache.

It does not use `generate`, which draws a whole batch from one generator: a response would then depend on the others.
"""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.checkpoint.formats.hf_convolutions import rows_in_files
from megatron_ext.checkpoint.formats.hf_names import has_fused_experts, stored_mappings, stored_shapes
from megatron_ext.checkpoint.formats.megatron_names import RowRange
from megatron_ext.checkpoint.reader import runs_within
from megatron_ext.config.architecture import HEAD
from megatron_ext.config.serving import served_config
from megatron_ext.model.parallel import current_device
from megatron_ext.rlvr.sampler import Request, Sample, Sampler, SamplerSetup
from midtrain_common.errors import MidtrainError


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the token at each quantile, and its log-probability. `logits` is [rows, vocab], and the others [rows]."""
    log_probs = logits.double().log_softmax(-1)
    cumulative = log_probs.exp().cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]


class TransformersSampler(Sampler):
    """The model as transformers would load it from an export."""

    def __init__(self, setup: SamplerSetup) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__(setup)
        architecture = setup.architecture
        config = AutoConfig.for_model(**served_config(architecture))
        # The default, a grouped product, refuses some sizes.
        options = {"experts_implementation": "eager"} if architecture.experts else {}
        with current_device():
            self.model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype, **options).eval()
        self.parameters = dict(self.model.requires_grad_(False).named_parameters())
        if HEAD in self.parameters:
            self.parameters[architecture.spec.stored_name(HEAD)] = self.parameters.pop(HEAD)
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        is_fused = has_fused_experts(self.shapes)
        self.exported_shapes = stored_shapes(architecture, is_fused)
        mappings = stored_mappings(architecture, is_fused)
        self.mapping_by_name = {part.name: mapping for mapping in mappings for part in mapping.parts}

    def load(self, weights: Iterable[tuple[RowRange, Tensor]]) -> None:
        for name, parameter in self.parameters.items():
            # An element that no row reaches would show in the first logits.
            parameter.data = parameter.new_full(self.shapes[name], torch.nan)
        for rows, values in weights:
            mapping = self.mapping_by_name[rows.name]
            places = [
                place
                for run in runs_within(mapping, rows)
                for place in rows_in_files(RowRange(mapping.key, *run), self.exported_shapes, self.shapes)
            ]
            for place, piece in zip(places, values.split([place.count for place in places]), strict=True):
                parameter_rows = self.parameters[place.name].view(-1, *mapping.row_shape)
                parameter_rows[place.start : place.start + place.count] = piece

    def release(self) -> None:
        for parameter in self.parameters.values():
            parameter.data = parameter.new_empty(0)

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        batch_size = self.setup.design.sampler.batch_size
        wanted = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        samples: list[list[Sample]] = [[] for _ in requests]
        for batch in batched(wanted, batch_size):
            indices, seeds = zip(*batch, strict=True)
            prompts = [request.prompt for request in requests[indices[0] : indices[-1] + 1]]
            try:
                sampled = self._sample_batch(prompts, [index - indices[0] for index in indices], seeds)
            except torch.OutOfMemoryError:
                raise MidtrainError(
                    f"{batch_size} responses do not fit beside the model. Lower rlvr.sampler.batch_size."
                ) from None
            for index, sample in zip(indices, sampled, strict=True):
                samples[index].append(sample)
        return samples

    def _next_logits(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Reads `tokens`, [rows, new]. `mask` is 0 on the left padding, [rows, cached + new]."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self.model(
            tokens, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        return output.logits[:, -1], output.cache

    @torch.no_grad()
    def _sample_batch(self, prompts: list[list[int]], prompt_of_row: list[int], seeds: Sequence[int]) -> list[Sample]:
        """Reads each prompt once, however many responses it gets. A response that has ended leaves the batch."""
        device = current_device()
        max_new_tokens = self.setup.design.max_new_tokens
        longest = max(map(len, prompts))
        padded = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        logits, cache = self._next_logits(padded, mask, None)
        selected = torch.tensor(prompt_of_row, device=device)
        cache.reorder_cache(selected)
        logits = logits[selected]
        mask = mask[selected]

        uniforms = np.array([np.random.default_rng(seed).random(max_new_tokens) for seed in seeds])
        tokens: list[list[int]] = [[] for _ in seeds]
        log_probs: list[list[float]] = [[] for _ in seeds]
        active = list(range(len(seeds)))
        for position in range(max_new_tokens):
            drawn, drawn_log_probs = draw(logits, torch.from_numpy(uniforms[active, position]).to(device))
            for row, token, log_prob in zip(active, drawn.tolist(), drawn_log_probs.tolist(), strict=True):
                tokens[row].append(token)
                log_probs[row].append(log_prob)
            going_on = [index for index, row in enumerate(active) if not self.setup.stops.have_ended(tokens[row])]
            active = [active[index] for index in going_on]
            if not active or position == max_new_tokens - 1:
                break
            if len(going_on) < len(drawn):
                selected = torch.tensor(going_on, device=device)
                cache.reorder_cache(selected)
                drawn = drawn[selected]
                mask = mask[selected]
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
            logits, cache = self._next_logits(drawn[:, None], mask, cache)
        return [Sample(tokens[row], log_probs[row], is_truncated=row in active) for row in range(len(seeds))]
