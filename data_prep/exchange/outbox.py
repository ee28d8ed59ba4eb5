"""Outboxes: the one file in which a task leaves all that it sends, and the reading of a receiver's share of it.

A *channel* is a kind of message. The file has a *slot* for each channel and receiver, which is a list of blocks. After
the blocks come the slots' lists, and last a `DIRECTORY_ENTRY` for each list, from the last slot to the first. So a
receiver reads nothing of other slots, and need not know how many there are.
"""

import os
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from data_prep.exchange.blocks import Block, append_block, read_block
from midtrain_common.errors import Damaged
from midtrain_common.files import new_file

BUFFER_BYTES = 32 << 20
"""How much a sender holds before it writes, and how much of its attachments a receiver keeps in memory."""
MAX_BLOCK_BYTES = 4 << 20
DIRECTORY_ENTRY = struct.Struct("<4Q")
"""A `Block`."""
NUM_CHANNELS = 4
ATTACHMENTS = NUM_CHANNELS - 1
"""The channel of `Outbox.attach`."""
OFFSET_BITS = 44
"""An attachment's address has its offset among its slot's bytes in so many low bits, and its sender above them."""


class Channel(NamedTuple):
    """A kind of record. Those that one task sends must differ in `number`, which is below `ATTACHMENTS`."""

    number: int
    dtype: np.dtype


def slot_of(channel_number: int, receiver: int) -> int:
    return receiver * NUM_CHANNELS + channel_number


def tied_to_slot(block: Block, slot: int) -> Block:
    """Mixes the slot into a checksum, or out of it again. Or else a file that was cut short would give another slot."""
    return block._replace(checksum=block.checksum ^ slot)


class Outbox:
    """What one task sends. Each receiver gets its records of a channel in the order in which they were sent."""

    def __init__(self, file: IO[bytes], sender: int, num_receivers: int) -> None:
        self._file = file
        self._sender = sender
        self._num_receivers = num_receivers
        self._buffers = defaultdict[int, bytearray](bytearray)
        self._buffered_bytes = 0
        self._blocks = defaultdict[int, list[Block]](list)
        self._attached_bytes = [0] * num_receivers

    def send(self, channel: Channel, records: np.ndarray, receivers: np.ndarray | int) -> None:
        """Sends `records` [records], each to its one of `receivers` [records], or all to the same."""
        assert records.dtype == channel.dtype
        if isinstance(receivers, int):
            self._append(slot_of(channel.number, receivers), records.tobytes())
            return
        # numpy sorts 16-bit integers in linear time.
        receivers = receivers.astype(np.uint16)
        records = records.take(np.argsort(receivers, kind="stable"))
        counts = np.bincount(receivers)
        ends = np.cumsum(counts)
        for receiver in np.flatnonzero(counts).tolist():
            self.send(channel, records[ends[receiver] - counts[receiver] : ends[receiver]], receiver)

    def attach(self, content: bytes, receiver: int) -> int:
        """Sends bytes of any length. Returns the address at which the receiver finds them in its `Attachments`."""
        address = self._sender << OFFSET_BITS | self._attached_bytes[receiver]
        self._attached_bytes[receiver] += len(content)
        self._append(slot_of(ATTACHMENTS, receiver), content)
        return address

    def _append(self, slot: int, content: bytes) -> None:
        self._buffers[slot] += content
        self._buffered_bytes += len(content)
        if len(self._buffers[slot]) >= MAX_BLOCK_BYTES:
            self._write(slot)
        elif self._buffered_bytes >= BUFFER_BYTES:
            self._write_all()

    def _write(self, slot: int) -> None:
        if content := self._buffers.pop(slot):
            self._buffered_bytes -= len(content)
            self._blocks[slot].append(append_block(self._file, content))

    def _write_all(self) -> None:
        for slot in sorted(self._buffers):
            self._write(slot)

    def finish(self) -> None:
        self._write_all()
        lists = [
            append_block(self._file, b"".join(DIRECTORY_ENTRY.pack(*block) for block in self._blocks[slot]))
            for slot in range(self._num_receivers * NUM_CHANNELS)
        ]
        entries = [DIRECTORY_ENTRY.pack(*tied_to_slot(block, slot)) for slot, block in enumerate(lists)]
        self._file.write(b"".join(reversed(entries)))


@contextmanager
def new_outbox(path: Path, sender: int = 0, num_receivers: int = 1) -> Iterator[Outbox]:
    """Yields an outbox that appears at `path` when the block ends without an error."""
    with new_file(path) as tmp_path, tmp_path.open("wb") as file:
        outbox = Outbox(file, sender, num_receivers)
        yield outbox
        outbox.finish()


def slot_contents(path: Path, slot: int) -> Iterator[bytes]:
    """Yields the blocks of one slot of an outbox."""
    with path.open("rb", buffering=0) as file:
        entry_offset = os.fstat(file.fileno()).st_size - (slot + 1) * DIRECTORY_ENTRY.size
        if entry_offset < 0:
            raise Damaged.rebuildable(path)
        entry = DIRECTORY_ENTRY.unpack(os.pread(file.fileno(), DIRECTORY_ENTRY.size, entry_offset))
        for block in DIRECTORY_ENTRY.iter_unpack(read_block(file, tied_to_slot(Block(*entry), slot), path)):
            yield read_block(file, Block(*block), path)


def received(outboxes: Iterable[Path], channel: Channel, receiver: int = 0) -> Iterator[np.ndarray]:
    """Yields a receiver's records in chunks, none of them empty: sender by sender, in the order of sending."""
    for path in outboxes:
        for content in slot_contents(path, slot_of(channel.number, receiver)):
            yield np.frombuffer(content, channel.dtype)


class Attachments:
    """Random access to all that was attached for one receiver. Too much for memory is put in a file in `scratch`."""

    def __init__(self, outboxes: Iterable[Path], receiver: int, scratch: Path) -> None:
        """`outboxes` must be those of senders 0, 1, 2 and so on."""
        self._file = tempfile.SpooledTemporaryFile(BUFFER_BYTES, dir=str(scratch))  # noqa: SIM115
        self._sender_offsets = []
        for path in outboxes:
            self._sender_offsets.append(self._file.tell())
            for content in slot_contents(path, slot_of(ATTACHMENTS, receiver)):
                self._file.write(content)

    def read(self, address: int, size: int) -> bytes:
        sender, offset = divmod(address, 1 << OFFSET_BITS)
        self._file.seek(self._sender_offsets[sender] + offset)
        return self._file.read(size)

    def close(self) -> None:
        self._file.close()
