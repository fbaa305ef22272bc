"""The one error type that users see."""

import difflib
from collections.abc import Iterable


class QonnxError(Exception):
    """A fault in what the user gave us. The message names the place, the cause and the way out."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with the closest choice, or with all of them."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(known)}."


def some_of(names: Iterable[str], most: int = 5) -> str:
    """The first few in quotes, and how many more there are."""
    quoted = [f'"{name}"' for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more
