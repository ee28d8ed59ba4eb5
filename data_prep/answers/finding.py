"""Finding the part of a solution that states its result."""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import itemgetter

from data_prep.answers.boxes import BOX, DISPLAY, Box, find_boxes
from data_prep.answers.parts import LABEL_ORDERS, labelled_parts
from data_prep.answers.reading import SENTENCE_END
from data_prep.answers.replies import reply_in

TAG = re.compile(r"<((?:final_)?answer)>", re.IGNORECASE)
BETWEEN_TAGS = re.compile(r"</answer>\s*(?:(?:,|or|and)\s*)?<answer>", re.IGNORECASE)
"""Tags that stand together are one answer, as boxes are."""
MARKER = re.compile(
    # Further up, #### starts a Markdown heading, unless a bare number follows.
    r"^#### *(?=\S.*\Z|[-$]*[\d,./]*\d *$)(?!step\b|\d+\. \D)|^(?-i:A): "
    r"|\banswers?(?: \((?:arabic numerals|yes or no)\))?(?: is\b| are\b|\**[:：]):?\**"
    r"|^[#* ]*(?:final )?answer\**$|(?:答案(?:是|为)?|故选)[:：]?",
    re.IGNORECASE | re.MULTILINE,
)
DISPLAYS = re.compile(rf"(?:{DISPLAY.pattern})(?:\s*(?:and|or)\s*(?:{DISPLAY.pattern}))*", re.DOTALL)
LIST_ITEMS = re.compile(r"(?:\s*^ *(?:[-*•]|\(?[a-z\d]\)|\d\.) +\S.*){2,}|\s*^ *[-*•] +\S.*", re.MULTILINE)
BULLET = re.compile(r"^ *(?:[-*•]|\(?[a-z\d]\)|\d\.) +", re.MULTILINE)
REMARK = re.compile(
    r"(?=[^\d$\\]*+\Z).*?\b(?:correct|right|consistent|reasonable|valid|verified|confirmed|same|in)\b", re.DOTALL
)
DENIAL = re.compile(r"\bnot\b|n't")
# Between two boxes, these say that the later takes the earlier one's place.
REPLACES = re.compile(
    r"\b(?:wrong|incorrect|mistakes?|error|wait|oops|actually|instead|correct(?:ed|ion)|final answers?|no)\b|</think>",
    re.IGNORECASE,
)
RETRACTION = re.compile(
    r"\b(?:wait|no|oops|actually|sorry|but)\b[ ,.!]+(?:"
    r"(?:that|this)(?: answer)?(?: is|['’]s| was) (?:wrong|incorrect|not right|not correct)"
    r"|I (?:have )?made (?:a mistake|an error)|I was wrong|I (?:forgot|missed|misread|miscalculated|overlooked)\b"
    r"|(?:it|that|this) should (?:be|have been) [-$\\\d])"
    r"|\b(?:this|that) (?:can['’]t|cannot) be (?:right|correct)"
    r"|\b(?:this|that|it|which)(?: answer| value| result)? (?:is not|isn['’]t|does not match|doesn['’]t match)"
    r" (?:(?:among|in|(?:one|any) of) )?(?:the|an|any) (?:given |answer |listed )?(?:option|choice)",
    re.IGNORECASE,
)
SUPPOSITION = re.compile(
    r"\b(?:if|whether|suppos(?:e|ing)|assum(?:e|ing)|(?:might|may|could|would) (?:think|say|guess))(?: that)?"
    r" (?:the|our|my) (?:final |correct )?\Z"
    r"|\b(?:wrong|incorrect|tempting|naive|previous|earlier) \Z"
    r"|(?<!\S)~~\**(?:(?:so|the|final|correct),? )*\Z",
    re.IGNORECASE,
)
"""After these words, and where it is struck out, "answer is" states no result."""
NEXT_SENTENCE = re.compile(rf"{SENTENCE_END.pattern}|。")
GOES_ON = re.compile(r"(?:[,;+=]|\band|\bor)\Z")
BREAKS_OFF = re.compile(r"[a-z] (?:to|and|or|the|of|we|is|are|then|so|that|with|by|for|which|because)\Z")
ENDS_A_LIST = re.compile(r"[.!?。][\s$]|\.\\[\])]|\b(?:so|thus|hence|therefore|then|which|gives)\b", re.IGNORECASE)
PART_LABEL = re.compile(r"(?:^|\s|\*)(?:\(?([a-h])\)|\(([iv]+)\)|[Pp]art (\w)\b)")
NUMBERED_LABEL = re.compile(rf"{PART_LABEL.pattern}|^\W*[(（](\d)[)）]", re.MULTILINE)
"""A number may also label a step on the way, so it only gives the order of boxes."""
NAME_BEFORE = re.compile(r"(?<![\w\\^+*/-])([a-zA-Z](?:_\w|_\{\w+\})?) *= *\Z")
BARE_VALUE = re.compile(r"-?[\d./]*\d")
NAMED_VALUE = re.compile(rf"\$?[^\W\d][\w{{}}]* ?= ?{BARE_VALUE.pattern}\$?\.?")
PLAN = re.compile(r"\W*(?:(?:Now|Next|First|Then),? )?(?i:let|suppose|assume|try|maybe|perhaps|step|we need to)\b")
"""A last sentence that begins like this is a step on the way, where the text was cut off."""
OPTION_WITH_TEXT = re.compile(
    r"[*( ]*([A-H])[.)]\** +(?=[^\W\d_]{2}|[-$]?\d)"
    # These go on to another option, reject this one, or begin the working.
    r"(?!(?i:or|and|is|incorrect|wrong|first|let|we|consider|step)\b)"
)
OPTION_LABEL = re.compile(r"^\W*[A-H][.)] |(?<![^\s(])[A-H]\)|\s[A-H]\. (?=[A-Z][a-z]+(?: [A-H]\.|$))", re.MULTILINE)
LONGEST_BARE_ANSWER = 80
LONGEST_RESTATEMENT = 40
MAX_REMARKS = 50
"""A text that speaks of its answer more often than this after giving it is stuck in a loop."""


@dataclass(frozen=True)
class StatedAnswer:
    """What a text gives as its result, with the text around it."""

    value: str
    text_before: str = ""
    text_after: str = ""
    ends_sentence: bool = True
    """False for a box, after which its sentence may go on."""


def final_answer(text: str, every_box: bool = False) -> str | None:
    """The value that `stated_answer` finds, or None."""
    answer = stated_answer(text, every_box)
    return answer.value if answer else None


def stated_answer(text: str, every_box: bool = False) -> StatedAnswer | None:
    """What the reply gives as its result, or None. One that breaks off has none, whatever number it last mentions.

    Boxes that stand together are one answer. With `every_box`, so are those further apart.
    """
    text = BETWEEN_TAGS.sub(", ", reply_in(text))
    if tags := list(TAG.finditer(text)):
        tagged = re.match(rf"(.*?)</{tags[-1][1]}>(.*)", text[tags[-1].end() :], re.DOTALL | re.IGNORECASE)
        if not tagged:
            return None
        inside = tagged[1].strip()
        after = tagged[2].strip()
        if (restated := marked_answer(after, every_box)) or not inside:
            return restated
        answer = marked_answer(inside, every_box) or StatedAnswer(inside)
        before = f"{text[: tags[-1].start()]}\n{answer.text_before}"
        return replace(answer, text_before=before, text_after=f"{answer.text_after}\n{after}")
    if is_marked(text):
        return marked_answer(text, every_box)
    parts = labelled_parts(text)
    if re.fullmatch(r"\$[^$]+\$", text) or (parts and all(map(is_bare, parts.values()))):
        return StatedAnswer(text)
    # Formulas without a relation, one a line, are no steps on the way.
    if re.fullmatch(r"(?:\$[^$=<>\n]+\$\n)+\$[^$=<>\n]+\$", text):
        return StatedAnswer(text.replace("\n", ", "))
    last = text.rpartition("\n")[2].strip()
    if last in ("\\]", "$$"):
        return StatedAnswer([last, *DISPLAY.findall(text)][-1])
    is_whole = last.endswith((".", "。", "!", "$", "\\]", "\\)")) or is_bare(text)
    sentences = SENTENCE_END.split(last)
    sentence = ([sentence for sentence in sentences if re.search(r"[\d$\\]", sentence)] or sentences)[-1]
    if not (last and is_whole) or PLAN.match(sentence):
        return None
    before, _, after = text.rpartition(sentence)
    return StatedAnswer(sentence, before, after)


def chosen_option(text: str) -> StatedAnswer | None:
    """The letter of an answer that quotes one option, as "B. Vitamin C" does, or None.

    It is for questions with options only, since "E. coli" has the same form.
    """
    reply = reply_in(text)
    answer = stated_answer(text) if is_marked(reply) or TAG.search(reply) else StatedAnswer(reply)
    if not answer or not (option := OPTION_WITH_TEXT.match(answer.value)):
        return None
    rest = answer.value[option.end() :]
    if OPTION_LABEL.search(rest):
        return None
    # The text after an answer starts at its second sentence, which may be the option's own words.
    after = answer.text_after if answer.text_after.lstrip().startswith(rest) else f"{rest}\n{answer.text_after}"
    return StatedAnswer(option[1], answer.text_before, after)


def is_marked(text: str) -> bool:
    """Whether the text has a box, or words such as "answer is"."""
    return bool(BOX.search(text) or MARKER.search(text))


def is_bare(text: str) -> bool:
    """Whether the text is an answer alone: one line, which is short or holds no sentence, and does not break off."""
    if "\n" in text or BREAKS_OFF.search(text):
        return False
    return len(text) <= LONGEST_BARE_ANSWER or not re.search(r"[a-z]{2} [a-z]{2}", text)


def marked_answer(text: str, every_box: bool) -> StatedAnswer | None:
    """The answer after the last marker, such as "answer is", or else in the last boxes. None if it is taken back."""
    boxes = find_boxes(text)
    for remarks, marker in enumerate(reversed(list(MARKER.finditer(text, boxes[-1].end if boxes else 0)))):
        if remarks > MAX_REMARKS:
            return None
        stated, end = statement_at(text, marker.end())
        # "This answer is correct" speaks of an earlier answer, and so does a long sentence after a box.
        is_remark = REMARK.match(SENTENCE_END.split(stated)[0]) and not DENIAL.search(stated)
        is_long = len(stated) > LONGEST_RESTATEMENT
        follows_box = boxes and not REPLACES.search(text, boxes[-1].end, marker.end() + LONGEST_RESTATEMENT)
        is_supposed = SUPPOSITION.search(text, max(marker.start() - 50, 0), marker.start())
        if is_remark or is_supposed or (is_long and follows_box):
            continue
        if not stated or RETRACTION.search(text, marker.end()):
            return None
        next_sentence = NEXT_SENTENCE.search(text, marker.end(), end)
        return StatedAnswer(stated, text[: marker.start()], text[next_sentence.end() if next_sentence else end :])
    if not boxes or RETRACTION.search(text, boxes[-1].end):
        return None
    value = boxed_answer(text, boxes, every_box)
    return StatedAnswer(value, text[: boxes[-1].start], text[boxes[-1].end :], ends_sentence=False) if value else None


def statement_at(text: str, start: int) -> tuple[str, int]:
    """The list, displayed formula or line that starts there, and where it ends."""
    if items := LIST_ITEMS.match(text, start):
        if labelled_parts(items[0]):
            return " ".join(items[0].split()), items.end()
        return ", ".join(BULLET.sub("", line) for line in items[0].splitlines() if line.strip()), items.end()
    rest = text[start:].lstrip()
    start = len(text) - len(rest)
    if displays := DISPLAYS.match(rest):
        return ", ".join(DISPLAY.findall(displays[0])), start + displays.end()
    lines = [line.strip() for line in rest.split("\n")]
    last = next((number for number, line in enumerate(lines) if not GOES_ON.search(line)), len(lines))
    further_value = NAMED_VALUE if NAMED_VALUE.fullmatch(lines[0]) else BARE_VALUE
    further_values = list(takewhile(further_value.fullmatch, lines[last + 1 :]))
    length = len("\n".join(rest.split("\n")[: last + 1 + len(further_values)]))
    return ", ".join([" ".join(lines[: last + 1]), *further_values]), start + length


def boxed_answer(text: str, boxes: list[Box], every_box: bool) -> str | None:
    """The last box and those that form a list with it, as one formula. Labelled parts make an ordered tuple."""
    if boxes[-1].content is None:
        return None
    first = len(boxes) - 1
    has_parts = False
    while first:
        gap = text[boxes[first - 1].end : boxes[first].start]
        is_part = bool(PART_LABEL.search(gap))
        continues_list = every_box or is_part or not ENDS_A_LIST.search(gap)
        if REPLACES.search(gap) or not continues_list:
            break
        first = first - 1
        has_parts = has_parts or is_part
    values = [box.content or "" for box in boxes[first:]]
    names = [NAME_BEFORE.search(text, max(box.start - 20, 0), box.start) for box in boxes[first:]]
    if len(values) > 1 and len({name[1] for name in names if name}) == len(values):
        values = [f"{name[1]} = {value}" for name, value in zip(names, values, strict=True) if name]
    labels = [label_before(text, boxes, index) for index in range(first, len(boxes))]
    # The b) of (a + b) looks like a label too.
    named = set(labels) - {""}
    if len(named) < 2 or not any(named == set(order[: len(named)]) for order in LABEL_ORDERS):
        labels = [""] * len(labels)
    # A value that is boxed twice counts once, with the unit that either box has. But two parts may have one value.
    distinct: dict[tuple[str, str], str] = {}
    for value, label, box in zip(values, labels, boxes[first:], strict=True):
        bare = re.sub(r"\s", "", value)
        is_new_part = has_parts and label and all(label != seen for seen, _ in distinct)
        key = (label, bare) if is_new_part else next((key for key in distinct if key[1] == bare), (label, bare))
        if box.unit or key not in distinct:
            distinct[key] = value + box.unit
    keys = sorted(distinct, key=itemgetter(0)) if all(label for label, _ in distinct) else list(distinct)
    listed = ", ".join(distinct[key] for key in keys)
    return f"$({listed})$" if has_parts and len(keys) > 1 else f"${listed}$"


def label_before(text: str, boxes: list[Box], index: int) -> str:
    """The last label of a part, such as the b of "(b)", between a box and the one before it, or an empty string."""
    labels = NUMBERED_LABEL.findall(text[boxes[index - 1].end if index else 0 : boxes[index].start])
    return "".join(labels[-1]).lower() if labels else ""
