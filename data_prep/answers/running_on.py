"""Where a model, having answered, goes on to a question of its own, as base models do."""

import re

from data_prep.answers.finding import REPLACES, TAG, is_marked, stated_answer
from data_prep.answers.replies import with_think_tags

NEW_QUESTION = re.compile(
    r"^[#*\[ ]*(?:Q|Question|Problem|Exercise|Example|问题|题目)(?: ?\d+)?(?:\**[:：\]]|[*. ]*$)"
    r"|^[#* ]*(?:User|Instruction)\**:|\bHuman:|(?<=\. )Q(?:uestion)?:"
    r"|<\|im_start\|>user|<\|user\|>|<\|endoftext\|>(?=\s*[^\s<])"
    r"|^(?=.*\d)(?=(?P<line>(?:Find|Solve|Compute|Evaluate|Simplify|Calculate|Determine) .*|.*[?？] *$))",
    re.MULTILINE,
)
SAME_SOLUTION = re.compile(r"\b(?:I|me|we|you|this|that|it|why|but|notice|note)\b", re.IGNORECASE)
"""A line that begins with such words asks about the answer, or offers more help."""
MAX_QUESTIONS = 20
"""How many candidates are looked at. The first new question comes early."""


def is_short_result(statement: str) -> bool:
    """Whether what follows a marker such as "Answer:" is a result, and not the start of the working."""
    return len(statement.split()) <= 3 and bool(re.search(r"\d|\A\W*\w+\W*\Z", statement))


def before_new_question(text: str) -> str | None:
    """The text up to a new question that follows an answer, or None if there is none."""
    text = with_think_tags(text)
    # What stands before the thinking is the prompt.
    start = text.find("</think>") + 1
    questions = [
        question
        for question in NEW_QUESTION.finditer(text, start)
        if text.rfind("<think>", 0, question.start()) <= text.rfind("</think>", 0, question.start())
    ]
    for question in questions[:MAX_QUESTIONS]:
        before = text[: question.start()].rstrip()
        if not (answer := stated_answer(before)):
            continue
        reply = before.rpartition("</think>")[2]
        is_stated = is_marked(reply) or TAG.search(reply)
        has_ended = is_stated and (not answer.ends_sentence or is_short_result(answer.value))
        if question["line"]:
            lead = " ".join(question["line"].split()[:3])
            is_doubt = SAME_SOLUTION.search(lead) or REPLACES.search(answer.text_after + lead)
            if has_ended and not is_doubt:
                return before
        elif has_ended or (before.endswith((".", "。")) and re.search(r"\d", answer.value)):
            return before
    return None
