"""The cheapest way to part a graph's vertices in two."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def source_side(edges: Iterable[tuple[Vertex, Vertex, float]], source: Vertex, sink: Vertex) -> set[Vertex]:
    """The smallest set with `source` but not `sink` for which the edges that leave it cost least, by Edmonds-Karp."""
    spare: dict[Vertex, dict[Vertex, float]] = defaultdict(lambda: defaultdict(float))
    for start, end, cost in edges:
        spare[start][end] += cost
    while True:
        reached_from = {source: source}
        waiting = deque([source])
        while waiting and sink not in reached_from:
            start = waiting.popleft()
            for end, capacity in spare[start].items():
                if capacity > 0 and end not in reached_from:
                    reached_from[end] = start
                    waiting.append(end)
        if sink not in reached_from:
            return set(reached_from)
        path = []
        end = sink
        while end != source:
            path.append((reached_from[end], end))
            end = reached_from[end]
        flow = min(spare[start][end] for start, end in path)
        for start, end in path:
            spare[start][end] -= flow
            spare[end][start] += flow
