"""What a model's metadata says of the form that its inputs have in C."""

from collections.abc import Mapping

INTERLEAVED_KEY = "qonnx_tools.interleaved"
"""Metadata: a JSON object that gives, for some inputs, the axis that C stores last."""
SAMPLES_KEY = "qonnx_tools.integer_samples"
"""Metadata: a JSON object that gives, for some inputs, the integers that their data was made from."""
KEPT_SIGNS_KEY = "qonnx_tools.kept_signs"
"""Metadata: present if int8 was chosen for an input that uint8 would hold as it is."""


def keeps_signs(metadata: Mapping[str, str]) -> bool:
    return KEPT_SIGNS_KEY in metadata
