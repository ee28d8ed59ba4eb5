"""Tiny models on which ten steps magnify fp32's rounding to well over 1e-4, so that no two curves agree that closely.

Each step is held against float64 instead, and midtrain must be about as close to it as the reference is in fp32.
With `-s`, the tests print the figures of docs/results.md.
"""

from collections import defaultdict
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import pytest
import torch
from transformers.models.olmo_hybrid import modeling_olmo_hybrid

from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.ops.delta_rule import gated_delta_rule
from recipes.schema.rope import Rope
from tests.megatron_ext.test_dense_families import MODELS as DENSE_MODELS
from tests.megatron_ext.test_hybrid import PACKED
from tests.support.float64 import InFloat64, errors_by_step, plain_grad_norms, recorded_run
from tests.support.hybrid import resume_olmo_core_run, save_sensitive_hybrid, unpack_olmo_core_run
from tests.support.models import load, logits_alone, save_awkward
from tests.support.project import Project

pytestmark = pytest.mark.exhaustive
MODELS = ["hybrid", "hybrid with keys of 6", "olmo-core with_rope", "olmo-core without_rope", "phi3"]
RATES = [1e-3 * (1 - step / 10) for step in range(1, 11)]
FP32_EPS = torch.finfo(torch.float32).eps
ALLOWED_RATIOS = {np.median: 3, np.max: 10}
"""Of midtrain's error to the reference's, over steps, tokens or seeds. The worst is one draw from a long tail."""


class Run:
    """Ten steps of midtrain on one of `MODELS`, and what transformers needs to repeat them."""

    def __init__(self, folder, pools, name, fault=None):
        self.hf_folder = folder / "hf"
        project = Project(folder / "project", self.hf_folder, pools)
        if name.startswith("olmo-core"):
            self.z_loss_coeff = 1e-5
            olmo_core_run = unpack_olmo_core_run(folder / "olmo-core", "sensitive")
            expected = resume_olmo_core_run(project, olmo_core_run, name.split()[1])
            reader = open_reader(open_checkpoint(olmo_core_run / "step8"))
            if name.endswith("without_rope"):
                reader.architecture = reader.architecture.with_rope(Rope(type="none"), 96)
            export(reader, self.hf_folder, "fp32", None, {})
            self.steps = recorded_run(project, self.hf_folder, fault)
            self.batches = [expected["input_ids"]] * 10
            self.other_grad_norms = {"OLMo-core": [row["grad_norm"] for row in expected[name.split()[1]]]}
        else:
            self.z_loss_coeff = 1e-2
            save_base(self.hf_folder, name)
            train = {"z_loss": self.z_loss_coeff, "micro_batch": 2 if name == "phi3" else 4}
            project.change(train=train, stages={"anneal": {"tokens": 1280}})
            self.steps = recorded_run(project, self.hf_folder, fault)
            self.batches = [project.pieces(step) for step in range(1, 11)]
            self.other_grad_norms = {}

    def errors(self):
        return errors_by_step(self.hf_folder, self.steps, self.batches, RATES, self.z_loss_coeff)

    def plain_grad_norms(self, dtype, nudge=0.0):
        model = load(self.hf_folder, dtype)
        return plain_grad_norms(model, self.steps[0], self.batches, RATES, self.z_loss_coeff, nudge)


def save_base(folder, name):
    if name == "phi3":
        fields = DENSE_MODELS["phi3"][1] | {"hidden_size": 128, "num_attention_heads": 8}
        save_awkward(folder, "phi3", max_position_embeddings=64, **fields)
    elif name == "hybrid":
        save_sensitive_hybrid(folder)
    elif name == "hybrid with keys of 6":
        save_sensitive_hybrid(folder, linear_key_head_dim=6, linear_value_head_dim=10)
    else:
        save_extreme_hybrid(folder)


def save_extreme_hybrid(folder):
    """It shows what the others cannot: a tenth more on the epsilon of queries and keys, and softplus's threshold."""
    model = load(save_sensitive_hybrid(folder))
    with torch.no_grad():
        for layer in model.model.layers[:3]:
            delta_net = layer.linear_attn
            # Queries and keys so short that the epsilon counts.
            delta_net.q_proj.weight.mul_(0.1)
            delta_net.k_proj.weight.mul_(0.1)
            delta_net.conv1d.weight[: 2 * delta_net.key_dim].mul_(0.1)
            # The fourth head's decay underflows. The later ones forget slowly, on both sides of softplus's threshold.
            delta_net.dt_bias.copy_(torch.linspace(-20, 25, 8))
            delta_net.A_log.copy_(torch.tensor([1, 1, 1, 5, -4, -4, -4, -4]))
    model.save_pretrained(folder)


def excesses(ours, theirs):
    """Returns what is less accurate than is allowed. The reference is never credited with less than fp32's epsilon."""
    found = set()
    for statistic, allowed in ALLOWED_RATIOS.items():
        ratios = {key: statistic(ours[key]) / max(statistic(theirs[key]), FP32_EPS) for key in ours}
        worst = max(ratios, key=ratios.get)
        print(f"{statistic.__name__} error: at most {ratios[worst]:.2f} times the reference's ({worst})")
        found |= {key for key, ratio in ratios.items() if not ratio <= allowed}
    return found


@pytest.fixture(scope="module")
def run_of(tmp_path_factory, pools):
    return cache(lambda name: Run(tmp_path_factory.mktemp("sensitive"), pools, name))


@pytest.mark.parametrize("name", [*MODELS, "extreme hybrid"])
def test_each_step_is_about_as_close_to_float64_as_the_reference_is(run_of, name):
    run = run_of(name)
    ours, theirs = run.errors()
    for who, errors in {"midtrain": ours, "transformers": theirs}.items():
        print(f"{who}: median error of a gradient {np.median([errors[k] for k in errors if 'gradient' in k]):.1e}")
    assert not excesses(ours, theirs)
    for step in run.steps:
        assert step.grad_norm == pytest.approx(step.grads.double().norm().item(), rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_reference_misses_its_own_curve_by_more_than_1e_4(run_of, name):
    run = run_of(name)
    references = run.other_grad_norms | {
        "transformers in fp32": run.plain_grad_norms(torch.float32),
        "float64 from weights moved by one rounding": run.plain_grad_norms(torch.float64, FP32_EPS / 2),
    }
    exact = np.array(run.plain_grad_norms(torch.float64))
    ours = np.array([step.grad_norm for step in run.steps])
    print(f"midtrain: {abs(ours - exact).max():.1e} from float64")
    for who, norms in references.items():
        print(f"{who}: {abs(norms - exact).max():.1e} from float64, {abs(norms - ours).max():.1e} from midtrain")
        assert abs(norms - exact).max() > 1e-4


@pytest.mark.parametrize("name", ["hybrid", "hybrid with keys of 6", "extreme hybrid"])
def test_packed_logits_are_about_as_close_to_float64_as_the_references_are(tmp_path, pools, name):
    save_base(tmp_path, name)
    exact_model = load(tmp_path, torch.float64)
    with InFloat64():
        exact = logits_alone(exact_model, PACKED)
    ours = torch.from_numpy(pools[1].call("logits", open_checkpoint(tmp_path), PACKED))
    theirs = logits_alone(load(tmp_path), PACKED)
    errors = [{"logits": (logits - exact).abs().amax(1).numpy()} for logits in (ours, theirs)]
    print(f"midtrain and transformers from float64: {[f'{each["logits"].max():.1e}' for each in errors]}")
    print(f"from each other: {(ours - theirs).abs().max():.1e}")
    assert not excesses(*errors)


@pytest.mark.parametrize(
    ("name", "fault", "where"),
    [
        ("extreme hybrid", "the epsilon of queries and keys", "gradient of model.layers.0.linear_attn.k_proj.weight"),
        ("extreme hybrid", "softplus's threshold", "gradient of model.layers.0.linear_attn.dt_bias"),
        ("hybrid with keys of 6", "no decay of A_log", "update of model.layers.0.linear_attn.A_log"),
        (
            "olmo-core with_rope",
            "the epsilon of the output norm",
            "gradient of model.layers.0.linear_attn.o_norm.weight",
        ),
        ("phi3", "attention's scale", "gradient of model.layers.0.self_attn.qkv_proj.weight"),
    ],
)
def test_a_small_fault_is_found(tmp_path, pools, name, fault, where):
    assert where in excesses(*Run(tmp_path, pools, name, fault).errors())


@pytest.mark.parametrize("max_decay", [1e-4, 0.1, 30])
@pytest.mark.parametrize("has_like_keys", [False, True])
def test_the_delta_rule_over_many_chunks_at_the_7bs_head_sizes(max_decay, has_like_keys):
    """Keys that are alike, written at a strength near 2, are the worst case of a chunk's triangular system."""
    tokens, heads = 500, 2

    def transformers_rule(*inputs):
        batch = (tensor[None] for tensor in inputs)
        return modeling_olmo_hybrid.torch_chunk_gated_delta_rule(*batch, use_qk_l2norm_in_kernel=True)[0][0]

    def results(rule, dtype, seed):
        torch.manual_seed(seed)
        query, key, value, grad_output = (torch.randn(tokens, heads, size) for size in (96, 96, 192, 192))
        log_decay, beta = -max_decay * torch.rand(tokens, heads), 2 * torch.rand(tokens, heads)
        if has_like_keys:
            key, beta = key[:1] + 0.01 * key, 2 - 0.001 * beta
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (query, key, value, log_decay, beta)]
        with InFloat64() if dtype == torch.float64 else nullcontext():
            output = rule(*inputs)
        tensors = [output.detach(), *torch.autograd.grad(output, inputs, grad_output.to(dtype))]
        return dict(zip(["output", "query", "key", "value", "log_decay", "beta"], tensors, strict=True))

    rules = [partial(gated_delta_rule, cu_seqlens=torch.tensor([0, tokens])), transformers_rule]
    errors = [defaultdict(list) for _ in rules]
    for seed in range(3):
        exact = results(transformers_rule, torch.float64, seed)
        for rule, rule_errors in zip(rules, errors, strict=True):
            for key, tensor in results(rule, torch.float32, seed).items():
                rule_errors[key].append(((tensor - exact[key]).norm() / exact[key].norm()).item())
    print([{key: f"{max(values):.1e}" for key, values in rule_errors.items()} for rule_errors in errors])
    assert not excesses(*errors)
