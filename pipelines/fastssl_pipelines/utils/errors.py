import difflib
from collections.abc import Iterable, Sequence


class UsageError(ValueError):
    """An error that the user can fix. The message is one line that names the cause and the fix."""

    # Whether this rank prints it. None until the ranks connect: all of them raise it then, and local rank 0 prints it.
    should_print: bool | None = None


class StorageError(Exception):
    """Object storage is unreachable or denies a request. The message is one line, without credentials.

    It is neither a UsageError nor an OSError, whose handlers treat data as missing or corrupt.
    """


def format_suggestion(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known), 1)
    return f": did you mean {matches[0]}?" if matches else ""


def format_truncated_list(names: Sequence[str], limit: int = 4) -> str:
    """Join the first `limit` names, and count the rest."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
