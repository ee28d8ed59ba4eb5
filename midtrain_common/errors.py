"""The errors that reach the user as one message, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class MidtrainError(Exception):
    """Something that the user can put right. The message names the cause and, where there is one, the remedy."""


class NotFound(MidtrainError):
    """A file or a model that this machine cannot find. Another, such as the cluster, may have it."""


class NotBuiltYet(MidtrainError):
    """Something that `prepare` makes, asked for by a command that only looks."""


class Stopped(BaseException):
    """The run was asked to stop. Like KeyboardInterrupt, it passes through `except Exception`."""


@contextmanager
def error_context(key: str) -> Iterator[None]:
    """Starts an error's message with the recipe's key."""
    try:
        yield
    except MidtrainError as error:
        raise (error if str(error).startswith(key) else type(error)(f"{key}: {error}")) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    choices = list(known)
    if close := get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Known: {', '.join(choices) or 'none'}."
