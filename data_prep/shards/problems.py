"""How a shard holds a problem: as a document of its prompt and its reference, with a note that has both as text."""

from typing import TypedDict

PROBLEM = "problem"
"""The note's name."""


class ProblemNote(TypedDict):
    prompt: str
    """Without any chat template."""
    reference: str
    """The right answer, or the tests."""
    has_tests: bool
