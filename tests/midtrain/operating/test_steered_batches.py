"""Random weeks of training, amendments and rewinds, with no model. The reference is a list of what each step read."""

import json
import math
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

from data_prep.loader import epoch
from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.loader.sampler import SourceSampler
from data_prep.shards.spans import Spans
from megatron_ext.checkpoint.record import write_record
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from midtrain.workdir.layout import Layout
from midtrain.workdir.stage_record import StageRecord, load_record, save_record
from midtrain.workdir.steering.amendments import amended, steered
from midtrain.workdir.steering.history import planned_shares
from midtrain.workdir.steering.rewinding import begin_rewind, complete_rewind, plan_rewind
from recipes.schema.stages import TrainStage
from tests.support.corpus import build_from, tagged_documents

SEQ_LEN, BATCH = 16, 4
MIXES = [
    {"a": 1, "b": 1},
    {"a": 3, "b": 1},
    {"0%": {"a": 1}, "100%": {"a": 1, "b": 3}},
    {"0%": {"a": 1, "hold": True}, "60%": {"a": 1, "b": 1}},
    {"b": 1},
]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory, tokenizer):
    return {
        name: build_from(tmp_path_factory.mktemp(name), tokenizer, tagged_documents(n, 130))
        for n, name in enumerate("ab")
    }


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(epoch, "WINDOW_BLOCKS", 8)
    monkeypatch.setattr(epoch, "WINDOW_SEQUENCES", 2)
    monkeypatch.setattr("os.fsync", lambda _: None)


def stage(steps, mix=MIXES[0], packing="concat", **lr):
    lr = {"peak": 1.0, "warmup": 0} | lr
    sizes = {"seq_len": SEQ_LEN, "batch_tokens": SEQ_LEN * BATCH, "tokens": steps * SEQ_LEN * BATCH}
    return TrainStage(**sizes, mix=mix, packing=packing, lr=lr)


def first_record(settings):
    sizes = {"seq_len": SEQ_LEN, "batch_tokens": settings.batch_tokens, "tokens": settings.tokens}
    return StageRecord(
        "first", sizes | {"lr": settings.schedule.model_dump(), "identity of": {}}, {0: list(settings.mix)}
    )


def positions(pieces):
    return tuple(position for piece in pieces for position in range(piece.position, piece.position + piece.length))


class Week:
    """A run whose every step is saved. `steps` has the batch, the rate and the identity of each step taken."""

    def __init__(self, seed, folder, corpora):
        self.rng = random.Random(seed)
        self.layout = Layout(folder)
        self.corpora = corpora
        self.packing = self.rng.choice(["concat", "best_fit"])
        self.settings = self.random_settings(self.rng.randint(6, 12))
        self.record = first_record(self.settings)
        self.orders = {name: SourceSampler(data, SEQ_LEN, self.packing, 0, None) for name, data in corpora.items()}
        self.sequence_at = cache(lambda source, place: self.orders[source].sequence(place))
        self.steps = []
        self.left_out = set()
        self.abandoned_keys = set()
        self.skips = {}
        self.layout.stage("run").mkdir(parents=True)

    def random_settings(self, steps):
        lr = {"peak": self.rng.choice([1.0, 1.0, 0.5]), "warmup": self.rng.choice([0, "20%"])}
        decay = self.rng.choice([{"decay": "cosine"}, {"decay": "constant"}, {"decay": "wsd", "cooldown": "30%"}, {}])
        return stage(steps, self.rng.choice(MIXES), self.packing, **lr | decay)

    @property
    def loader(self):
        save_record(self.layout.stage_record("run"), self.record)
        shards = {name: data.folder for name, data in self.corpora.items()}
        config = DataLoaderConfig(self.settings, 0, {}, shards, {}, self.skips)
        return DataLoader(steered(config, load_record(self.layout.stage_record("run"))))

    def batch(self, loader, step):
        return [(source, positions(loader.pieces(source, index))) for source, index in loader.draws(step)]

    def train(self):
        loader = self.loader
        for step in range(len(self.steps) + 1, min(len(self.steps) + self.rng.randint(1, 6), self.record.length) + 1):
            batch = self.batch(loader, step)
            assert len(batch) == BATCH
            used = self.left_out | {draw for taken in self.steps for draw in taken["draws"]}
            draws = []
            for source, read in batch:
                place = next(place for place in range(1000) if (source, place) not in used)
                used.add((source, place))
                draws.append((source, place))
                skipped = [spans for start, spans in self.skips.get(source, {}).items() if start < step]
                pieces = self.sequence_at(source, place)
                assert read == positions(p for p in pieces if not any(s.holds(p.position) for s in skipped))
            key = self.record.weights_key(step)
            assert key not in self.abandoned_keys | {taken["key"] for taken in self.steps}
            rate = loader.settings.schedule.at(step)
            identity = self.record.identity_at(step)
            self.steps.append({"batch": batch, "draws": draws, "rate": rate, "key": key, "identity": identity})
            checkpoint_path(self.layout.stage("run"), step).mkdir(parents=True)
            write_record(checkpoint_path(self.layout.stage("run"), step), {"files": {}})
            with (self.layout.stage("run") / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step, "loss": 1.0, "loss_by_source": {}, "skipped": False}), file=file)

    def amend(self):
        self.settings = self.random_settings(max(len(self.steps) + self.rng.randint(1, 6), 6))
        self.record = amended(self.record, self.settings, list(self.settings.mix), len(self.steps))
        assert self.record.length == self.settings.steps

    def add_benchmark(self):
        start = self.rng.randrange(self.corpora["a"].tokens - 500)
        self.skips.setdefault("a", {}).setdefault(len(self.steps), Spans.of([start], [start + 500]))

    def rewind(self):
        """Rewinds, and trains on: until then, step numbers would be those of the abandoned curve."""
        step = self.rng.randrange(len(self.steps))
        first = self.rng.randint(step + 1, len(self.steps))
        skipped = self.rng.choice([[], *[[range(first, self.rng.randint(first, len(self.steps)) + 1)]] * 3])
        rewind = plan_rewind(self.layout, "run", self.record, step, skipped)
        self.record = complete_rewind(self.layout, "run", begin_rewind(self.layout, "run", self.record, rewind))
        assert plan_rewind(self.layout, "run", self.record, step, skipped) is None
        self.left_out |= {draw for steps in skipped for bad in steps for draw in self.steps[bad - 1]["draws"]}
        self.abandoned_keys |= {taken["key"] for taken in self.steps[step:]}
        del self.steps[step:]
        self.check_the_past()
        self.check_a_descendant()
        self.train()

    def check_the_past(self):
        loader = self.loader
        for step, taken in enumerate(self.steps, 1):
            assert self.batch(loader, step) == taken["batch"]
            assert loader.settings.schedule.at(step) == taken["rate"]
            assert (self.record.weights_key(step), self.record.identity_at(step)) == (taken["key"], taken["identity"])

    def check_a_descendant(self):
        loader = self.loader
        trained = {draw for taken in self.steps for draw in taken["draws"]}
        for source, state in loader.progress(len(self.steps)).items():

            def tokens_of(draws, source=source):
                places = (place for name, place in draws if name == source)
                return [position for place in places for position in positions(self.sequence_at(source, place))]

            used = tokens_of(trained | self.left_out)
            unread = set(range(self.corpora[source].tokens)) - set(used)
            assert len(set(used)) == len(used) == state.tokens
            child = SourceSampler(self.corpora[source], 2000, "concat", 1, state)
            first_epoch = [
                p for index in range(math.ceil(len(unread) / 2000)) for p in positions(child.sequence(index))
            ]
            assert sorted(first_epoch) == sorted(unread)
            spans = loader.samplers[source].spans_read(loader.counts(len(self.steps))[source])
            assert [p for start, end in spans.ranges() for p in range(start, end)] == sorted(tokens_of(trained))


@pytest.mark.parametrize("seed", range(6))
def test_amendments_rewinds_and_skips_keep_the_past_and_read_each_token_once(seed, tmp_path, corpora):
    week = Week(seed, tmp_path, corpora)
    week.train()
    for _ in range(8):
        week.rng.choice([week.train, week.amend, week.rewind] * 2 + [week.add_benchmark])()
        week.check_the_past()
    week.check_a_descendant()


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_left_out_sequences_count_as_read_in_any_epoch(corpora, packing):
    order = SourceSampler(corpora["a"], 200, packing, 0, None)
    left_out = [(0, 2), (20, 35), (40, 41), (70, 75)]
    sampler = SourceSampler(corpora["a"], 200, packing, 0, None, left_out=left_out)
    passed = [place for start, end in left_out for place in range(start, end)]
    places = [place for place in range(100) if place not in passed]
    for count in (0, 18, 19, 45):
        assert [sampler.sequence(index) for index in range(count)] == [order.sequence(p) for p in places[:count]]
        expected = Counter(p for place in places[:count] + passed for p in positions(order.sequence(place)))
        everywhere = range(corpora["a"].tokens)
        assert sampler.progress(count).counts.at(np.array(everywhere)).tolist() == [expected[p] for p in everywhere]


def test_a_second_rewind_before_any_step_goes_by_the_curve_that_was_seen(tmp_path, corpora):
    week = Week(0, tmp_path, corpora)
    week.settings = stage(10, {"a": 1}, week.packing)
    week.record = first_record(week.settings)
    while len(week.steps) < 10:
        week.train()
    for step, skipped in ((4, range(5, 7)), (2, range(9, 10))):
        rewind = plan_rewind(week.layout, "run", week.record, step, [skipped])
        week.record = complete_rewind(week.layout, "run", begin_rewind(week.layout, "run", week.record, rewind))
    batches = [week.batch(week.loader, step) for step in range(1, 8)]
    assert batches == [week.steps[step - 1]["batch"] for step in (1, 2, 3, 4, 7, 8, 10)]


def test_a_moving_mix_is_of_the_new_length_from_the_amendment_on(corpora):
    ramp = {"0%": {"a": 1}, "100%": {"b": 1}}
    longer = stage(200, ramp)
    record = amended(first_record(stage(100, ramp)), longer, list(longer.mix), 50)
    corners = [(step, shares["b"]) for step, shares in planned_shares(record)]
    assert corners == [(0, 0), (50, 0.5), (50, 0.25), (200, 1)]
    shards = {name: data.folder for name, data in corpora.items()}
    loader = DataLoader(steered(DataLoaderConfig(longer, 0, {}, shards, {}), record))
    assert [loader.counts(step)["b"] for step in (50, 200)] == [50 * 0.25 * BATCH, 50 + 150 * 0.625 * BATCH]


WSD = {"decay": "wsd", "cooldown": "2 steps"}


@pytest.mark.parametrize(
    ("old", "step", "new", "expected"),
    [
        # Lengthened on its plateau.
        (stage(6, **WSD), 3, stage(8, **WSD), [1, 1, 1, 0.5, 0]),
        # Ended early: the decay starts from the present rate, not from where the new line would be.
        (stage(100, decay="constant"), 6, stage(10), [0.75, 0.5, 0.25, 0]),
        (stage(10), 2, stage(6, final=0.2), [0.65, 0.5, 0.35, 0.2]),
        (stage(100, decay="constant"), 7, stage(10, decay="cosine"), [0.75, 0.25, 0]),
        # Lengthened after its decay: it warms up again.
        (stage(4, warmup="2 steps", **WSD), 4, stage(10, warmup="2 steps", **WSD), [0.5, 1, 1, 1, 0.5, 0]),
        (stage(20), 20, stage(40), [0.225, *((40 - step) / 40 for step in range(22, 41))]),
        # A lower peak applies at once, and a higher one is warmed up to.
        (stage(8), 4, stage(8, peak=0.5), [0.1875, 0.125, 0.0625, 0]),
        (stage(8, warmup="2 steps", **WSD), 4, stage(8, peak=2, warmup="2 steps", **WSD), [1.5, 2, 1, 0]),
        # Still warming up, to a warmup that has become longer.
        (stage(4, warmup="100%"), 2, stage(6, warmup="100%"), [0.625, 0.75, 0.875, 1]),
    ],
)
def test_the_learning_rate_after_an_amendment(old, step, new, expected):
    schedule = amended(first_record(old), new, list(new.mix), step).schedule
    assert [schedule.at(n) for n in range(step + 1, new.steps + 1)] == pytest.approx(expected)
    assert [schedule.at(n) for n in range(1, step + 1)] == [old.schedule.at(n) for n in range(1, step + 1)]


def test_an_amendment_that_is_taken_back_before_any_step_leaves_no_trace():
    first, longer = stage(8, MIXES[2]), stage(16, MIXES[2])
    record = amended(first_record(first), longer, list(longer.mix), 4)
    assert record.identity_at(5) != record.identity_at(4) == "first"
    assert amended(record, first, list(first.mix), 4) == first_record(first)
