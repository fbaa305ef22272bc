"""The JSON schema of `passes.yaml`, for editors."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from qonnx_tools.config.schema import Config
from qonnx_tools.passes.registry import builtin_passes, recipes

_Schema = dict[str, Any]


def json_schema() -> _Schema:
    passes = builtin_passes()
    kinds: list[type[BaseModel]] = [Config, *passes.values()]
    references, combined = models_json_schema([(kind, "validation") for kind in kinds])
    definitions = combined["$defs"]
    schema: _Schema = definitions.pop(Config.__name__)

    # pydantic describes the validated values, and not the shorthands that the validators also take.
    properties = schema["properties"]
    for key in ("calibration", "evaluation"):
        properties[key]["anyOf"].insert(0, {"type": "string"})
    for key in ("outputs", "firmware", "plots", "plugins"):
        _allow_single_item(properties[key])
    options = {name: references[kind, "validation"] for name, kind in passes.items()}
    properties["passes"]["anyOf"] = [{"enum": list(recipes())}, _pass_list(options)]

    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return header | schema | {"title": "passes.yaml", "$defs": definitions}


def _allow_single_item(array: _Schema) -> None:
    item = array.pop("items")
    array["anyOf"] = [item, {"type": array.pop("type"), "items": item}]


def _pass_list(options: Mapping[str, _Schema]) -> _Schema:
    """`options` holds the schema of each built-in pass, by its name."""
    optional = {name: {"anyOf": [schema, {"type": "null"}]} for name, schema in options.items()}
    entries = [
        {"enum": list(options)},
        {"type": "string", "description": "A pass of your own, as module:Class or by its entry point."},
        {"type": "object", "properties": optional, "minProperties": 1, "maxProperties": 1},
    ]
    return {"type": "array", "items": {"anyOf": entries}}
