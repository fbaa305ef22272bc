"""Values as people write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from qonnx_tools.errors import did_you_mean


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError(f'"{name}" cannot start names in C. Use letters, digits and _, as in "{c_name(name)}"')
    if name.lower() in _TAKEN_NAMES:
        raise ValueError(f'"{name}.h" would hide a header of the same name. Use "{c_name(name)}"')
    return name


_TAKEN_NAMES = {
    *("assert", "complex", "ctype", "errno", "features", "fenv", "float", "inttypes", "limits", "locale", "math"),
    *("setjmp", "signal", "stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "time", "wchar"),
    *("arduino", "main"),
}


def c_name(text: str) -> str:
    """The nearest name that suits both files and C."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = "_".join(re.findall(r"[A-Za-z0-9]+", letters))[:60].lower()
    return name if name[:1].isalpha() and name not in _TAKEN_NAMES else f"net_{name}".rstrip("_")


def chosen(value: Any, choices: Iterable[str]) -> str:
    """Takes a choice in any letter case, and with - or _."""
    known = {_plain(choice): choice for choice in choices}
    word = _plain(str(value))
    if word not in known:
        raise ValueError(f'unknown value "{value}". {did_you_mean(word, known.values())}')
    return known[word]


def one_of(choices: Sequence[str]) -> BeforeValidator:
    return BeforeValidator(lambda value: chosen(value, choices))


def _plain(word: str) -> str:
    return word.strip().lower().replace("_", "-").replace("+", "plus")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


OrOne = BeforeValidator(_listed)
"""Lets a single text stand for a list of it."""
Identifier = Annotated[str, AfterValidator(_identifier)]
