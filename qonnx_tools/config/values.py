"""Values as people write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, FiniteFloat

from qonnx_tools.errors import did_you_mean

_RESERVED_NAMES = {
    *("assert", "complex", "ctype", "errno", "features", "fenv", "float", "inttypes", "limits", "locale", "math"),
    *("setjmp", "signal", "stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "time", "wchar"),
    *("arduino", "main"),
}
"""Names whose header would hide one of the C library's, or one that firmware projects have."""


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError(f'"{name}" cannot start names in C. Use letters, digits and _, as in "{c_name(name)}"')
    if name.lower() in _RESERVED_NAMES:
        raise ValueError(f'"{name}.h" would hide a header of the same name. Use "{c_name(name)}"')
    return name


def c_name(text: str) -> str:
    """The nearest name that suits both files and C."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    words = re.findall(r"[A-Za-z0-9]+", letters)
    name = "_".join(words)[:60].lower()  # With "net_" before it, it still has no more than 64 characters.
    if name[:1].isalpha() and name not in _RESERVED_NAMES:
        return name
    return f"net_{name}".rstrip("_")


def match_choice(value: Any, choices: Iterable[str]) -> str:
    """Takes a choice in any letter case, and with - or _."""
    known = {_normalized(choice): choice for choice in choices}
    word = _normalized(str(value))
    if word not in known:
        raise ValueError(f'unknown value "{value}". {did_you_mean(word, known.values())}')
    return known[word]


def one_of(choices: Sequence[str]) -> BeforeValidator:
    return BeforeValidator(lambda value: match_choice(value, choices))


def _normalized(word: str) -> str:
    return word.strip().lower().replace("_", "-").replace("+", "plus")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


ListOrSingle = BeforeValidator(_as_list)
"""Lets a single text stand for a list of it."""
Identifier = Annotated[str, AfterValidator(_identifier)]


def _without_decibels(value: object) -> object:
    return value.lower().removesuffix("db").strip() if isinstance(value, str) else value


Decibels = Annotated[FiniteFloat, BeforeValidator(_without_decibels)]
