"""Whether a document that is much like an earlier one is a copy of it, or says something of its own.

Similarity cannot tell: two questions on one passage are often more alike than two copies of one page. What tells is
where the edits lie. A copy's are scattered typos, or in a header or footer. Those of another question or another trace
are together, at an edge of the text or in a turn of a conversation. In doubt a document is kept.

An *exchange* is a question or a labelled turn, such as "User: ...". A *cluster* is edits that lie close together.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import xxhash

from data_prep.answers.letter_case import are_different_symbols
from data_prep.dedup import line_kinds
from data_prep.dedup.words import Words

PASSAGE_WORDS = 4
"""So many new words in one cluster are a passage, and fewer are a small edit."""
CLUSTER_GAP_WORDS = 5
MUCH_NEW_WORDS = 40
"""So many new words in passages make a text no copy, wherever they stand."""
EDGE_WORDS = 60
"""How far a text's two edges, its start and its end, reach into it."""
SENTENCE_WORDS = 25
SHORT_LINE_WORDS = 60
WORDS_PER_EDIT = 8
"""A line with a new word in every so many was rewritten. Typos are sparser."""
ENDING_WORDS = 6
"""So many last words of a text are looked for in the earlier one, to see whether it was cut short."""
MIN_CUT_CHARACTERS = 50
CONTEXT_CHARACTERS = 200
"""How much of the text on either side of an edit is looked at."""
HEADER_CHARACTERS = 200
"""A line that ends within so many characters of a text's start may be a title."""
MAX_DATE_CHARACTERS = 60
YEAR_DISTANCE = 40
"""No character of a date is further than this from the far end of its `YEAR_OR_TIME`."""
UNTOUCHED_SHARE = 2 / 3
"""A stretch without edits that is this much of a text is a shared passage or prompt. Typos seldom leave one."""
YEAR_OR_TIME = re.compile(r"\d(?:\d\d\d|:\d\d)")


@dataclass
class Edit:
    """A place where a text differs from an earlier one: its words `first` to `last`, both included, all in one line."""

    text: str
    num_words: int
    """In the whole text."""
    first: int
    last: int
    new_words: int
    """How many of them are not in the earlier text. That is 0 where words were only left out."""
    words_in_line: int
    # The rest counts characters of the text.
    start: int
    end: int
    line_start: int
    line_end: int

    def __post_init__(self) -> None:
        self.is_at_edge = self.first < EDGE_WORDS or self.last >= self.num_words - EDGE_WORDS
        self._is_content: bool | None = None

    @property
    def context_start(self) -> int:
        return max(self.line_start, self.start - CONTEXT_CHARACTERS)

    @cached_property
    def line(self) -> str:
        """Its line, cut to the edit's surroundings, since a whole book may be one line."""
        return self.text[self.context_start : min(self.line_end, self.end + CONTEXT_CHARACTERS)].rstrip()

    @property
    def is_in_short_line(self) -> bool:
        return self.words_in_line <= SHORT_LINE_WORDS

    @property
    def text_before(self) -> str:
        """The text just before the edit, also from earlier lines."""
        return self.text[max(self.start - CONTEXT_CHARACTERS, 0) : self.start]

    @property
    def is_content(self) -> bool:
        """Whether it changes what the text says, and not only a page's header, footer or date."""
        if self._is_content is None:
            is_frame = self.is_at_edge and self._is_in_header_or_footer() and not self._is_answer()
            self._is_content = not (is_frame or self._is_date_of_page())
        return self._is_content

    def _is_answer(self) -> bool:
        """Whether its line follows the label of a turn, or is a labelled value."""
        return line_kinds.ends_in_speaker(self.text, self.line_start) or self._is_labelled_value()

    def _is_labelled_value(self) -> bool:
        """Whether it lies at an edge in a field such as "Author: ...", which may be what a task asks for."""
        if not self.is_at_edge or self.line_end > self.end + CONTEXT_CHARACTERS:
            return False
        window_start = max(self.start - CONTEXT_CHARACTERS, 0)
        return line_kinds.is_in_field(self.text, window_start, self.start, self.line_end)

    def _is_in_header_or_footer(self) -> bool:
        if self.is_in_short_line:
            line = self.line.lstrip()
            may_be_title = self.line_end <= HEADER_CHARACTERS
            if line_kinds.is_header_or_footer(line) or (may_be_title and line_kinds.is_title(line)):
                return True
        # A header or footer may also have been joined to the body's line, so the edit is judged by itself.
        starts_sentence = self.first == 0 or bool(line_kinds.SENTENCE_END.search(self.text_before.rstrip(" ([")))
        is_all_new = self.new_words == self.last - self.first + 1
        is_passage_in_body = self.new_words >= PASSAGE_WORDS and not self.is_in_short_line
        is_addition = is_passage_in_body or (starts_sentence and is_all_new)
        added_text = self.text[self.start : self.end + 1].rstrip()
        return is_addition and not self.is_in_exchange() and line_kinds.is_header_or_footer(added_text)

    def _is_date_of_page(self) -> bool:
        """Whether it lies in a date or a time that is no part of a question, a turn or a request."""
        # The first tests only spare most edits the slow search for a whole date.
        if self.end - self.start > MAX_DATE_CHARACTERS or not line_kinds.DATE_WORD.match(self.text, self.start):
            return False
        if not YEAR_OR_TIME.search(self.text, max(self.start - YEAR_DISTANCE, 0), self.end + YEAR_DISTANCE):
            return False
        start = self.start - self.context_start
        end = self.end - self.context_start
        dates = line_kinds.DATE.finditer(self.line, end - MAX_DATE_CHARACTERS, start + MAX_DATE_CHARACTERS)
        is_date = any(date.start() <= start and end <= date.end() for date in dates)
        if not is_date or line_kinds.is_exchange(self.line) or line_kinds.has_speaker(self.text_before):
            return False
        return not (self.is_in_short_line and line_kinds.is_request_or_call(self.line))

    def is_in_exchange(self) -> bool:
        """Whether it lies in a question or a labelled turn, or at an edge just after one, where the answer stands."""
        last_character_of_line = self.text[max(self.line_end - 4, 0) : self.line_end].rstrip()[-1:]
        if line_kinds.QUESTION_MARK.match(last_character_of_line):
            return True
        if self.is_at_edge:
            return line_kinds.is_exchange(self.text_before) or line_kinds.is_exchange(self.line)
        return line_kinds.has_speaker(self.text_before)

    def is_in_request(self) -> bool:
        """Whether one word here can make the text another question. A short line at an edge may be an instruction."""
        may_be_instruction = self.is_in_short_line and (self.is_at_edge or self._is_in_inner_turn())
        return may_be_instruction or self.is_in_exchange() or self._is_labelled_value()

    def _is_in_inner_turn(self) -> bool:
        """Whether its line may be an unlabelled turn between shared texts, such as a prompt and a stock reply."""
        if line_kinds.CALL.search(self.line):
            return True
        # Indented code, comments and a novel's dialogue start with no letter or digit.
        if not self.text[self.line_start].isalnum() or self.words_in_line > SENTENCE_WORDS:
            return False
        is_dense = WORDS_PER_EDIT * self.new_words >= self.words_in_line
        is_rewritten_sentence = is_dense and line_kinds.SENTENCE_END.search(self.line)
        return bool(is_rewritten_sentence or line_kinds.REQUEST.match(self.line))

    def stands_apart(self) -> bool:
        """Whether a passage here would be an addition to the text, and no rewording within a paragraph."""
        is_new_sentence = 2 * self.new_words >= self.words_in_line and bool(line_kinds.SENTENCE_END.search(self.line))
        return self.is_at_edge or is_new_sentence or self.is_in_exchange()

    def is_whole_question(self) -> bool:
        """Whether it is all of a line that asks something, which typos never add up to."""
        return self.new_words == self.words_in_line > 1 and line_kinds.is_exchange(self.line)

    def is_number(self) -> bool:
        return self.text[self.start].isdigit() and self.text[self.end - 1].isdigit()


EditCluster = list[Edit]


def edits_of(later: Words, earlier: Words) -> list[Edit]:
    """Where `later` differs from `earlier`, in order."""
    from data_prep.dedup import alignment

    rows = alignment.find_edits(later.hashes, earlier.hashes, later.starts_line, earlier.starts_line)
    edits_only_last_word = len(rows) and rows[-1, 0] == len(later.hashes) - 1
    # A cut by length leaves half a word, which is no edit.
    if edits_only_last_word and is_cut_short(later, earlier):
        rows = rows[:-1]
    rows = alignment.locate_edits(rows, later.starts, later.ends, later.line_starts, later.first_words)
    return [Edit(later.text, len(later.hashes), *row) for row in rows.tolist()]


def is_cut_short(later: Words, earlier: Words) -> bool:
    """Whether `earlier` has the ending of `later`, and goes on from there."""
    ending = later.text[later.starts[-ENDING_WORDS:][0] : later.ends[-1]]
    return 0 <= earlier.text.rfind(ending) <= len(earlier.text) - len(ending) - MIN_CUT_CHARACTERS


def largest_content_edit(edits: list[Edit]) -> Edit | None:
    """The edit of content with the most new words. Sorting first spares the costly `is_content` for the others."""
    return next((edit for edit in sorted(edits, key=lambda edit: -edit.new_words) if edit.is_content), None)


def cluster_content_edits(edits: list[Edit]) -> list[EditCluster]:
    clusters: list[EditCluster] = []
    for edit in (edit for edit in edits if edit.is_content):
        if clusters and edit.first - clusters[-1][-1].last <= CLUSTER_GAP_WORDS:
            clusters[-1].append(edit)
        else:
            clusters.append([edit])
    return clusters


def count_new_words(edits: list[Edit]) -> int:
    return sum(edit.new_words for edit in edits)


def min_passage_words(num_small_edits: int) -> float:
    """How many new words make a passage in a text with so many typos. The more it has, the more fall together."""
    return PASSAGE_WORDS + math.log2(1 + num_small_edits)


def has_new_passage(clusters: list[EditCluster]) -> bool:
    """Whether the text has a passage of its own that stands apart, or much new text in passages anywhere."""
    min_words = min_passage_words(sum(count_new_words(cluster) < PASSAGE_WORDS for cluster in clusters))
    edits = [edit for cluster in clusters if count_new_words(cluster) >= min_words for edit in cluster]
    return count_new_words(edits) >= MUCH_NEW_WORDS or any(edit.stands_apart() for edit in edits)


def has_other_request(clusters: list[EditCluster], num_words: int) -> bool:
    """Whether small edits make a text of `num_words` words another question. There must be at least one cluster."""
    edits = [edit for cluster in clusters for edit in cluster]
    if any(edit.is_whole_question() for edit in edits):
        return True
    are_in_outer_sentence = edits[-1].last < SENTENCE_WORDS or edits[0].first >= num_words - SENTENCE_WORDS
    if count_new_words(edits) > 1 and are_in_outer_sentence:
        return True
    longest_untouched = max(end - start for start, end in pairwise([0, *(edit.first for edit in edits), num_words]))
    has_shared_passage = longest_untouched >= UNTOUCHED_SHARE * num_words
    # If a request was edited and the rest has typos all over, that is just one more. But one edit elsewhere is allowed
    # for, and any numbers: a prompt may name its user or its session.
    has_edited_request = False
    num_typos = 0
    for cluster in clusters:
        if any(edit.is_in_request() for edit in cluster):
            has_edited_request = True
        else:
            num_typos += not all(edit.is_number() for edit in cluster)
        if num_typos > 1 and not has_shared_passage:
            return False
    return has_edited_request


def asks_of_other_symbol(later: Words, earlier: Words) -> bool:
    """Whether two texts differ only in the case of one symbol in a question or a request, as Co does from CO."""
    if later.text == earlier.text or later.text.lower() != earlier.text.lower():
        return False
    lines = [pair for pair in zip(later.text.split("\n"), earlier.text.split("\n"), strict=True) if pair[0] != pair[1]]
    words = (zip(*(re.findall("[a-zA-Z]+", line) for line in pair), strict=False) for pair in lines)
    changed = {pair for line in words for pair in line if pair[0] != pair[1]}
    if len(changed) != 1 or not are_different_symbols(*changed.pop()):
        return False
    return any(line_kinds.is_exchange(line) or line_kinds.is_request_or_call(line) for line, _ in lines)


class Comparison:
    """How a text differs from an earlier one. The two must already be known to be much alike."""

    def __init__(self, later: Words, earlier: Words) -> None:
        self._later = later
        self._earlier = earlier
        self._edits = edits_of(later, earlier)
        self._largest = largest_content_edit(self._edits)

    def is_copy(self) -> bool:
        """Whether the later text adds nothing to the earlier."""
        if self._largest is None:
            return bool(self._edits) or not asks_of_other_symbol(self._later, self._earlier)
        # This settles most pairs under one prompt, and spares a look at their other edits.
        if self._largest.new_words >= min_passage_words(len(self._edits)) and self._largest.stands_apart():
            return False
        clusters = cluster_content_edits(self._edits)
        return not (has_new_passage(clusters) or has_other_request(clusters, len(self._later.hashes)))

    def distinguishing_keys(self) -> tuple[int, int]:
        """Two hashes, of which the later text's copies share one: of all its words, and of its largest edit."""
        whole_text = xxhash.xxh3_64_intdigest(self._later.hashes.data)
        if self._largest is None:
            return whole_text, whole_text
        edited = self._later.hashes[self._largest.first : self._largest.last + 1]
        return whole_text, xxhash.xxh3_64_intdigest(edited.data, xxhash.xxh3_64_intdigest(self._earlier.hashes.data))
