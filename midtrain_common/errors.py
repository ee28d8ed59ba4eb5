"""The errors that reach the user as one message, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class MidtrainError(Exception):
    """A fault that the user can put right. The message names the cause and, where there is one, the remedy."""


class NotFound(MidtrainError):
    """A file or a model that this machine cannot find. Another, such as the cluster, may have it."""


class Damaged(MidtrainError):
    """A file is no longer what was written."""

    @staticmethod
    def rebuildable(path: Path, folder: Path | None = None) -> "Damaged":
        """Returns the error for a file that is written again once it is missing, or once all of its `folder` is."""
        return Damaged(f"{path} is damaged. Delete {folder or 'it'} and run again, and it is rebuilt.")


class NotBuiltYet(MidtrainError):
    """A read-only command needs something that `prepare` has not built yet."""


class Diverged(MidtrainError):
    """A stage's loss is not finite, or stays far above its trend."""


class Stopped(BaseException):
    """The run was asked to stop. Like KeyboardInterrupt, it passes through `except Exception`."""


@contextmanager
def error_context(key: str) -> Iterator[None]:
    """Puts the recipe's key `key` before the message of any MidtrainError from the block, unless it is there."""
    try:
        yield
    except MidtrainError as error:
        if not str(error).startswith(key):
            # Changed in place, since a subclass may take other arguments than a message.
            error.args = (f"{key}: {error}",)
        raise error from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns the sentence that ends a message about an unknown name: the closest known name, or else all of them."""
    choices = list(known)
    completions = [choice for choice in choices if choice.startswith(f"{name.lower()}_")]
    if close := get_close_matches(name.lower(), choices, n=1) or completions:
        return f"Did you mean '{close[0]}'?"
    return f"Known: {', '.join(choices) or 'none'}."
