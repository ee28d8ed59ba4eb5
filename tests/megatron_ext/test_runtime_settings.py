"""`recompute` and `train.megatron`: each setting changes what Megatron does and no result, or `plan` refuses it."""

from unittest import mock

import pytest

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.families import model_types
from megatron_ext.config.pipeline import chunks_of_rank, peak_in_flight
from megatron_ext.config.runtime_checks import check_runtime
from megatron_ext.job_specs import TrainJob
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import merge
from recipes.schema.megatron import MegatronSettings
from recipes.schema.megatron_refusals import PATTERNS_BY_REASON, why_refused
from recipes.schema.training import RuntimeConfig
from tests.support.in_ranks import Call
from tests.support.models import awkward_config

PIPELINE = {"parallel": {"pipeline": 2}}
VIRTUAL = {"parallel": {"pipeline": 2, "virtual": 2}}
FULL = {"recompute": True}


def model_of(family, **changes):
    return Architecture.from_config(awkward_config(family, **changes).to_diff_dict())


@pytest.fixture(scope="module")
def observe(pools):
    """Returns what each rank saw. It asserts that the losses and norms are those of one rank without any setting."""
    seen = {}

    def observe(settings, ranks, family="llama", sequences=4, layers=4):
        key = repr((settings, ranks, family, sequences, layers))
        if key not in seen:
            model = model_of(family, num_hidden_layers=layers)
            runtime = RuntimeConfig(precision="fp32", **settings)
            check_runtime(model, runtime)
            seen[key] = pools[ranks].call("runtime_side:observe", model, runtime, sequences)
        if settings or ranks > 1:
            assert seen[key][0].curve == pytest.approx(observe({}, 1, family, sequences, layers)[0].curve, abs=1e-4)
        return seen[key]

    return observe


def events(seen, kind):
    return [event[1:] for event in seen.events if event[0] == kind]


def layer_passes(seen):
    return len(events(seen, "layer"))


def unawaited_sends(seen):
    return events(seen, "p2p").count((False,))


def gathers_before_first_pass(seen):
    return sum(event[0] == "gather" for event in seen.events[: seen.events.index(("layer",))])


def overlaps(kind):
    return lambda seen: {is_async for is_async, _ in events(seen, kind)}


def is_less(after, before):
    return after < before


def is_more(after, before):
    return after > before


def goes(before, after):
    return lambda *found: found == (after, before)


# For each key: its value, the ranks, the settings that it needs, what is measured, and how that must change.
EFFECTS = {
    "recompute_method": ("block", 1, FULL, layer_passes, goes(32, 20)),
    "recompute_num_layers": (2, 1, FULL, lambda seen: seen.kept_bytes, is_less),
    "distribute_saved_activations": (
        *(True, 2, FULL | {"parallel": {"tensor": 2, "sequence": False}}),
        *(lambda seen: seen.kept_bytes, is_less),
    ),
    "deallocate_pipeline_outputs": (True, 2, PIPELINE, lambda seen: seen.output_size, goes(32 * 48, 1)),
    "batch_p2p_comm": (False, 2, PIPELINE, lambda seen: bool(events(seen, "p2p batch")), goes(True, False)),
    "batch_p2p_sync": (False, 2, PIPELINE, lambda seen: bool(events(seen, "synchronize")), goes(True, False)),
    "microbatch_group_size_per_vp_stage": (
        *(4, 2, VIRTUAL, lambda seen: [chunk for (chunk,) in events(seen, "forward")]),
        goes([0, 0, 1, 1, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1, 1, 1]),
    ),
    "overlap_p2p_comm": (False, 2, VIRTUAL, lambda seen: bool(unawaited_sends(seen)), goes(True, False)),
    "overlap_p2p_comm_warmup_flush": (True, 2, VIRTUAL, unawaited_sends, is_more),
    "overlap_grad_reduce": (False, 2, {}, overlaps("reduce"), goes({True}, {False})),
    "overlap_param_gather": (False, 2, {}, overlaps("gather"), goes({True}, {False})),
    # The first chunk has two buckets, since a tied embedding gets its own. Aligned, the second chunk's starts too.
    "align_param_gather": (True, 4, VIRTUAL, gathers_before_first_pass, goes(2, 3)),
    "bucket_size": (10_000, 2, {}, lambda seen: len(events(seen, "reduce")), is_more),
    "pad_buckets_for_high_nccl_busbw": (
        *(True, 2, {}, lambda seen: {size % 2**16 == 0 for _, size in events(seen, "reduce")}),
        goes({False}, {True}),
    ),
}
NEED_TRANSFORMER_ENGINE = {
    "tp_comm_overlap": True,
    "tp_comm_overlap_ag": False,
    "tp_comm_overlap_rs": True,
    "tp_comm_bootstrap_backend": "gloo",
}


@pytest.mark.parametrize(
    "key", [pytest.param(key, marks=[pytest.mark.slow] * (EFFECTS[key][1] > 2)) for key in EFFECTS]
)
def test_a_setting_takes_effect_and_changes_no_result(observe, key):
    value, ranks, needed, measure, changes_as_it_should = EFFECTS[key]
    before = measure(observe(needed, ranks)[0])
    after = measure(observe(merge(needed, {"megatron": {key: value}}), ranks)[0])
    assert changes_as_it_should(after, before), (before, after)


@pytest.mark.slow
def test_overlapped_layers_get_buffers_of_their_shape_and_scoring_goes_around_them(new_project, pools):
    settings = {"precision": "bf16", "parallel": {"tensor": 2}, "micro_batch": 2, "eval_every": "2 steps"}
    plain, overlapped = (new_project().change(train=settings, data={"holdout_tokens": 200}) for _ in range(2))
    plain.run(ranks=2)
    real_run = pools[2].run
    results = []

    def run_with_stand_in(job, reporter):
        if isinstance(job, Call) and isinstance(job.arguments[0], TrainJob):
            return results.append(real_run(Call("runtime_side:train_with_user_buffers", job.arguments[:1]), reporter))
        return real_run(job, reporter)

    with mock.patch.object(pools[2], "run", run_with_stand_in):
        stage = {"backend": "transformer_engine", "megatron": NEED_TRANSFORMER_ENGINE}
        overlapped.change(stages={"anneal": stage}).run(ranks=2)
    ((calls, refusal),) = results
    common = {"tp_size": 2, "modes": ["none"], "backend": "gloo", "overlaps": (False, True)}
    assert calls == [common | {"shape": [160, 64]}, common | {"shape": [64, 48]}]
    assert "needs a GPU and that package" in refusal
    assert (overlapped.stage() / "evals.jsonl").read_text() == (plain.stage() / "evals.jsonl").read_text()


def test_every_field_of_megatrons_is_passed_on_or_refused_with_a_reason(pools):
    fields = pools[1].call("runtime_side:config_fields")
    allowed = set(MegatronSettings.model_fields)
    assert allowed == {*EFFECTS, *NEED_TRANSFORMER_ENGINE}
    assert fields["ddp"] >= MegatronSettings.DDP_KEYS and allowed - MegatronSettings.DDP_KEYS <= fields["transformer"]
    others = {name for names in fields.values() for name in names if not name.startswith("_")} - allowed
    assert not {name for name in others if not why_refused(name)}
    assert {why_refused(name) for name in others} == set(PATTERNS_BY_REASON)


OVERLAP = {
    "precision": "bf16",
    "backend": "transformer_engine",
    "parallel": {"tensor": 2},
    "megatron": {"tp_comm_overlap": True},
}


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"megatron": {"apply_rope_fusion": True}}, "'apply_rope_fusion' is not passed to Megatron. The layers would"),
        ({"megatron": {"bucket_sise": 1}}, "unknown key 'bucket_sise'.*bucket_size"),
        ({"bucket_size": 1}, "is a key of 'train.megatron'"),
        ({"megatron": {"recompute_num_layers": 2}}, "recompute_num_layers takes effect only with recompute: true"),
        ({"recompute": ["mlp"], "megatron": {"recompute_method": "block"}}, "only with recompute: true"),
        (FULL | {"parallel": {"tensor": 2}, "megatron": {"distribute_saved_activations": True}}, "sequence: false"),
        (PIPELINE | {"megatron": {"overlap_p2p_comm": True}}, "only with parallel.virtual above 1"),
        (VIRTUAL | {"megatron": {"batch_p2p_comm": True}}, "without virtual stages"),
        (VIRTUAL | {"megatron": {"microbatch_group_size_per_vp_stage": 1}}, "at least parallel.pipeline"),
        ({"megatron": {"overlap_grad_reduce": False, "bucket_size": 9}}, "only with overlap_grad_reduce"),
        ({"megatron": {"overlap_grad_reduce": False, "overlap_param_gather": True}}, "only with overlap_grad_reduce"),
        ({"megatron": {"tp_comm_overlap_ag": True}}, "only with tp_comm_overlap"),
        (OVERLAP | {"parallel": {}}, "tp_comm_overlap takes effect only with parallel.tensor above 1"),
        (OVERLAP | {"parallel": {"tensor": 2, "sequence": False}}, "with parallel.sequence"),
        (OVERLAP | {"backend": "auto"}, "only with backend: transformer_engine"),
        (OVERLAP | {"precision": "fp32"}, "does not run fp32"),
        ({"recompute": "layernorm"}, "olmo3 has no norms before attention"),
        ({"recompute": ["moe"]}, "olmo3 has no experts"),
        ({"recompute": "selective"}, "expected true, false, or a list from core_attn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_plan_refuses_what_would_be_ignored(project, train, words):
    with pytest.raises(MidtrainError, match=words):
        project.change(train=train).command("plan")


def check_recomputation(observe, family, ranks, parallel):
    """Each module is refused, or lowers what a forward pass keeps. All of them together lower it further."""
    layout = {"parallel": parallel} if parallel else {}
    kept = {}
    for module in ("core_attn", "layernorm", "mlp", "moe"):
        try:
            check_runtime(model_of(family), RuntimeConfig(recompute=[module]))
        except MidtrainError:
            continue
        kept[module] = observe(layout | {"recompute": [module]}, ranks, family)[0].kept_bytes
    together = observe(layout | {"recompute": list(kept)}, ranks, family)[0].kept_bytes
    assert len(kept) >= 2 and together < min(kept.values())
    assert max(kept.values()) < observe(layout, ranks, family)[0].kept_bytes


@pytest.mark.parametrize(("family", "ranks", "parallel"), [("llama", 1, {}), ("olmo3", 2, {"tensor": 2})], ids=str)
def test_selective_recomputation_keeps_less_and_changes_no_result(observe, family, ranks, parallel):
    check_recomputation(observe, family, ranks, parallel)


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", [{}, {"tensor": 2}, {"context": 2}, VIRTUAL["parallel"]], ids=str)
# test_hybrid.py has this for Olmo Hybrid.
@pytest.mark.parametrize("family", sorted(set(model_types()) - {"olmo_hybrid"}))
def test_selective_recomputation_in_every_family(observe, family, parallel):
    check_recomputation(observe, family, 2, parallel)


@pytest.mark.parametrize(
    ("settings", "sequences"),
    [
        (PIPELINE, 4),
        (VIRTUAL, 2),
        ({"parallel": {"pipeline": 2, "virtual": 2, "layers": [0, 1, 3, 1]}}, 6),
        (VIRTUAL | {"megatron": {"microbatch_group_size_per_vp_stage": 4}}, 6),
        (
            VIRTUAL | FULL | {"megatron": {"deallocate_pipeline_outputs": True, "overlap_p2p_comm_warmup_flush": True}},
            4,
        ),
    ],
    ids=str,
)
def test_plan_knows_the_layers_of_each_rank_and_how_many_wait_for_their_backward_pass(observe, settings, sequences):
    runtime = RuntimeConfig(**settings)
    for rank, seen in enumerate(observe(settings, 2, sequences=sequences, layers=5)):
        assert seen.chunks == list(map(list, chunks_of_rank(runtime.parallel, 5, rank)))
        sizes = list(map(len, seen.chunks))
        waiting = peak = 0
        for kind, *details in seen.events:
            if kind in ("forward", "backward"):
                waiting += sizes[details[0]] * (1 if kind == "forward" else -1)
                peak = max(peak, waiting)
        assert peak == peak_in_flight(runtime, rank, sequences, sizes)
