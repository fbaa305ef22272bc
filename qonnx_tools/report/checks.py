"""Which code the self-check compared with the simulator, and why not the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Code = Literal["tuned", "portable"]

_PLACES = {"tuned": "under QEMU", "portable": "on this machine"}


@dataclass(frozen=True)
class Check:
    """None has failed, as that stops the run."""

    code: Code
    passed: bool
    why_skipped: str | None = None
    """With what to install."""

    @property
    def omission(self) -> str:
        return f"the {self.code} C was not checked: {self.why_skipped}"


def verdict(checks: Sequence[Check]) -> str:
    """What passed."""
    if not checks:
        return "turned off"
    passed = [f"the {check.code} C {_PLACES[check.code]}" for check in checks if check.passed]
    if not passed:
        return "skipped: no C was run"
    outcome = "passed" if len(passed) == len(checks) else "passed in part"
    verb = "give" if len(passed) > 1 else "gives"
    return f"{outcome}: {' and '.join(passed)} {verb} the simulator's bytes"
