"""Running a model call by call, on its own state."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Session
from qonnx_tools.graph.state import StatefulSession, state_pairs
from qonnx_tools.quality.probe import Call, Use

Rows = dict[str, Array]
"""For each tensor, a flat row for each call that is scored."""

Engine = Callable[[Sequence[Call]], Rows]
"""State carries on from one list of calls to the next."""


def scored(calls: Sequence[Call]) -> Array:
    return np.array([call.use is not Use.UNSCORED for call in calls])


def rare(calls: Sequence[Call]) -> Array:
    """For each call that is scored."""
    return np.array([call.use is Use.RARE for call in calls])[scored(calls)]


class OnnxEngine:
    def __init__(self, model: Model, names: Sequence[str], session: Session | None = None) -> None:
        """`session` runs the model, if it is not to run as it is written."""
        pairs = state_pairs(model.metadata)
        self._names = list(dict.fromkeys(names))
        if session is None:
            outputs = list(dict.fromkeys([*names, *pairs.values()]))
            session = Session(model.to_proto(), outputs or None, optimize=not model.is_quantized)
        self._session = StatefulSession(session, model, pairs)

    def __call__(self, calls: Sequence[Call], fixed: Mapping[str, Array] | None = None) -> Rows:
        """`fixed` feeds further inputs."""
        rows: dict[str, list[Array]] = {name: [] for name in self._names}
        for call in calls:
            if call.resets:
                self._session.reset()
            outputs = self._session.run({**call.feed, **(fixed or {})})
            if call.use is not Use.UNSCORED:
                for name, found in rows.items():
                    found.append(outputs[name].ravel())
        return {name: np.array(found) for name, found in rows.items()}
