"""What an output folder remembers of the runs that wrote to it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

MANIFEST = ".qonnx_tools.json"
_ORIGINS_KEY = ".origins"
"""The other keys are owners, none of which starts with a dot."""


@dataclass
class Manifest:
    files: dict[str, dict[str, str]] = field(default_factory=dict)
    """The digest of each file, by its owner and its path below the folder. A file that does not match is the user's."""
    origins: dict[str, str] = field(default_factory=dict)
    """For each owner, a digest of the name of the model file that it was converted from."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A damaged one counts as empty, which errs towards keeping files. Paths that leave the folder are dropped."""
        try:
            listed = json.loads((folder / MANIFEST).read_bytes())
            origins = dict(listed.pop(_ORIGINS_KEY, {}))
            files = {}
            for owner, digests in listed.items():
                files[owner] = {name: str(digest) for name, digest in digests.items() if _stays_inside(folder, name)}
        except (FileNotFoundError, ValueError, AttributeError, TypeError):
            return cls()
        return cls(files, origins)

    def to_bytes(self) -> bytes:
        return json.dumps(self.files | {_ORIGINS_KEY: self.origins}, indent=1, sort_keys=True).encode()

    def owners_of(self, name: str, digest: str | None) -> list[str]:
        """Those who wrote a file of this name and content."""
        return [owner for owner, digests in self.files.items() if digest and digests.get(name) == digest]

    def renew(self, digests: Mapping[str, str]) -> None:
        """For files that were replaced on behalf of all their owners."""
        for listed in self.files.values():
            listed.update({name: digest for name, digest in digests.items() if name in listed})


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_of_file(path: Path) -> str | None:
    return digest_of(path.read_bytes()) if path.is_file() else None


def _stays_inside(folder: Path, name: str) -> bool:
    root = folder.resolve()
    return root in (root / name).resolve().parents
