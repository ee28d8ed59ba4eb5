import re
from collections import Counter

import numpy as np
import pytest
import torch

from data_prep.loader.batch import IGNORE_INDEX, make_batch
from data_prep.read.builtin import python_docs
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, train_tokenizer
from evals.measures.base import score_measures
from evals.measures.by_position import LossByPosition
from evals.measures.probes import ProbeSet
from megatron_ext.checkpoint.identify import open_checkpoint
from midtrain.scoring.evaluator import scorer
from midtrain_common.errors import MidtrainError
from recipes.schema.measures import ByPosition, Probes
from recipes.schema.training import ParallelConfig, RuntimeConfig
from tests.support.models import load, logits_alone


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    train_tokenizer(
        [row["text"] for row in python_docs()], 1000, "<|endoftext|>", folder := tmp_path_factory.mktemp("bpe")
    )
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))


def prompt_and_answer(row, tokenizer):
    labelled = np.flatnonzero(row.labels != IGNORE_INDEX)
    return tokenizer.codec.decode(row.tokens[: labelled[0] + 1].tolist()), tokenizer.codec.decode(
        row.labels[labelled].tolist()
    )


def solve(prompt):
    """Answers from the prompt alone."""
    context, question = prompt.split("Question: ")
    if key := re.search(r"of the (.+)\?", question):
        return " " + re.search(rf"of the {key[1]} is (\d+)", context)[1]
    if name := re.search(r"does (\w+) hold", question):
        values = {}
        for target, source in re.findall(r"Set (\w+) = (\w+)\.", context):
            values[target] = source if source.isdigit() else values[source]
        return " " + values[name[1]]
    (a, i), (b, j), (c, k), (_, rest) = Counter(context.split()).most_common(4)
    assert i > j > k > rest
    return f" {a}, {b}, {c}"


def test_every_probe_fills_its_length_and_can_be_solved_from_its_prompt(bpe):
    probes = ProbeSet(Probes(lengths=[300, 2000]), bpe)
    rows = probes.rows()
    assert len(rows) == 2 * 4 * 2 * (3 * 5 + 1)
    for number, (row, control) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
        (task, length, depth) = probes.cells[number // 4]
        (prompt, answer) = prompt_and_answer(row, bpe)
        assert length - 25 < row.cu_seqlens[1] <= length == len(row.tokens)
        assert (
            solve(prompt) == answer == prompt_and_answer(control, bpe)[1] != solve(prompt_and_answer(control, bpe)[0])
        )
        if task == "needle" and length == 2000:
            assert prompt.index(answer) / len(prompt) == pytest.approx(depth, abs=0.05)


def test_a_model_that_reads_scores_full_marks_and_a_gain(bpe):
    def reader(rows):
        right = [solve(prompt) == answer for prompt, answer in (prompt_and_answer(row, bpe) for row in rows)]
        return [
            np.outer([0.5 if hit else 3, 0, hit], row.labels != IGNORE_INDEX)
            for row, hit in zip(rows, right, strict=True)
        ]

    (result,) = score_measures([ProbeSet(Probes(lengths=[400], samples=2), bpe)], reader)
    assert (result["accuracy"], result["loss"], result["gain"]) == (1, 0.5, 2.5)


@pytest.mark.parametrize("task", ["multi_needle", "common_words"])
def test_a_probe_that_does_not_fit_is_refused(bpe, task):
    with pytest.raises(MidtrainError, match=f"'{task}' does not fit in 90 tokens"):
        ProbeSet(Probes(lengths=[90, 4000], tasks=[task]), bpe)


@pytest.mark.parametrize(("ranks", "parallel"), [(1, {}), (2, {}), (2, {"context": 2}), (2, {"pipeline": 2})], ids=str)
def test_loss_by_position_matches_transformers(pools, awkward, ranks, parallel):
    document = np.random.default_rng(0).integers(0, 1000, 140)
    model = load(awkward["olmo3"])
    measure = LossByPosition([document, document[:44]], ByPosition(text="a", length=45, bins=3, cut_to=8))
    execution = RuntimeConfig(precision="fp32", parallel=ParallelConfig(**parallel))
    (result,) = score_measures(
        [measure], scorer(pools[ranks], execution, "", lambda: open_checkpoint(awkward["olmo3"]))
    )

    def loss(window, at, start):
        return torch.nn.functional.cross_entropy(
            logits_alone(model, [window[start : at + 1]])[-1], torch.tensor(window[at + 1])
        )

    windows = document[:135].reshape(3, 45)
    whole = np.mean([[loss(window, at, 0) for at in range(15, 30)] for window in windows])
    cut = np.mean([[loss(window, at, (at - 3) // 4 * 4) for at in range(15, 30)] for window in windows])
    assert (result["windows"], result["edges"]) == (3, [0, 15, 30, 45])
    assert (result["loss"][1], result["cut_loss"][1]) == pytest.approx((whole, cut), abs=1e-4)


def test_greedy_hits_match_transformers(pools, awkward):
    model = load(awkward["olmo2"])
    tokens = [5]
    for at in range(20):
        tokens.append(int(logits_alone(model, [tokens])[-1].topk(2).indices[int(at % 3 == 0)]))
    execution = RuntimeConfig(precision="fp32", parallel=ParallelConfig(tensor=2))
    (scores,) = scorer(pools[2], execution, "", lambda: open_checkpoint(awkward["olmo2"]))(
        [make_batch([np.array(tokens)], 21)]
    )
    assert scores[2].tolist() == [*(at % 3 != 0 for at in range(20)), 0]
