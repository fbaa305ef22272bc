"""Writing the output folder so that nothing is lost: never over the user's own files, or over another model's."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from qonnx_tools.errors import QonnxError
from qonnx_tools.pipeline.manifest import Manifest, digest_of, digest_of_file
from qonnx_tools.pipeline.replacing import replace_files


def write_folder(
    folder: Path,
    owner: str,
    files: Mapping[str, bytes],
    inputs: Sequence[Path] = (),
    origin: str | None = None,
    common: Collection[str] = (),
) -> list[str]:
    """Puts `files` in the place of those that `owner` wrote before. Returns a warning for each file set aside.

    An owner's first word is the name of its model. `origin` is the name of the model's file, for `require_own_name`.
    The `common` files serve every model, so they replace those of other models, and stay until none wants them.
    """
    try:
        require_free(folder, files, inputs)
        manifest = Manifest.read(folder)
        digests = {name: digest_of(content) for name, content in files.items()}
        no_longer_written = {
            name: old
            for name, old in manifest.files.get(owner, {}).items()
            if name not in files and not _other_models(manifest.owners_of(name, old), owner)
        }
        stale = [path for path in _unchanged_files(folder, no_longer_written) if not _is_among(path, inputs)]
        moved, warnings = _set_aside(folder, owner, digests, manifest, common)
        manifest.renew({name: digests[name] for name in common})
        manifest.files[owner] = digests
        if origin is not None:
            manifest.origins[owner] = digest_of(origin.encode())
        replace_files(folder / f".staging-{owner}", files, manifest.to_bytes(), stale=stale, moved=moved)
    except OSError as error:
        raise QonnxError(f"{folder}: cannot write there: {error.strerror}. Its files are as they were.") from error
    return warnings


def require_free(folder: Path, names: Iterable[str], inputs: Sequence[Path]) -> None:
    if folder.exists() and not folder.is_dir():
        raise QonnxError(f"{folder}: a file, not a folder. Choose another `output:`.")
    for name in names:
        path = folder / name
        if _is_among(path, inputs):
            raise QonnxError(f"{path}: an input, which this run would overwrite. Choose another `output:` or `name:`.")
        if path.is_dir():
            raise QonnxError(f"{path}: a folder, where a file has to go. Move it, or choose another `output:`.")


def require_own_name(folder: Path, name: str, origin: str) -> None:
    """For a name that was made from `origin`, as the names of different files may reduce to the same one."""
    manifest = Manifest.read(folder)
    is_of_another = manifest.origins.get(name) not in (None, digest_of(origin.encode()))
    if is_of_another and _unchanged_files(folder, manifest.files.get(name, {})):
        raise QonnxError(
            f'{folder}: holds another model under the name "{name}", which "{origin}" would get too. Give this one'
            f" a `name:` or an `output:` of its own, or replace the other with `name: {name}`."
        )


def _set_aside(
    folder: Path, owner: str, new_digests: Mapping[str, str], manifest: Manifest, common: Collection[str]
) -> tuple[dict[Path, Path], list[str]]:
    """A new path and a warning for each file in the way that is the user's, or another model's, such as its report.

    The latter stays that model's in the manifest, so its next run clears it away.
    """
    moved = {}
    warnings = []
    for name, new_digest in new_digests.items():
        path = folder / name
        digest = digest_of_file(path)
        if digest == new_digest or not os.path.lexists(path):
            continue
        writers = manifest.owners_of(name, digest)
        others = _other_models(writers, owner)
        if not writers:
            moved[path] = _unused(path.with_name(f"{path.name}.orig"))
            warnings.append(f"{path} was not as we wrote it, so it is kept as {moved[path].name}.")
        elif others and name not in common:
            model = _model_of(others[0])
            moved[path] = _unused(path.with_name(f"{model}.{path.name}"))
            listed = manifest.files[others[0]]
            listed[moved[path].relative_to(folder).as_posix()] = listed.pop(name)
            warnings.append(f'{path} was that of the model "{model}", so it is kept as {moved[path].name}.')
    return moved, warnings


def _other_models(owners: Iterable[str], owner: str) -> list[str]:
    return [other for other in owners if _model_of(other) != _model_of(owner)]


def _model_of(owner: str) -> str:
    """It becomes part of a file's name, so a manifest that was edited must not make a path of it."""
    return Path(owner.partition(" ")[0]).name


def _unchanged_files(folder: Path, digests: Mapping[str, str]) -> list[Path]:
    return [folder / name for name, digest in digests.items() if digest_of_file(folder / name) == digest]


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def _unused(path: Path) -> Path:
    """The path itself, or with the first number after it that no file has."""
    candidate = path
    number = 0
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}{number}")
    return candidate
