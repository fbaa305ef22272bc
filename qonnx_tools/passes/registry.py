"""Finding passes and recipes by name."""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import ValidationError
from ruamel.yaml import YAML

from qonnx_tools import passes
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.passes.base import Pass

ENTRY_POINT_GROUP = "qonnx_tools.passes"

PassEntry = str | Mapping[str, Any] | Pass
"""The name of a pass or a recipe, a mapping of a pass's name to its options, or a pass that is ready."""


class PassListError(QonnxError):
    """`location` is the path of indices and keys from the list to the fault, for finding its line."""

    def __init__(self, message: str, location: Sequence[int | str] = ()) -> None:
        super().__init__(message)
        self.location = tuple(location)


@cache
def _builtin_names() -> list[str]:
    return [entry.name for entry in pkgutil.iter_modules(passes.__path__) if not entry.ispkg]


def _builtin(name: str) -> type[Pass] | None:
    if name not in _builtin_names():
        return None
    module = importlib.import_module(f"{passes.__name__}.{name}")
    for item in vars(module).values():
        if _is_pass(item) and item.__module__ == module.__name__:
            return item
    return None


def _is_pass(item: object) -> TypeGuard[type[Pass]]:
    return isinstance(item, type) and issubclass(item, Pass) and not inspect.isabstract(item)


@cache
def builtin_passes() -> dict[str, type[Pass]]:
    return {name: found for name in _builtin_names() if (found := _builtin(name))}


def installed_passes() -> dict[str, str]:
    """The passes that other packages offer as entry points, each as `module:Class`."""
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}


@cache
def recipes() -> dict[str, Path]:
    package = Path(passes.__file__).parents[1]
    # A wheel holds them inside the package, and a checkout beside it.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "passes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_pass(name: str) -> type[Pass]:
    """By its built-in name, as `module:Class`, or by the name of an entry point."""
    if found := _builtin(name):
        return found
    target = name if ":" in name else installed_passes().get(name)
    if target is None:
        hint = did_you_mean(name, [*builtin_passes(), *installed_passes(), *recipes()])
        if name in recipes():
            hint = f'"{name}" is a recipe, which takes no options. List its passes instead.'
        raise QonnxError(f'unknown pass "{name}". {hint}')
    try:
        item = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise QonnxError(f'cannot load the pass "{name}": {error}. Its module must be importable.') from error
    if not _is_pass(item):
        raise QonnxError(f'"{name}" is not a pass. Derive it from qonnx_tools.passes.base.Pass and define `apply`.')
    return item


def load_passes(listed: str | Sequence[PassEntry]) -> list[Pass]:
    """The passes of a recipe, or of a list as `passes.yaml` has it."""
    if not isinstance(listed, str):
        return [step for index, entry in enumerate(listed) for step in _load_entry(entry, index)]
    if listed.lower() not in recipes():
        raise PassListError(f'unknown recipe "{listed}". {did_you_mean(listed, recipes())}')
    return load_passes(_recipe_entries(listed.lower()))


@cache
def _recipe_entries(name: str) -> tuple[PassEntry, ...]:
    return tuple(YAML(typ="safe").load(recipes()[name].read_bytes()))


def _load_entry(entry: PassEntry, index: int) -> list[Pass]:
    if isinstance(entry, Pass):
        return [entry]
    if isinstance(entry, str) and entry in recipes():
        return load_passes(entry)
    name: object = entry
    options: object = None
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, options),) = entry.items()
    if not isinstance(name, str) or not isinstance(options, Mapping | None):
        raise PassListError("write each pass as `- name` or as `- name: {option: value}`.", [index])
    try:
        kind = find_pass(name)
    except QonnxError as error:
        raise PassListError(str(error), [index]) from error
    try:
        return [kind.model_validate(options or {})]
    except ValidationError as error:
        fault = error.errors()[0]
        raise PassListError(_explain(kind, name, fault), [index, name, *fault["loc"]]) from error


def _explain(kind: type[Pass], name: str, fault: Mapping[str, Any]) -> str:
    option = ".".join(map(str, fault["loc"]))
    if fault["type"] != "extra_forbidden":
        reason = fault["msg"].removeprefix("Value error, ")
        place = f'the pass "{name}", option "{option}"' if option else f'the pass "{name}"'
        return f"{place}: {reason[0].lower()}{reason[1:]}."
    hint = did_you_mean(str(fault["loc"][-1]), kind.model_fields) if kind.model_fields else "It takes none."
    return f'the pass "{name}" has no option "{option}". {hint}'
