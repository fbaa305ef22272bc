"""Finding and slicing the constants that an op holds in its fields."""

from collections.abc import Collection, Iterable
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from qonnx_tools.fixedpoint import Array, Multipliers

if TYPE_CHECKING:
    from qonnx_tools.program.op import Op

OpType = TypeVar("OpType", bound="Op")

_COMMON_FIELDS = ("name", "inputs", "output")


def is_scalar(value: object) -> bool:
    """Whether it certainly holds no table. What cannot be looked into, such as a function, may."""
    if isinstance(value, np.ndarray):
        return value.size <= 1
    if isinstance(value, tuple | list):
        return len(value) <= 1 and all(map(is_scalar, value))
    if is_dataclass(value):
        return all(is_scalar(getattr(value, field.name)) for field in fields(value))
    return value is None or isinstance(value, int | float | str | Enum | np.generic)


def has_other_tables(op: "Op", names: Collection[str]) -> bool:
    """Whether a field of the op's own, apart from those named, holds more than a scalar."""
    others = [field.name for field in fields(op) if field.name not in (*_COMMON_FIELDS, *names)]
    return not all(is_scalar(getattr(op, name)) for name in others)


def broadcasts(shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(result), strict=False)
    return len(shape) <= len(result) and all(size in (1, wanted) for size, wanted in sizes)


def broadcast_to_output(op: "Op", names: Iterable[str]) -> bool:
    """Whether each named field is a scalar, or an array or multipliers that broadcast to the op's output."""
    for name in names:
        value = getattr(op, name)
        array = value.values if isinstance(value, Multipliers) else value
        fits = broadcasts(array.shape, op.output.shape) if isinstance(array, np.ndarray) else is_scalar(array)
        if not fits:
            return False
    return True


def take_constants(op: OpType, names: Iterable[str], axis: int, positions: Array) -> OpType:
    """The op with the named fields cut down to some positions along one axis of its output."""
    from_end = axis - len(op.output.shape)  # Broadcasting aligns the last axes.

    def taken(value: Any) -> Any:
        if isinstance(value, Multipliers):
            return replace(value, values=taken(value.values))
        varies = np.ndim(value) >= -from_end and value.shape[from_end] > 1
        return value.take(positions, from_end) if varies else value

    return with_fields(op, **{name: taken(getattr(op, name)) for name in names})


def with_fields(op: OpType, **changes: Any) -> OpType:
    """`dataclasses.replace` for fields that the op's access vouches for, and that `Op` itself does not have."""
    return replace(op, **changes)
