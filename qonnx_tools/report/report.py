"""Everything that a run has to say. It holds no time and no path, so equal runs give equal reports."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

from qonnx_tools.graph import Model
from qonnx_tools.passes.log import PassLog
from qonnx_tools.quantizer.allocation import TradeOff
from qonnx_tools.quantizer.check import Finding
from qonnx_tools.report.accuracy import Evaluation
from qonnx_tools.report.checks import Check, verdict
from qonnx_tools.report.noise import LayerNoise, Noise
from qonnx_tools.report.resources import FloatUse, LayerCost, Resources
from qonnx_tools.targets import MemoryModel

VERSION = 1
"""Of the layout of `report.json`."""


@dataclass(frozen=True)
class LayerRow:
    """A layer as the quantizer saw it, as the C runs it, or both."""

    name: str
    noise: LayerNoise | None
    cost: LayerCost | None

    @property
    def figures(self) -> dict[str, Any]:
        """Its entry in `report.json`."""
        figures = asdict(self.cost) if self.cost else {}
        if noise := self.noise:
            figures |= {
                "operator": noise.operator,
                "encoding": noise.encoding,
                "sqnr_db": noise.sqnr_db,
                "share": noise.share,
                "clipped": noise.clipped,
            }
        figures["name"] = self.name
        return figures


def join_layers(model: Model, noise: Noise | None, costs: Sequence[LayerCost]) -> list[LayerRow]:
    """In the order of the model's nodes, without the reshapes that cost nothing and add no noise."""
    traced = noise.layers if noise else []
    unclaimed = {cost.name: cost for cost in costs}
    rows = []
    for layer in traced:
        with_cost = [name for name in layer.nodes if name in unclaimed]
        cost = unclaimed.pop(with_cost[0]) if with_cost else None
        if cost or layer.share or not layer.only_moves:
            rows.append(LayerRow(layer.name, noise=layer, cost=cost))
    rows += [LayerRow(name, noise=None, cost=cost) for name, cost in unclaimed.items()]

    # The inputs come first, and names that the model does not have come last.
    positions = {value.name: -1 for value in model.inputs}
    positions |= {node.name: position for position, (_, node) in enumerate(model.walk())}
    return sorted(rows, key=lambda row: positions.get(row.name, len(positions)))


@dataclass(frozen=True)
class Report:
    name: str
    target: str
    quantized: bool
    passes: Sequence[PassLog]
    noise: Noise | None
    evaluation: Evaluation | None
    widened: str | None
    """What the `auto` recipe gave more bits, and at what cost."""
    narrowed: str | None
    """What was given fewer, to fit the flash."""
    trade_offs: Sequence[TradeOff]
    """Estimates for other limits on flash, and for other kernels. The run's own is among them."""
    resources: Resources | None
    floats: FloatUse | None
    """None if the C has no float step."""
    memory: MemoryModel | None
    """What the stalls assume. None if there is no C."""
    layers: Sequence[LayerRow]
    findings: Sequence[Finding]
    warnings: Sequence[str]
    checks: Sequence[Check] | None
    """Of the self-check. Empty if it was turned off, and None if there is no C."""

    @property
    def self_check(self) -> str | None:
        """The checks in words. It starts with "passed", "skipped" or "turned off"."""
        if self.checks is None:
            return None
        omissions = [check.omission.removesuffix(".") for check in self.checks if not check.passed]
        return "; ".join([verdict(self.checks), *omissions])

    def _noise_figures(self) -> dict[str, Any] | None:
        """The summary's figure. Where every output is an index, that of the scores behind them."""
        if self.evaluation and (worst := self.evaluation.worst):
            return {"samples": self.evaluation.samples, "sqnr_db": worst.sqnr_db}
        return {"samples": self.noise.samples, "sqnr_db": self.noise.traced_db} if self.noise else None

    def as_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "name": self.name,
            "target": self.target,
            "quantized": self.quantized,
            "noise": self._noise_figures(),
            "evaluation": asdict(self.evaluation) if self.evaluation else None,
            "widened": self.widened,
            "narrowed": self.narrowed,
            "trade_offs": [each._asdict() for each in self.trade_offs],
            "resources": asdict(self.resources) if self.resources else None,
            "floats": asdict(self.floats) if self.floats else None,
            "memory": asdict(self.memory) if self.memory else None,
            "self_check": self.self_check,
            "checks": [asdict(check) for check in self.checks or ()],
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(self.warnings),
            "layers": [row.figures for row in self.layers],
            "passes": [{"name": log.name, "changed": log.changes, "kept": log.refusals} for log in self.passes],
        }


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, default=_serializable)


def _serializable(value: Any) -> Any:
    """A dataclass or a numpy scalar, as plain values."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.item()
