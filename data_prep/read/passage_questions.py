"""Questions on passages, from files with SQuAD's or HotpotQA's fields: as published, or with one question a row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from data_prep.read.inputs import find_inputs
from data_prep.read.readers import read_records
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json


@dataclass(frozen=True)
class PassageQuestion:
    name: str
    """Its id, or else its file and line."""
    question: str
    answers: tuple[str, ...]
    """Any of these is right. It is empty if the passages do not answer the question."""
    passages: tuple[str, ...]
    article: str
    """The title of the article that its passage is from, if the file tells."""


def question_rows(record: Json) -> Iterator[Json]:
    """Yields a row for each question of a record, which may be all of SQuAD's file, or one of its articles."""
    if "data" in record:
        for article in record["data"]:
            yield from question_rows(article)
    elif "paragraphs" in record:
        for paragraph in record["paragraphs"]:
            for question in paragraph["qas"]:
                yield question | {"context": paragraph["context"], "title": record.get("title")}
    else:
        yield record


def passages_in(context: Any) -> tuple[str, ...]:
    """Returns SQuAD's one passage, or HotpotQA's several, each under its title."""
    if isinstance(context, str):
        return (context,)
    if isinstance(context, dict):
        context = zip(context["title"], context["sentences"], strict=True)
    return tuple(f"{title}\n{''.join(sentences)}" for title, sentences in context)


def answers_in(row: Json) -> tuple[str, ...]:
    given = row["answers"] if "answers" in row else row["answer"]
    if isinstance(given, dict):
        given = given["text"]
    answers = [given] if isinstance(given, str) else given
    texts = (answer["text"] if isinstance(answer, dict) else answer for answer in answers)
    # An empty answer would be found in every reply.
    return tuple(dict.fromkeys(text for text in texts if text.strip()))


def read_passage_questions(patterns: Sequence[str]) -> list[PassageQuestion]:
    """Returns the questions of the files, those without an answer too."""
    questions = []
    for file in find_inputs(patterns):
        for record in read_records(file):
            try:
                for row in question_rows(record.fields()):
                    name = str(row.get("id") or row.get("_id") or record.place)
                    passages = passages_in(row["context"])
                    article = row.get("title") or ""
                    questions.append(PassageQuestion(name, row["question"].strip(), answers_in(row), passages, article))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                cause = f"it has no field {error}" if isinstance(error, KeyError) else "a field is of another type"
                raise MidtrainError(
                    f"{record.place}: {cause}. Expected 'question', 'context' and 'answers' or 'answer', "
                    "as SQuAD and HotpotQA have them."
                ) from None
    if not any(question.answers for question in questions):
        raise MidtrainError(f"{', '.join(patterns)} holds no question with an answer.")
    return questions
