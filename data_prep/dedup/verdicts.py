"""Judging candidates: which are copies, and which keys a crowded document gets.

Short exchanges under one long prompt all have the prompt's band keys, so those cannot lead one to its copy. Each
therefore gets keys for what sets it apart from the first of its crowd, and those are paired in a second round.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby

import numpy as np

from data_prep.dedup.candidates import BATCH_BYTES, CANDIDATES, MEMO, OWN_COPIES, memo_path, needs_texts, withdraw_after
from data_prep.dedup.differences import Comparison
from data_prep.dedup.groups import Group, numbers_in_part, records_of
from data_prep.dedup.pairs import COPIES, KEYS, Flag, has_flag
from data_prep.dedup.words import Words, words_of
from data_prep.exchange.outbox import Attachments, Outbox
from data_prep.exchange.sorting import gathered, joined, with_whole_groups
from data_prep.parts.part import Part, texts_of
from midtrain_common.files import write_arrays

MAX_MEMO_PAIRS = 1_000_000
"""A part's further pairs are aligned again in each search."""
MAX_RECENT_TEXTS = 32
MAX_RECENT_TEXT_BYTES = 200_000
WordsReader = Callable[[int, int], Words]
"""words_reader(address, size): the words of an attached text."""


def words_reader(texts: Attachments) -> WordsReader:
    """Returns a reader that remembers recent texts, since the first of a crowd is wanted again and again."""

    def read(address: int, size: int) -> Words:
        return words_of(texts.read(address, size).decode())

    read_short = lru_cache(MAX_RECENT_TEXTS)(read)
    read_long = lru_cache(1)(read)
    return lambda address, size: (read_short if size <= MAX_RECENT_TEXT_BYTES else read_long)(address, size)


def withdraw_answered(candidates: np.ndarray) -> None:
    """Leaves each later document's questions only on its pairs up to the first that answers them."""
    withdraw_after(candidates, Flag.ASKS_VERDICT, Flag.IS_COPY)
    withdraw_after(candidates, Flag.ASKS_KEYS, Flag.ASKS_KEYS)


def align(candidates: np.ndarray, part: Part, read_words: WordsReader) -> bool:
    """Answers what is open of sorted candidates, in their `flags` and `own_keys`. Returns whether anything was."""
    withdraw_answered(candidates)
    positions = np.flatnonzero(needs_texts(candidates))
    pending = candidates[positions]
    numbers = numbers_in_part(pending["later"]).tolist()
    lacks_verdict = has_flag(pending, Flag.ASKS_VERDICT) & ~has_flag(pending, Flag.HAS_VERDICT)
    lacks_keys = has_flag(pending, Flag.ASKS_KEYS) & ~has_flag(pending, Flag.HAS_KEYS)
    columns = (positions, lacks_verdict, lacks_keys, pending["address"], pending["size"])
    rows = zip(numbers, *(column.tolist() for column in columns), strict=True)
    flags = candidates["flags"]
    for (_, text), (_, pairs) in zip(texts_of(part, numbers), groupby(rows, lambda row: row[0]), strict=True):
        words = words_of(text)
        is_copy = False
        for _, position, needs_verdict, needs_keys, address, size in pairs:
            if is_copy and not needs_keys:
                continue
            comparison = Comparison(words, read_words(address, size))
            if needs_verdict and not is_copy:
                is_copy = comparison.is_copy()
                flags[position] |= int(Flag.HAS_VERDICT | Flag.IS_COPY if is_copy else Flag.HAS_VERDICT)
            if needs_keys:
                candidates["own_keys"][position] = comparison.distinguishing_keys()
                flags[position] |= int(Flag.HAS_KEYS)
    withdraw_answered(candidates)
    return bool(numbers)


def memo_of(candidates: np.ndarray) -> np.ndarray:
    is_aligned = has_flag(candidates, Flag.HAS_VERDICT | Flag.HAS_KEYS) & ~has_flag(candidates, Flag.IS_SAME_TEXT)
    memo = np.empty(int(is_aligned.sum()), MEMO)
    for field in ("pair_key", "flags", "own_keys"):
        memo[field] = candidates[field][is_aligned]
    memo["flags"] &= int(Flag.HAS_VERDICT | Flag.HAS_KEYS | Flag.IS_COPY)
    return memo


def send_findings(candidates: np.ndarray, group: Group, outbox: Outbox) -> None:
    """Sends each copy with its earliest original, and each crowded document's keys.

    One with the text of its crowd's first has no keys: all that it could be paired with is paired with that first.
    """
    found = candidates[has_flag(candidates, Flag.ASKS_VERDICT) & has_flag(candidates, Flag.IS_COPY)]
    copies = records_of(COPIES, later=found["later"], earlier=found["earlier"], dedup_id=found["dedup_id"])
    outbox.send(COPIES, copies, group.group_of(copies["earlier"]))
    outbox.send(OWN_COPIES, copies, group.index)
    crowded = candidates[has_flag(candidates, Flag.ASKS_KEYS) & has_flag(candidates, Flag.HAS_KEYS)]
    keys = records_of(KEYS, key=crowded["own_keys"].ravel(), document=np.repeat(crowded["later"], 2))
    outbox.send(KEYS, keys, group.group_for_key(keys["key"]))


def judge(round_name: str, candidates_step: str, group: Group, outbox: Outbox) -> None:
    """Aligns the candidates of the group's documents, and saves each part's memo of them."""
    received: Iterator[np.ndarray] = group.sorted(group.received(CANDIDATES, candidates_step), "later", "earlier")
    with group.attachments(candidates_step) as texts:
        read_words = words_reader(texts)
        for _, signed, chunks in group.by_part(with_whole_groups(received, "later"), "later"):
            memos: list[np.ndarray] = []
            has_news = False
            for candidates in gathered(chunks, BATCH_BYTES):
                has_news |= align(candidates, signed.part, read_words)
                send_findings(candidates, group, outbox)
                if sum(map(len, memos)) < MAX_MEMO_PAIRS:
                    memos.append(memo_of(candidates))
            if has_news:
                write_arrays(memo_path(group, signed, round_name), memo=joined(memos))
