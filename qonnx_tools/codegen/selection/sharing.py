"""Pricing code that several layers share, for builds that are short of flash."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.selection.footprint import pieces_of
from qonnx_tools.program import Op
from qonnx_tools.program.ops import Conv

_ROUNDS = 2


class Choice(NamedTuple):
    kernel: Kernel[Any]
    cycles: float
    """Of all its runs."""
    share: float
    """Of its layer, if it is one row tile."""
    flash: float
    """What it is charged of the kernel's."""
    pressure: int
    price: float = 0
    """All that it costs but its pressure, in cycles."""


Choices = Mapping[Op, Sequence[Choice]]


def layer_of(op: Op) -> int:
    """The same for ops that share their weights."""
    return id(op.weights if isinstance(op, Conv) else op)


def with_shared_code(choices: Choices, flash_price: float) -> Choices:
    """Each layer pays a part of a routine: at first among all that could use it, and then among those that would."""
    choices = _with_one_common_routine(choices, flash_price)
    users = _users((op, choice) for op, each in choices.items() for choice in each)
    taken: dict[int, set[str]] | None = None
    for _ in range(1 + _ROUNDS):
        shared = {
            op: [_discounted(choice, users, None if taken is None else taken[layer_of(op)]) for choice in each]
            for op, each in choices.items()
        }
        best = {op: min(each, key=lambda choice: _price(choice, flash_price)) for op, each in shared.items()}
        users = _users(best.items())
        taken = _by_layer(best.items())
    return shared


def _price(choice: Choice, flash_price: float) -> float:
    return choice.cycles + flash_price * choice.flash


def _functions(kernel: Kernel[Any]) -> dict[str, int]:
    """The size of each by its text, without the common ones. Only a kernel that lists no routines is emitted for it."""
    if kernel.routines:
        return {routine.text: routine.size for routine in kernel.routines if routine not in kernel.common_routines}
    return {key: size for key, size in pieces_of(kernel).items() if isinstance(key, str)}


def _by_layer(choices: Iterable[tuple[Op, Choice]]) -> dict[int, set[str]]:
    routines: dict[int, set[str]] = {}
    for op, choice in choices:
        routines.setdefault(layer_of(op), set()).update(_functions(choice.kernel))
    return routines


def _users(choices: Iterable[tuple[Op, Choice]]) -> Counter[str]:
    return Counter(routine for routines in _by_layer(choices).values() for routine in routines)


def _discounted(choice: Choice, users: Counter[str], counted: set[str] | None) -> Choice:
    """`counted` are the routines among whose users this layer is already. By default, all."""
    spared = 0.0
    for text, size in _functions(choice.kernel).items():
        layers = users[text] + (counted is not None and text not in counted)
        spared += size * (1 - 1 / layers)
    return choice._replace(flash=choice.flash - spared * choice.share)


def _with_one_common_routine(choices: Choices, flash_price: float) -> Choices:
    """No layer pays for an unpacker. So the build as a whole takes the one that gains most, or none."""

    def with_only(common: Sequence[Routine]) -> Choices:
        return {
            op: [choice for choice in each if all(routine in common for routine in choice.kernel.common_routines)]
            for op, each in choices.items()
        }

    def price(common: Sequence[Routine]) -> float:
        prices = ([_price(choice, flash_price) for choice in each] for each in with_only(common).values())
        return sum(min(each, default=math.inf) for each in prices) + flash_price * sum(each.size for each in common)

    routines = {routine: None for each in choices.values() for one in each for routine in one.kernel.common_routines}
    return with_only(min([(), *((routine,) for routine in routines)], key=price))
