"""Figures as plain text, which reads the same in a terminal, a pipe and a log."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from qonnx_tools.quality.detections import Detections
from qonnx_tools.quality.sqnr import MAX_DECIBELS
from qonnx_tools.quality.tally import OutputError
from qonnx_tools.quantizer.allocation import TradeOff
from qonnx_tools.report.accuracy import Evaluation, Timings
from qonnx_tools.report.checks import verdict
from qonnx_tools.report.classes import ClassScores
from qonnx_tools.report.record import LayerRecord, OutputRecord
from qonnx_tools.report.report import Report
from qonnx_tools.report.resources import FloatUse, LayerCost, Resources
from qonnx_tools.targets import MemoryModel
from qonnx_tools.verify.profile import Profile

_LABEL_WIDTH = 12
_MAX_CELL_WIDTH = 48
_NOTABLE_SHARE = 0.01
"""Of a run's cycles. The summary leaves out what setting the inputs takes below it."""
_BASES = {"estimate": ("about ", ""), "bound": ("at most ", " (estimated, not linked)"), "linked": ("", " (linked)")}
"""What goes before and after a figure for flash or stack."""


class Line(NamedTuple):
    label: str
    text: str


def size(count: int) -> str:
    return f"{count:,} bytes" if count < 10 * 1024 else f"{count / 1024:,.1f} KB"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns of numbers are flush right, and None is left empty."""
    columns = []
    for index, title in enumerate(header):
        values = [row[index] for row in rows]
        cells = [title, *map(_cell, values)]
        width = max(map(len, cells))
        if any(isinstance(value, int | float) for value in values):
            columns.append([cell.rjust(width) for cell in cells])
        else:
            columns.append([cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.5g}"
    text = str(value).replace("\n", " ")
    if len(text) <= _MAX_CELL_WIDTH:
        return text
    half = _MAX_CELL_WIDTH // 2
    return f"{text[: half - 3]}...{text[-half:]}"


def labelled(lines: Iterable[Line]) -> str:
    return "\n".join(f"{line.label:<{_LABEL_WIDTH}}{line.text}" for line in lines)


def summary(report: Report) -> Iterator[Line]:
    if report.evaluation:
        yield from evaluation_lines(report.evaluation)
    if report.widened:
        yield Line("widened", report.widened)
    if report.narrowed:
        yield Line("narrowed", report.narrowed)
    if report.resources and report.memory:
        yield from resource_lines(report.resources, report.target, report.memory)
    yield from float_lines(report.floats)
    if report.checks is not None:
        yield Line("self-check", verdict(report.checks))
        for check in report.checks:
            if not check.passed:
                yield Line("not checked", f"the {check.code} C: {check.why_skipped}")
    if report.quantized:
        yield Line("findings", str(len(report.findings)) if report.findings else "none")
    elif not report.resources:
        changes = sum(len(log.changes) for log in report.passes)
        yield Line("changes", f"{changes}; nothing was quantized, so there is no C")


def trade_off_lines(trade_offs: Sequence[TradeOff]) -> Iterator[Line]:
    for number, each in enumerate(trade_offs):
        gain = "this run" if each.is_chosen else f"{each.gain_db:+.1f} dB"
        text = f"{each.flash:>9,} bytes {each.cycles:>13,} cycles {each.bits:4.1f} bits {gain:>9}"
        yield Line("", text) if number else Line("trade-offs", f"{text}  (estimates)")


def float_lines(floats: FloatUse | None) -> Iterator[Line]:
    if floats is None:
        return
    if floats.is_whole:
        yield Line("float", "the whole model computes in float32. The report has the cycles of each step")
    else:
        count = f"{len(floats.steps)} steps take" if len(floats.steps) > 1 else "1 step takes"
        yield Line("float", f"{count} {floats.share:.0%} of the cycles (modelled):")
        for name, cycles in sorted(floats.steps.items(), key=lambda step: -step[1]):
            yield Line("", f'about {cycles:,} for "{_cell(name)}"')
    if not floats.has_fpu:
        yield Line("no FPU", f"{floats.core} has none, so each float operation calls the compiler's library")


def evaluation_lines(evaluation: Evaluation) -> Iterator[Line]:
    samples = f"{evaluation.samples:,} {evaluation.kind}"
    if classes := evaluation.classes:
        original = classes.original
        quantized = classes.quantized
        if original and quantized:
            yield Line("accuracy", f"{quantized.top_1:.2%} (original: {original.top_1:.2%}) on {samples}")
            if quantized.top_k is not None:
                yield Line(f"top-{classes.k}", f"{quantized.top_k:.2%} (original: {original.top_k:.2%})")
        yield Line("agreement", f"{classes.agreement:.2%} of {samples} get the class that the original gives")
    for column in evaluation.regression.columns if evaluation.regression else ():
        rmse = f"{column.quantized.rmse:.4g} (original: {column.original.rmse:.4g})"
        mae = f"{column.quantized.mae:.4g} (original: {column.original.mae:.4g})"
        yield Line("RMSE", f'{rmse} and MAE {mae} for "{column.name}", on {samples}')
    for name, share in evaluation.indices.items():
        if classes is None or classes.output != name:
            yield Line("agreement", f'{share:.2%} of the values of "{name}" are the original\'s, on {samples}')
    for detections in evaluation.detections:
        yield from _detection_lines(detections, samples)
    for output in evaluation.outputs:
        figure = "no error" if output.sqnr_db == MAX_DECIBELS else f"{output.sqnr_db:.1f} dB"
        yield Line("SQNR", f"{figure} at {output.subject}{_pooled(output)}, on {samples}")


def _detection_lines(detections: Detections, samples: str) -> Iterator[Line]:
    place = f'at "{detections.node}", on {samples}'
    if not detections.original:
        yield Line("detections", f"the original has none and the result {detections.extra:,} {place}")
        return
    share = detections.found / detections.original
    yield Line("detections", f"{share:.1%} of the original's {detections.original:,} are found {place}")
    overlap = "" if detections.mean_iou is None else f"mean IoU {detections.mean_iou:.3f}; "
    yield Line("", f"{overlap}{detections.extra:,} extra; {detections.lost:,} clear ones are lost or made up")


def _pooled(output: OutputError) -> str:
    return f" ({output.pooled_db:.1f} dB for all of it)" if output.sqnr_db < output.pooled_db else ""


def timing_line(timings: Timings, samples: int) -> Line:
    original = f"{1000 * timings.original / samples:.3g} ms"
    quantized = f"{1000 * timings.quantized / samples:.3g} ms"
    return Line("time", f"{original} a sample for the original and {quantized} for the result, on this machine")


def confusion_table(classes: ClassScores) -> str:
    rows = [[name, *counts] for name, counts in zip(classes.names, classes.confusion or (), strict=False)]
    return table(["label \\ choice", *classes.names], rows)


def cost_table(layers: Sequence[LayerCost]) -> str:
    columns = {"layer": "name", "kernel": "method", "MACs": "macs", "cycles": "cycles"}
    if any(layer.stalls for layer in layers):
        columns["of them stalls"] = "stalls"
    columns |= {"flash": "flash", "RAM": "ram"}
    return table(list(columns), [[getattr(layer, field) for field in columns.values()] for layer in layers])


def resource_lines(used: Resources, target: str, memory: MemoryModel) -> Iterator[Line]:
    state = f", state {used.state:,}" if used.state else ""
    qualifier, remark = _BASES[used.basis]
    yield Line("flash", f"{qualifier}{size(used.flash)}{remark}")
    yield Line("RAM", f"{size(used.ram)}: arena {used.arena:,}{state}, stack {qualifier}{used.stack:,}{remark}")
    yield from _kept_inputs(used)
    yield Line("cycles", f"about {used.cycles:,} on {target} (modelled), for {used.macs:,} MACs")
    if memory.wait_states:
        yield Line("stalls", f"about {used.stalls:,} of those cycles, {_caches_at_start(is_warm=used.state > 0)}")
    yield from _worst_case(used)
    if used.steps:
        yield Line("steps", f"at most {used.steps:,}, the longest of about {used.step_cycles:,} cycles (modelled)")
    if used.cycles_from_floats > _NOTABLE_SHARE * used.cycles:
        yield Line("set inputs", setters_text(used))
    yield Line("memory", memory_text(memory))


def setters_text(used: Resources) -> str:
    integers = f", or {used.cycles_from_integers:,} from integers" if used.cycles_from_integers else ""
    return f"about {used.cycles_from_floats:,} more cycles from floats{integers} (modelled)"


def _kept_inputs(used: Resources) -> Iterator[Line]:
    if used.kept_inputs:
        yield Line("inputs", f"{size(used.kept_inputs)} in your own buffers, not counted in RAM")


def memory_text(memory: MemoryModel) -> str:
    if not memory.wait_states:
        return "no wait states"
    unit = "wait state" if memory.wait_states == 1 else "wait states"
    caches = f"{_cache_text(memory.code_cache)} for code, {_cache_text(memory.data_cache)} for constants"
    if memory.is_unified:
        caches = f"{_cache_text(memory.code_cache)} for code and constants"
    return f"flash with {memory.wait_states} {unit} for {memory.read_width} bytes; {caches}"


def _cache_text(nbytes: int) -> str:
    if not nbytes:
        return "no cache"
    return f"{nbytes:,} bytes of cache" if nbytes % 1024 else f"{nbytes // 1024:,} KB of cache"


def _caches_at_start(is_warm: bool) -> str:
    return "in steady state" if is_warm else "from empty caches"


def _worst_case(used: Resources) -> Iterator[Line]:
    if used.worst_cycles != used.cycles:
        yield Line(
            "at worst",
            f"about {used.worst_cycles:,} cycles (modelled), as some kernels' time depends on the data",
        )


def profile_text(counted: Profile, input_name: str, used: Resources) -> str:
    columns = {"layer": "name", "kernel": "method", "MACs": "macs", "instructions": "instructions", "cycles": "cycles"}
    if counted.memory.wait_states:
        columns |= {"of them stalls: code": "code_stalls", "constants": "constant_stalls"}
    rows = [
        [number, *(getattr(layer, field) for field in columns.values())] for number, layer in enumerate(counted.layers)
    ]
    lines = [
        *_executed_lines(counted, input_name),
        *_worst_case(used),
        Line("memory", memory_text(counted.memory)),
        Line("flash", f"{counted.flash:,} bytes"),
        Line("RAM", f"{counted.ram:,} bytes"),
        *_kept_inputs(used),
        Line("stack", f"{counted.stack:,} bytes"),
    ]
    return f"{table(['', *columns], rows)}\n\n{labelled(lines)}"


def _executed_lines(counted: Profile, input_name: str) -> Iterator[Line]:
    calls = ""
    if counted.calls > 1:
        calls = f"; the mean of calls {counted.warm_up_calls + 1:,} to {counted.warm_up_calls + counted.calls:,}"
    elif counted.warm_up_calls:
        calls = f"; call {counted.warm_up_calls + 1:,} after a reset"
    yield Line("executed", f"{counted.instructions:,} instructions, on {input_name}{calls}")
    yield Line("cycles", f"{counted.cycles:,} (modelled, with {counted.timing} timings)")
    if counted.memory.wait_states:
        parts = f"{counted.code_stalls:,} for code and {counted.constant_stalls:,} for constants"
        start = _caches_at_start(is_warm=counted.warm_up_calls > 0)
        yield Line("stalls", f"{counted.stalls:,} of those cycles, {start}: {parts}")
    if counted.unaligned_cycles:
        yield Line("unaligned", f"{counted.unaligned_cycles:,} of those cycles, for accesses that the bus splits")
    if counted.calls > 1:
        yield Line("longest", f"{counted.longest_call_cycles:,} cycles for one of those calls")


def record_table(layers: Iterable[LayerRecord], scaled_outputs: Iterable[OutputRecord]) -> str:
    header = ["", "layer", "op", "output", "scale", "zero", "fraction bits", "multipliers", "shift", "sum bits"]
    notes = [
        f'The output "{output.name}" is scaled again after its last layer. `--json` gives its real scales and offsets.'
        for output in scaled_outputs
    ]
    return "\n\n".join([table(header, [_record_row(layer) for layer in layers]), *notes])


def _record_row(layer: LayerRecord) -> list[object]:
    output = layer.output
    shape = "x".join(map(str, output.shape))
    return [
        layer.number,
        layer.name,
        layer.op,
        f"{shape} {output.type}",
        output.scale,
        output.zero_point,
        output.fractional_bits,
        _range_text(layer.multipliers) if layer.multipliers else None,
        layer.shift,
        layer.accumulator_bits,
    ]


def _range_text(values: Sequence[int]) -> str:
    low = min(values)
    high = max(values)
    return str(low) if low == high else f"{low} to {high}"
