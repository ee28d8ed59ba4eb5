import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from data_prep.exchange import outbox as outboxes
from data_prep.exchange import sorting
from data_prep.exchange.outbox import Attachments, Channel, new_outbox, received
from midtrain_common.errors import Damaged

RECORDS = Channel(1, np.dtype([("key", "<u8"), ("value", "<u8"), ("flag", "u1")]))


def records(rng, count, num_keys=5):
    made = np.zeros(count, RECORDS.dtype)
    # Keys this large are not told apart as floats.
    made["key"] = rng.integers(num_keys, size=count).astype(np.uint64) + np.uint64(2**63)
    made["value"] = rng.integers(50, size=count)
    return made


def rows(chunks):
    return [row for chunk in chunks for row in chunk.tolist()]


@pytest.mark.parametrize(("buffer_bytes", "block_bytes"), [(1 << 20, 1 << 20), (300, 1 << 20), (1 << 20, 100)])
def test_each_receiver_gets_its_own_in_the_order_of_sending(tmp_path, monkeypatch, buffer_bytes, block_bytes):
    monkeypatch.setattr(outboxes, "BUFFER_BYTES", buffer_bytes)
    monkeypatch.setattr(outboxes, "MAX_BLOCK_BYTES", block_bytes)
    rng = np.random.default_rng(0)
    paths = [tmp_path / str(sender) for sender in range(3)]
    expected = [[] for _ in range(5)]
    attached = [[] for _ in range(5)]
    for sender, path in enumerate(paths):
        with new_outbox(path, sender, 5) as outbox:
            for count in (0, 40, 1, 40):
                sent, receivers = records(rng, count), rng.integers(4, size=count)
                outbox.send(RECORDS, sent, receivers)
                for row, receiver in zip(sent.tolist(), receivers.tolist(), strict=True):
                    expected[receiver].append(row)
                    content = rng.bytes(row[1] * 3)
                    attached[receiver].append((outbox.attach(content, receiver), content))
    for receiver in range(5):
        assert rows(received(paths, RECORDS, receiver)) == expected[receiver]
        with closing(Attachments(paths, receiver, tmp_path)) as attachments:
            assert all(attachments.read(address, len(sent)) == sent for address, sent in attached[receiver][::-1])
    assert sorted(tmp_path.iterdir()) == paths


def test_a_failed_sender_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), new_outbox(tmp_path / "out") as outbox:
        outbox.attach(b"text", 0)
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_no_damage_to_an_outbox_changes_what_is_received(tmp_path):
    path = tmp_path / "out"
    sent = records(np.random.default_rng(0), 20)
    with new_outbox(path) as outbox:
        outbox.send(RECORDS, sent, 0)
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    noticed = 0
    for content in (*flipped, *(sound[:size] for size in range(len(sound))), bytes(len(sound))):
        path.write_bytes(content)
        try:
            assert rows(received([path], RECORDS)) == sent.tolist()
        except Damaged:
            noticed += 1
    assert noticed > len(sound)


@pytest.mark.parametrize(("count", "num_keys"), [(0, 1), (1, 1), (900, 1), (900, 7), (900, 10**9)])
@pytest.mark.parametrize("run_bytes", [1 << 20, 500])
def test_sorting(tmp_path, monkeypatch, count, num_keys, run_bytes):
    monkeypatch.setattr(sorting, "RUN_BYTES", run_bytes)
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 150)
    monkeypatch.setattr(sorting, "MAX_MERGED_RUNS", 4)
    unsorted = records(np.random.default_rng(count), count, num_keys)
    chunks = list(sorting.sorted_chunks(np.array_split(unsorted, 60), ["key", "value"], tmp_path))
    assert rows(chunks) == sorted(unsorted.tolist())
    assert all(0 < chunk.nbytes <= 150 for chunk in chunks)
    whole = list(sorting.with_whole_groups(chunks, "key"))
    assert rows(whole) == rows(chunks)
    assert sum(len(set(chunk["key"].tolist())) for chunk in whole) == len(set(unsorted["key"].tolist()))
    assert not list(tmp_path.iterdir())


def test_sorting_minds_the_lowest_bits_of_large_keys():
    rng = np.random.default_rng(0)
    unsorted = records(rng, 900, 5000)
    unsorted["key"] += rng.integers(4, size=900, dtype=np.uint64) << 62
    assert sorting.sort(unsorted, ["key", "value"]).tolist() == sorted(unsorted.tolist())


@pytest.mark.parametrize("num_keys", [1, 10**9])
def test_sorting_holds_little_of_what_it_sorts(tmp_path, monkeypatch, num_keys):
    monkeypatch.setattr(sorting, "RUN_BYTES", 100_000)
    monkeypatch.setattr(sorting, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(sorting, "MAX_MERGED_RUNS", 8)
    rng = np.random.default_rng(0)
    chunks = (records(rng, 1000, num_keys) for _ in range(300))
    tracemalloc.start()
    size = sum(chunk.nbytes for chunk in sorting.sorted_chunks(chunks, ["key", "value"], tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 300_000 * RECORDS.dtype.itemsize and peak < size / 4


def test_a_cursor_finds_and_divides_across_chunks():
    known = np.zeros(30, RECORDS.dtype)
    known["key"] = np.arange(10, 100, 3)
    known["value"] = np.arange(30) + 1
    value_of = dict(zip(known["key"].tolist(), known["value"].tolist(), strict=True))
    cursor = sorting.Cursor(np.array_split(known, 7), "key")
    for asked in ([], [0, 10, 10, 11, 22], [22, 22, 23], [23, 25, 70, 97], [97, 98, 200], [300]):
        found, is_found = cursor.find(np.array(asked, np.uint64), RECORDS.dtype)
        assert found["value"][is_found].tolist() == [value_of[key] for key in asked if key in value_of]
        assert is_found.tolist() == [key in value_of for key in asked]
    cursor = sorting.Cursor(np.array_split(known, 7), "key")
    for start, end in ((0, 10), (10, 23), (23, 24), (24, 97), (97, 500)):
        assert [row[0] for row in rows(cursor.before(end))] == [key for key in value_of if start <= key < end]
