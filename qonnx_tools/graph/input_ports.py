"""What a model's metadata says of the form that its inputs have in C."""

from collections.abc import Mapping

KEPT_SIGNS_KEY = "qonnx_tools.kept_signs"
"""Metadata: present if int8 was chosen for an input that uint8 would hold as it is."""


def keeps_signs(metadata: Mapping[str, str]) -> bool:
    return KEPT_SIGNS_KEY in metadata
