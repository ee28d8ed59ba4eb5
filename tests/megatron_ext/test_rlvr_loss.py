"""RLVR's loss and gradients against TRL's GRPOTrainer, which scores the same responses with its own code."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from megatron_ext.checkpoint.identify import open_checkpoint
from recipes.schema.training import RuntimeConfig
from tests.support.corpus import EOD
from tests.support.models import load
from tests.support.shared import TESTS

TRL = Path(os.environ.get("MIDTRAIN_READERS", TESTS.parent / ".readers")) / "trl"
REWARDS = [[1, 0, 0, 0], [1, 1, 0, 1], [0.25, 2, -1, 0.5]]
MAX_NEW_TOKENS = 12


def made_up_groups(model):
    """Prompts with responses of many lengths, some cut off. The sampler's probabilities are well off the model's."""
    rng = np.random.default_rng(0)
    groups = []
    for prompt_length, rewards in zip([3, 20, 9], REWARDS, strict=True):
        prompt = rng.integers(1000, size=prompt_length)
        samples = []
        for length in [1, MAX_NEW_TOKENS, *rng.integers(2, MAX_NEW_TOKENS, size=2)]:
            is_truncated = length == MAX_NEW_TOKENS
            tokens = [*rng.integers(1000, size=length - 1).tolist(), 7 if is_truncated else EOD]
            log_probs = token_log_probs(model, prompt, tokens) + rng.normal(0, 0.7, length)
            samples.append((tokens, log_probs.tolist(), is_truncated))
        groups.append((prompt, samples, rewards))
    return groups


@torch.no_grad()
def token_log_probs(model, prompt, tokens):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].numpy()


def trl_updates(folder, second_folder, groups):
    """Returns the loss and the gradients of two iterations on one batch, and the metrics that TRL logs for them."""
    rollouts = {
        "prompt_ids": [prompt.tolist() for prompt, samples, _ in groups for _ in samples],
        "completion_ids": [tokens for _, samples, _ in groups for tokens, _, _ in samples],
        "logprobs": [log_probs for _, samples, _ in groups for _, log_probs, _ in samples],
    }
    inputs = [{"prompt": "w1"} for _ in rollouts["prompt_ids"]]
    with mock.patch.object(sys, "path", [*sys.path, str(TRL)]):
        import datasets
        import trl

        assert trl.__version__ == "1.21.0"
        config = trl.GRPOConfig(
            output_dir=second_folder / "trl",
            loss_type="dapo",
            scale_rewards="none",
            beta=0,
            epsilon=0.2,
            epsilon_high=0.272,
            vllm_importance_sampling_mode="token_truncate",
            vllm_importance_sampling_clip_max=2,
            num_generations=4,
            num_iterations=2,
            per_device_train_batch_size=len(inputs),
            max_completion_length=MAX_NEW_TOKENS,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to=[],
        )
        with pytest.warns(UserWarning, match="rollout_func"):
            trainer = trl.GRPOTrainer(
                load(folder),
                reward_funcs=lambda **_: [float(reward) for rewards in REWARDS for reward in rewards],
                args=config,
                train_dataset=datasets.Dataset.from_list(inputs),
                processing_class=transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|pad|>"),
                rollout_func=lambda *_: rollouts,
            )
    # TRL corrects for the sampler only with vLLM. The responses are given, so none is needed.
    trainer.use_vllm = True
    trainer.vllm_generation = mock.Mock()
    trainer._last_loaded_step = 0
    trainer.current_gradient_accumulation_steps = 1
    model = trainer.model.train()
    batch = trainer._generate_and_score_completions(inputs)
    updates = []
    for _ in range(2):
        model.zero_grad()
        loss = trainer.compute_loss(model, batch)
        loss.backward()
        updates.append((loss.item(), {name: param.grad.numpy() for name, param in model.named_parameters()}))
        model.load_state_dict(load(second_folder).state_dict())
    return updates, trainer._metrics["train"]


@pytest.fixture(scope="module")
def case(awkward, tmp_path_factory):
    folder = awkward["olmo3"]
    model = load(folder)
    groups = made_up_groups(model)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.015)
    model.save_pretrained(second_folder := tmp_path_factory.mktemp("updated"))
    # In a process of its own, since TRL patches transformers.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return folder, second_folder, groups, *process.submit(trl_updates, folder, second_folder, groups).result()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {"micro_batch": 2}), (2, {}), (2, {"parallel": {"tensor": 2}})], ids=str
)
def test_loss_and_gradients_match_trl(pools, case, ranks, settings):
    folder, second_folder, groups, expected, trl_metrics = case
    # The batch reaches the cap, and in the second update both ends of the clip.
    assert trl_metrics["sampling/raw_importance_sampling_ratio/max"][0] > 2
    assert min(trl_metrics["clip_ratio/low_mean"][1], trl_metrics["clip_ratio/high_mean"][1]) > 0.05

    checkpoint = open_checkpoint(folder)
    runtime = RuntimeConfig(precision="fp32", **settings)
    arguments = (checkpoint, runtime, groups, open_checkpoint(second_folder), [grads for _, grads in expected])
    updates, metrics = pools[ranks].call("rlvr_side:two_updates", *arguments)
    for (loss, grads), (expected_loss, _) in zip(updates, expected, strict=True):
        assert loss == pytest.approx(expected_loss, rel=1e-4)
        assert sum(len(grad) for _, _, grad in grads) >= checkpoint.architecture.parameters
        errors = {name: np.linalg.norm(actual - grad) / np.linalg.norm(grad) for name, actual, grad in grads}
        print(f"Loss off by {abs(loss / expected_loss - 1):.1e}, and a gradient by {max(errors.values()):.1e}.")
        for name, actual, grad in grads:
            assert np.linalg.norm(actual - grad) < 1e-4 * np.linalg.norm(grad), name
    assert metrics["probe"]["clipped"] == pytest.approx(np.mean(trl_metrics["clip_ratio/region_mean"]))
