"""An integration test's comparison of its sources' gradients."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch

from data_prep.loader.batch import IGNORE_INDEX
from evals.stats.conflicts import repeatability, source_pairs
from megatron_ext.ops.sketch import count_sketch
from midtrain.cli import open_workspace
from midtrain.experiments.conflicts import gradient_comparisons
from midtrain_common.errors import MidtrainError
from tests.midtrain.test_experiments import read
from tests.support.corpus import write_documents
from tests.support.models import load


def test_a_sketch_keeps_inner_products_within_its_bound_also_if_large_elements_recur_at_its_period():
    size = 64
    first, noise = torch.randn(2, 40 * size, generator=torch.Generator().manual_seed(0))
    first[::size] = 30
    second = noise - first / 4
    errors = []
    for seed in range(200):
        sketches = [count_sketch(vector.split([7, 0, 1000, 1553]), size, seed) for vector in (first, second)]
        errors.append(float(sketches[0] @ sketches[1] - first @ second))
    bound = float(((first @ first) * (second @ second) + (first @ second) ** 2) / size) ** 0.5
    assert np.std(errors) < 1.15 * bound and abs(np.mean(errors)) < 3 * bound / 200**0.5
    whole = [count_sketch(vector.split(300), 10**6, 0) for vector in (first, second)]
    assert float(whole[0] @ whole[1]) == pytest.approx(float(first @ second), rel=1e-5)


def simulated_products(rng, means, noise):
    gradients = means[:, None] + noise * rng.normal(size=(len(means), 16, means.shape[1]))
    return np.einsum("sid,tjd->sitj", gradients, gradients)


@pytest.mark.parametrize(("length", "noise"), [(1, 0.3), (1, 3), (0, 1)])
def test_sources_at_right_angles_are_seldom_said_to_conflict(length, noise):
    rng = np.random.default_rng(0)
    trials = [source_pairs("abcde", simulated_products(rng, length * np.eye(5), noise), 10**9) for _ in range(100)]
    assert sum(any(pair.cosine < 0 for pair in pairs) for pairs in trials) > 90
    assert sum(any(pair.conflict for pair in pairs) for pairs in trials) <= 5


def test_a_conflict_is_said_only_if_it_stands_out_from_the_noise_of_batches_and_of_the_sketch():
    rng = np.random.default_rng(0)
    means = np.array([[1, 0, 0], [-0.5, 0.75**0.5, 0], [0, 0, 1]])
    products = simulated_products(rng, means, 0.2)
    opposed, *others = source_pairs("abc", products, 1 << 18)
    assert opposed.conflict and opposed.interval[0] < -0.5 < opposed.interval[1]
    assert not any(pair.conflict for pair in others) and repeatability(products[0, :, 0]) > 0.9
    assert not source_pairs("abc", products, 16)[0].conflict
    assert not source_pairs("abc", simulated_products(rng, means, 5), 1 << 18)[0].conflict
    assert {pair.cosine for pair in source_pairs("abc", 0 * products, 1 << 18)} == {0}


@pytest.fixture
def rivals(project):
    """After word 10, `left` always has word 20 and `right` word 30. The starting model has learnt both."""
    sources = {}
    for name, pair in {"left": [10, 20], "right": [10, 30]}.items():
        documents = [[500 + number, *pair * 15] for number in range(99)]
        sources[name] = {"files": str(write_documents(project.folder / f"{name}.jsonl", documents))}
    mixes = {"now": {"web": 1, "left": 1}, "next": {"web": 1, "right": 1}}
    return project.change(
        sources=sources | {"math": None, "code": None},
        data={"holdout_tokens": 60},
        evals={"general": {"loss": "web"}},
        stages={
            "anneal": {"tokens": 4096, "mix": {"left": 1, "right": 1}, "lr": {"peak": 1e-2}},
            "trial": {"integration": {"mixes": mixes, "gradient_sequences": 48}, "from": "anneal", "tokens": 128},
        },
    )


def autograd_gradient(model, sequences):
    """Returns the flat gradient of the sequences' mean cross-entropy, with each segment run alone."""
    total = 0
    for sequence in sequences:
        for start, end in pairwise(sequence.cu_seqlens):
            tokens, labels = (torch.as_tensor(ids[start:end]).long() for ids in (sequence.tokens, sequence.labels))
            logits = model(tokens[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="sum")
    count = sum((sequence.labels != IGNORE_INDEX).sum() for sequence in sequences)
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(total / count, list(model.parameters()))])


@pytest.mark.parametrize(
    ("ranks", "parallel", "sketch_size"),
    [
        pytest.param(2, {}, 1 << 18, marks=pytest.mark.slow),
        pytest.param(1, {}, 1 << 13, marks=pytest.mark.exhaustive),
        pytest.param(2, {"tensor": 2}, 1 << 18, marks=pytest.mark.exhaustive),
        pytest.param(2, {"pipeline": 2}, 1 << 18, marks=pytest.mark.exhaustive),
    ],
)
def test_the_cosines_are_those_of_autograd_in_transformers(rivals, monkeypatch, ranks, parallel, sketch_size):
    monkeypatch.setattr("midtrain.graph.nodes.conflicts.SKETCH_SIZE", sketch_size)
    printed = rivals.change(train={"parallel": parallel}).run("--procs", ranks, ranks=ranks)
    (comparison,) = gradient_comparisons(open_workspace(str(rivals.path), []))
    model = load(rivals.stage() / "hf")
    run = comparison.first_runs["anneal"]
    gradients = {
        source: torch.stack([autograd_gradient(model, batch) for batch in comparison.batches(run, source)]).double()
        for source in ("left", "right", "web")
    }
    # The sketch of a model that is smaller than it loses nothing.
    tolerance = 1e-4 if model.num_parameters() < sketch_size else 4 * (2 / sketch_size) ** 0.5
    conflicts = read(rivals, "trial", "conflicts.json")["models"]["anneal"]
    assert [pair["sources"] for pair in conflicts["pairs"]] == [["left", "right"], ["left", "web"], ["right", "web"]]
    for pair in conflicts["pairs"]:
        expected = torch.cosine_similarity(*(gradients[source].mean(0) for source in pair["sources"]), dim=0)
        assert pair["cosine"] == pytest.approx(expected.item(), abs=tolerance)
    halves = (half.mean(0) for half in gradients["web"].chunk(2))
    expected = torch.cosine_similarity(*halves, dim=0).item()
    assert conflicts["repeatability"]["web"] == pytest.approx(expected, abs=tolerance)
    assert conflicts["pairs"][0]["conflict"] and "'left' and 'right' conflict" in printed
    assert "left and right conflict" in (rivals.work / "report.html").read_text()
    assert "Nothing to do" in rivals.run("--procs", ranks, ranks=ranks)


@pytest.mark.slow
def test_a_finished_test_is_compared_without_training_and_outdated_cosines_are_not_shown(rivals):
    rivals.change(stages={"anneal": {"tokens": 128}, "trial": {"integration": {"gradient_sequences": 0}}})
    assert "gradient cosines" not in rivals.run()
    printed = rivals.change(stages={"trial": {"integration": {"gradient_sequences": None}}}).run()
    assert "gradient cosines at 'anneal'" in printed and ": trained " not in printed
    assert "gradient cosines" in rivals.command("status")
    rivals.change(stages={"trial": {"integration": {"gradient_sequences": 32}}})
    assert "gradient cosines" not in rivals.command("status")
    shutil.rmtree(rivals.stage() / "checkpoints")
    assert "Nothing to do" in rivals.run()


def test_the_comparison_is_a_job_that_no_arm_waits_for(rivals, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert any("gradients of its 3 sources at 'anneal'" in note for note in rivals.json("plan")["remarks"])
    (job,) = [line for line in rivals.command("submit", "--dry-run").splitlines() if "conflicts-trial" in line]
    assert "train-anneal" in job
    with pytest.raises(MidtrainError, match="multiple of 16"):
        rivals.change(stages={"trial": {"integration": {"gradient_sequences": 20}}}).command("plan")
