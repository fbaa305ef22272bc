"""Paths as a config spells them, so that one config works on every system."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator


def native_path(text: str) -> Path:
    """Takes both kinds of slash, and names in UTF-8 whatever the locale is."""
    if "\0" in text:
        raise ValueError("a path cannot hold the character \\0. Write a Windows path with / or in single quotes")
    native = os.fsdecode(text.replace("\\", "/").encode(errors="surrogateescape"))
    # Not `Path.expanduser`, which raises for a file called "~old.npz".
    return Path(os.path.expanduser(native))  # noqa: PTH111


def name_text(name: str) -> str:
    """A file's or folder's name as the text that a config would have for it, whatever the locale is."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _from_text(value: Any) -> Any:
    return native_path(value) if isinstance(value, str) else value


FilePath = Annotated[Path, BeforeValidator(_from_text)]
