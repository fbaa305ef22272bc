"""Cutting a count of items into a loop and its remainder."""

from typing import NamedTuple


class LoopPart(NamedTuple):
    iterations: int
    size: int
    """The items that each iteration does."""


def split_loop(items: int, size: int) -> list[LoopPart]:
    """The main loop that does `size` items an iteration, and then the remainder. Neither is listed if it is empty."""
    iterations, remainder = divmod(items, size)
    parts = [LoopPart(iterations, size), LoopPart(1, remainder)]
    return [part for part in parts if part.iterations and part.size]
