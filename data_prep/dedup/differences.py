"""Whether a document that is much like an earlier one is a copy of it, or says something of its own.

Similarity cannot tell: two questions on one passage are often more alike than two copies of one page. What tells is
where the differences lie. A copy's are scattered, or in a header or footer. Those of another question or another trace
are together, at an end or in a turn. In doubt a document is kept.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import xxhash

from data_prep.dedup import line_kinds
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.normalize import NormalizedText

# In words.
PASSAGE = 4
"""So many new words together are a passage, and fewer are a small edit."""
PASSAGE_GAP = 5
MUCH_NEW_TEXT = 40
EDGE = 60
"""How far a text's start and its end reach."""
OUTER_SENTENCE = 25
SHORT_LINE = 60
WORDS_PER_EDIT = 8
"""A line with a new word in so many was rewritten. Typos are sparser."""
LAST_WORDS = 6
# In characters.
CONTEXT = 200
HEADER = 200
DATE_LENGTH = 20
SHORTEST_CUT = 50
UNTOUCHED_SHARE = 2 / 3
"""A stretch without edits that is this much of a text is a shared passage or prompt. Typos seldom leave one."""
# Not one that only wraps a sentence.
LINE_BREAK = re.compile(r"\n(?:(?<![\w,]\n)(?<![\w,]\r\n)|(?![a-z]))")
DIGIT = re.compile(r"\d")
SIGNS = np.array([ord(sign) for sign in "+-*/^<>=×÷−"], np.uint32)


@dataclass(frozen=True)
class Text:
    """A document as words, which are the units of `Units`, except that a number is one word, with its sign."""

    string: str
    hashes: np.ndarray
    starts: Ints
    ends: Ints
    """Of each word, in characters, like `starts`."""
    opens_line: np.ndarray
    """For each word, whether it is its line's first. One more, for the end, is True."""
    line_starts: list[int]
    """In characters, and then the end."""


def split_into_words(strings: Sequence[str]) -> list[Text]:
    units = NormalizedText(strings)
    is_digit = np.append((units.codes >= ord("0")) & (units.codes <= ord("9")), False)
    places = units.places[units.starts[:-1]].astype(np.int64)
    is_word = ~(is_digit[places] & is_digit[places - 1])
    letters, starts = np.append(units.starts[:-1][is_word], units.starts[-1]), places[is_word]
    hashes, ends = units.hashes(letters[:-1], letters[1:]), units.places[letters[1:] - 1].astype(np.int64) + 1
    numbers = np.flatnonzero(is_digit[starts])
    owners = np.searchsorted(units.text_places, starts[numbers], side="right") - 1
    for distance in (1, 2):
        before = np.maximum(starts[numbers] - distance, units.text_places[owners])
        hashes[numbers] += units.codes[before] * np.isin(units.codes[before], SIGNS)

    texts, first_words = [], np.searchsorted(starts, units.text_places).tolist()
    for number, string in enumerate(strings):
        own, offset = slice(first_words[number], first_words[number + 1]), units.text_places[number]
        line_starts = [0, *(found.end() for found in LINE_BREAK.finditer(string)), len(string)]
        own_starts, opens_line = starts[own] - offset, np.zeros(own.stop - own.start + 1, bool)
        opens_line[own_starts.searchsorted(line_starts)] = True
        texts.append(Text(string, hashes[own], own_starts, ends[own] - offset, opens_line, line_starts))
    return texts


class Edit:
    """The words `first` to `last` of one line, where a text differs from an earlier one. `new` of them are new."""

    def __init__(self, text: Text, first: int, last: int, new: int) -> None:
        self.text, self.first, self.last, self.new = text, first, last, new
        self.start, self.end = int(text.starts[first]), int(text.ends[last])
        self.is_at_edge = first < EDGE or last >= len(text.hashes) - EDGE
        line = bisect_right(text.line_starts, self.start) - 1
        self.line_start, self.line_end = text.line_starts[line : line + 2]
        # Cut to the edit's surroundings, since a whole book may be one line.
        self.context_start = max(self.line_start, self.start - CONTEXT)
        self.line = text.string[self.context_start : min(self.line_end, self.end + CONTEXT)].rstrip()

    @cached_property
    def words_in_line(self) -> int:
        return int(self.text.starts.searchsorted(self.line_end) - self.text.starts.searchsorted(self.line_start))

    @cached_property
    def is_content(self) -> bool:
        """Whether it is more than another header, footer or date."""
        return not (self._is_in_header_or_footer() or self._is_date_of_page())

    def _is_in_header_or_footer(self) -> bool:
        if not self.is_at_edge or line_kinds.ends_in_speaker(self.text.string, self.line_start):
            return False
        if self.words_in_line <= SHORT_LINE:
            line = self.line.lstrip()
            if line_kinds.is_header_or_footer(line) or (self.line_end <= HEADER and line_kinds.is_title(line)):
                return True
        # It may have been joined to the body's line.
        opens_sentence = self.first == 0 or bool(line_kinds.SENTENCE_END.search(self._before().rstrip(" ([")))
        is_passage_in_body = self.new >= PASSAGE and self.words_in_line > SHORT_LINE
        is_addition = is_passage_in_body or (opens_sentence and self.new == self.last - self.first + 1)
        added = self.text.string[self.start : self.end + 1].rstrip()
        return is_addition and not self.is_in_exchange() and line_kinds.is_header_or_footer(added)

    def _is_date_of_page(self) -> bool:
        start, end = self.start - self.context_start, self.end - self.context_start
        # Most edits have no digit nearby, which is much quicker to see.
        if end - start > 3 * DATE_LENGTH or not DIGIT.search(self.line, max(start - DATE_LENGTH, 0), end + DATE_LENGTH):
            return False
        is_date = any(date.start() <= start and end <= date.end() for date in line_kinds.DATE.finditer(self.line))
        if not is_date or line_kinds.is_exchange(self.line) or line_kinds.SPEAKER.search(self._before()):
            return False
        return not (self.words_in_line <= SHORT_LINE and line_kinds.is_request_or_call(self.line))

    def _before(self) -> str:
        return self.text.string[max(self.start - CONTEXT, 0) : self.start]

    def is_in_exchange(self) -> bool:
        """In a question or a labelled turn, or at an edge just after one, where the answer stands."""
        end_of_line = self.text.string[max(self.line_end - 4, 0) : self.line_end].rstrip()[-1:]
        if line_kinds.QUESTION_MARK.match(end_of_line):
            return True
        if self.is_at_edge:
            return line_kinds.is_exchange(self._before()) or line_kinds.is_exchange(self.line)
        return bool(line_kinds.SPEAKER.search(self._before()))

    def is_in_request(self) -> bool:
        """Whether one word here can make it another question. A short line at either end may be an instruction."""
        is_short = self.words_in_line <= SHORT_LINE
        return (is_short and (self.is_at_edge or self._is_in_inner_turn())) or self.is_in_exchange()

    def _is_in_inner_turn(self) -> bool:
        """Whether its line may be an unlabelled turn between shared texts, such as a prompt and a stock reply."""
        if line_kinds.CALL.search(self.line):
            return True
        # Indented code, comments and a novel's dialogue start otherwise.
        if not self.text.string[self.line_start].isalnum() or self.words_in_line > OUTER_SENTENCE:
            return False
        is_rewritten = WORDS_PER_EDIT * self.new >= self.words_in_line and line_kinds.SENTENCE_END.search(self.line)
        return bool(is_rewritten or line_kinds.REQUEST.match(self.line))

    def stands_apart(self) -> bool:
        """Whether a passage here would be an addition to the text, and no rewording within a paragraph."""
        is_own_sentence = 2 * self.new >= self.words_in_line and bool(line_kinds.SENTENCE_END.search(self.line))
        return self.is_at_edge or is_own_sentence or self.is_in_exchange()

    def is_whole_question(self) -> bool:
        """Whether it is all of a line that asks something, which typos never add up to."""
        return self.new == self.words_in_line > 1 and line_kinds.is_exchange(self.line)

    def is_number(self) -> bool:
        return self.text.string[self.start].isdigit() and self.text.string[self.end - 1].isdigit()


def edits_of(later: Text, earlier: Text) -> list[Edit]:
    from data_prep.dedup import alignment

    rows = alignment.find_edits(later.hashes, earlier.hashes, later.opens_line, earlier.opens_line)
    if len(rows) and rows[-1, 0] == len(later.hashes) - 1 and is_cut_short(later, earlier):
        rows = rows[:-1]
    return [Edit(later, *row) for row in rows.tolist()]


def is_cut_short(later: Text, earlier: Text) -> bool:
    """Whether `earlier` goes on from where `later` ends. A cut by length leaves half a word, which is no edit."""
    ending = later.string[later.starts[-LAST_WORDS:][0] : later.ends[-1]]
    return 0 <= earlier.string.rfind(ending) <= len(earlier.string) - len(ending) - SHORTEST_CUT


def largest_of_content(edits: list[Edit]) -> Edit | None:
    return next((edit for edit in sorted(edits, key=lambda edit: -edit.new) if edit.is_content), None)


def stretches_of(edits: list[Edit]) -> list[list[Edit]]:
    """The edits of content, grouped where they lie close together."""
    stretches: list[list[Edit]] = []
    for edit in (edit for edit in edits if edit.is_content):
        if stretches and edit.first - stretches[-1][-1].last <= PASSAGE_GAP:
            stretches[-1].append(edit)
        else:
            stretches.append([edit])
    return stretches


def new_words(stretch: list[Edit]) -> int:
    return sum(edit.new for edit in stretch)


def shortest_passage(small_edits: int) -> float:
    """The more typos a copy has, the more of them fall together by chance."""
    return PASSAGE + math.log2(1 + small_edits)


def has_own_passage(stretches: list[list[Edit]]) -> bool:
    least = shortest_passage(sum(new_words(stretch) < PASSAGE for stretch in stretches))
    edits = [edit for stretch in stretches if new_words(stretch) >= least for edit in stretch]
    return new_words(edits) >= MUCH_NEW_TEXT or any(edit.stands_apart() for edit in edits)


def has_other_request(stretches: list[list[Edit]], length: int) -> bool:
    """Whether small edits make a text of `length` words another question. They do only if the rest is much the same."""
    edits = [edit for stretch in stretches for edit in stretch]
    if any(edit.is_whole_question() for edit in edits):
        return True
    if new_words(edits) > 1 and (edits[-1].last < OUTER_SENTENCE or edits[0].first >= length - OUTER_SENTENCE):
        return True
    elsewhere = [stretch for stretch in stretches if not any(edit.is_in_request() for edit in stretch)]
    if len(elsewhere) == len(stretches):
        return False
    # One is allowed for, and any numbers: a prompt may name its user or its session.
    typos = sum(not all(edit.is_number() for edit in stretch) for stretch in elsewhere)
    untouched = max(end - start for start, end in pairwise([0, *(edit.first for edit in edits), length]))
    return typos <= 1 or untouched >= UNTOUCHED_SHARE * length


def is_copy(later: Text, earlier: Text) -> bool:
    """For two texts that are already known to be much alike."""
    edits = edits_of(later, earlier)
    if not (largest := largest_of_content(edits)):
        return True
    # This settles most pairs under one prompt, and spares a look at their other edits.
    if largest.new >= shortest_passage(len(edits)) and largest.stands_apart():
        return False
    stretches = stretches_of(edits)
    return not (has_own_passage(stretches) or has_other_request(stretches, len(later.hashes)))


def own_keys(later: Text, earlier: Text, seed: int) -> tuple[int, int]:
    """Hashes of all of `later`, and of its largest edit against `earlier`. Its copies share one or both."""
    whole = xxhash.xxh3_64_intdigest(later.hashes.tobytes())
    if not (edit := largest_of_content(edits_of(later, earlier))):
        return whole, whole
    return whole, xxhash.xxh3_64_intdigest(later.hashes[edit.first : edit.last + 1].tobytes(), seed)
