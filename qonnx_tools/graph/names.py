"""Unique names. graphsurgeon merges values of one name with only a warning, so every new name comes from here."""

from collections import Counter
from collections.abc import Iterable


class Names:
    """Values and nodes are named apart: exporters often give a node the name of its output."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._values = Counter(set(taken))
        self._nodes: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        return _take(hint, self._values)

    def fresh_node(self, hint: str) -> str:
        return _take(hint, self._nodes)

    def copy(self) -> "Names":
        twin = Names()
        twin._values = self._values.copy()
        twin._nodes = self._nodes.copy()
        return twin


def _take(hint: str, uses: Counter[str]) -> str:
    name = hint
    while name in uses:
        name = f"{hint}_{uses[hint]}"
        uses[hint] += 1
    uses[name] = 1
    return name
