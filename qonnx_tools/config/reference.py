"""Descriptions of keys, passes and recipes, taken from the classes that define them."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from qonnx_tools.config.yaml_files import parse_yaml
from qonnx_tools.passes.base import Pass
from qonnx_tools.passes.registry import recipes


@dataclass(frozen=True)
class Option:
    name: str
    default: str
    """As YAML. Empty if there is none."""
    choices: list[Any]
    description: str


@dataclass(frozen=True)
class PassReference:
    name: str
    description: str
    options: list[Option]


@dataclass(frozen=True)
class RecipeReference:
    name: str
    description: str
    passes: list[Any]


def options_of(kind: type[BaseModel]) -> list[Option]:
    schemas = kind.model_json_schema().get("properties", {})
    options = []
    for name, field in kind.model_fields.items():
        description = " ".join((field.description or "").split())
        options.append(Option(name, _default_text(field), _choices(schemas[name]), description))
    return options


def _default_text(field: FieldInfo) -> str:
    if field.is_required():
        return ""
    default = to_jsonable_python(field.get_default(call_default_factory=True))
    if default in (None, [], {}):
        return ""
    return json.dumps(default).strip('"')


def _choices(schema: dict[str, Any]) -> list[Any]:
    """Those of the value itself, of a list's items, and of each member of a union."""
    parts = [schema, schema.get("items", {}), *schema.get("anyOf", ())]
    return [choice for part in parts for choice in part.get("enum", ())]


def describe_pass(name: str, kind: type[Pass]) -> PassReference:
    return PassReference(name, inspect.cleandoc(kind.__doc__ or ""), options_of(kind))


def describe_recipes() -> list[RecipeReference]:
    found = []
    for name, path in recipes().items():
        text = path.read_text("utf-8")
        comment = " ".join(line.lstrip("# ") for line in text.splitlines() if line.startswith("#"))
        found.append(RecipeReference(name, comment, parse_yaml(text, name).content))
    return found
