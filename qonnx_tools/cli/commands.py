"""One function for each command, of the same name."""

import shlex
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from qonnx_tools.cli.answer import Answer, Status
from qonnx_tools.cli.listing import pass_text, passes_text
from qonnx_tools.cli.starter import write_starter
from qonnx_tools.config import Job, load_job, make_job
from qonnx_tools.config.json_schema import json_schema
from qonnx_tools.config.reference import describe_pass, describe_recipes
from qonnx_tools.config.schema import DEFAULT_RECIPE
from qonnx_tools.config.yaml_files import parse_yaml
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.passes.registry import builtin_passes, find_pass, installed_passes, load_passes
from qonnx_tools.pipeline.analyze import estimate
from qonnx_tools.pipeline.assess import compare_models, evaluator_for, findings_of
from qonnx_tools.pipeline.compiled import Compiled
from qonnx_tools.pipeline.convert import Conversion, prepare_job
from qonnx_tools.pipeline.folder import write_folder
from qonnx_tools.pipeline.footprint import resources_of
from qonnx_tools.pipeline.job import run_job
from qonnx_tools.report import text
from qonnx_tools.report.record import record_layers, record_scaled_outputs, record_tensors
from qonnx_tools.report.report import to_json
from qonnx_tools.report.resources import FloatUse, layer_costs
from qonnx_tools.targets import PORTABLE
from qonnx_tools.verify import Emulator, Host, Machine, compare, emulator_for
from qonnx_tools.verify.profile import profile as profile_on

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_KEY_OF_OPTION = {
    "target": "target",
    "passes": "passes",
    "name": "name",
    "output": "output",
    "calibration": "calibration.path",
    "evaluation": "evaluation.path",
}
_MAX_PRINTED_CLASSES = 20
_MAX_PRINTED_FINDINGS = 10


def init(options: Namespace) -> Answer:
    path = options.to
    write_starter(
        path, options.model, target=options.target, calibration=options.calibration, evaluation=options.evaluation
    )
    return Answer(f"Wrote {path}. Look it over, then: qonnx-tools run {path}", {"config": str(path)})


def run(options: Namespace) -> Answer:
    outcome = run_job(_job(options))
    report = outcome.report
    written = ", ".join(_top_level_names(outcome.files))
    lines = [*text.summary(report), *text.trade_off_lines(report.trade_offs)]
    summary = text.labelled([*lines, text.Line("wrote", f"{outcome.folder}: {written}")])
    data = report.as_dict() | {"folder": str(outcome.folder), "files": outcome.files}
    warnings = [*report.warnings, *map(str, report.findings[:_MAX_PRINTED_FINDINGS])]
    if len(report.findings) > _MAX_PRINTED_FINDINGS:
        warnings.append(f"the report has {len(report.findings) - _MAX_PRINTED_FINDINGS} more findings.")
    return Answer(summary, data, warnings)


def analyze(options: Namespace) -> Answer:
    job = _job(options)
    conversion = prepare_job(job)
    steps = job.passes
    if job.config.passes in (DEFAULT_RECIPE, "int8") and job.config.calibration is None:
        # On made-up data, these would take longer to reach the same layers, and widths could only be guessed.
        steps = load_passes("fast")
    build, footprint = estimate(conversion, steps)
    layers = layer_costs(build)
    resources = resources_of(build, footprint)
    costs = text.resource_lines(resources, job.config.target, build.core.memory)
    floats = FloatUse.of(build, is_whole=not conversion.model.is_quantized)
    totals = text.labelled([text.Line("converts", "yes"), *costs, *text.float_lines(floats)])
    data = {"target": job.config.target, "memory": build.core.memory, "resources": resources, "layers": layers}
    return Answer(f"{text.cost_table(layers)}\n\n{totals}", data)


def evaluate(options: Namespace) -> Answer:
    job = _job(options)
    conversion = prepare_job(job)
    if conversion.evaluation is None:
        raise QonnxError("there is nothing to evaluate on. Give --data, or `evaluation:` in the config.")
    if options.quantized:
        prepared = compare_models(conversion, load_model(options.quantized))
    else:
        conversion.run(job.passes)
        prepared = evaluator_for(conversion)
    assert conversion.probe
    with prepared as evaluator:
        result = evaluator.evaluate(conversion.probe, options.top)
    parts = [text.labelled([*text.evaluation_lines(result), text.timing_line(evaluator.timings, result.samples)])]
    if result.classes and 0 < len(result.classes.names) <= _MAX_PRINTED_CLASSES:
        parts.append(text.confusion_table(result.classes))
    return Answer("\n\n".join(parts), asdict(result) | {"seconds": evaluator.timings}, conversion.warnings)


def check(options: Namespace) -> Answer:
    conversion = _quantized(options)
    findings = findings_of(conversion)
    data = {"findings": findings}
    if findings:
        return Answer("\n".join(map(str, findings)), data, conversion.warnings, Status.FINDINGS)
    message = "No findings."
    if not conversion.samples:
        message += " Give --data to check for clipping too."
    return Answer(message, data, conversion.warnings)


def verify(options: Namespace) -> Answer:
    conversion, compiled = _compiled(options)
    machines: dict[str, Machine] = {"portable C on this machine": Host()}
    if emulator := _emulator(options, compiled):
        machines[f"{conversion.settings.target} under QEMU"] = emulator
    for machine in machines.values():
        machine.check_tools()
    inputs = compiled.test_inputs(conversion.samples, real=options.samples, random=options.samples)
    for machine in machines.values():
        generated = compiled.for_host if isinstance(machine, Host) else compiled.generated
        compare(compiled.program, generated, machine, inputs)
    count = len(inputs[0])
    lines = [f"{name}: the simulator's bytes, on {count} samples" for name in machines]
    if not emulator and conversion.settings.target != PORTABLE.name:
        lines.append(f"{conversion.settings.target} has no emulator. `firmware: self_test` checks the C on a board.")
    return Answer("\n".join(lines), {"verified": list(machines), "samples": count}, conversion.warnings)


def profile(options: Namespace) -> Answer:
    conversion, compiled = _compiled(options)
    emulator = _emulator(options, compiled)
    if emulator is None:
        raise QonnxError(
            f"the target {conversion.settings.target} has no emulator to be profiled on. Choose a processor that "
            "has one with --target, or estimate the cycles with `analyze`, or time them on a board with the hooks."
        )
    emulator.check_tools()
    inputs = compiled.test_inputs(conversion.samples, real=1, random=1)
    compare(compiled.program, compiled.generated, emulator, inputs)
    counted = profile_on(compiled.generated, emulator, inputs)
    input_name = "the first sample of the data" if conversion.samples else "noise"
    figures = text.profile_text(counted, input_name, compiled.resources)
    return Answer(figures, asdict(counted) | {"input": input_name}, conversion.warnings)


def record(options: Namespace) -> Answer:
    conversion, compiled = _compiled(options)
    program = compiled.build.program
    layers = record_layers(program)
    outputs = record_scaled_outputs(program)
    table = text.record_table(layers, outputs)
    data = {"layers": layers, "scaled_outputs": outputs}
    if not options.tensors:
        return Answer(table, data, conversion.warnings)

    samples = conversion.samples
    count = len(samples) if samples else 1  # Without data, sample 0 is noise.
    if not 0 <= options.sample < count:
        raise QonnxError(f"there is no sample {options.sample}: the last is number {count - 1}.")
    from_sample_on = islice(samples or (), options.sample, None)
    files = record_tensors(program, compiled.test_inputs(from_sample_on, real=1, random=0))
    files["record.json"] = f"{to_json(data)}\n".encode()
    conversion.warnings += write_folder(options.tensors, "the record", files)
    return Answer(f"{table}\n\nWrote {len(files)} files to {options.tensors}.", data, conversion.warnings)


def passes(options: Namespace) -> Answer:
    if options.name:
        reference = describe_pass(options.name, find_pass(options.name))
        return Answer(pass_text(reference), asdict(reference))
    kinds = builtin_passes() | {name: find_pass(name) for name in installed_passes()}
    references = [describe_pass(name, kind) for name, kind in kinds.items()]
    recipes = describe_recipes()
    return Answer(passes_text(references, recipes), {"passes": references, "recipes": recipes})


def schema(_: Namespace) -> Answer:
    data = json_schema()
    return Answer(to_json(data), data)


def _top_level_names(files: Iterable[str]) -> list[str]:
    """A folder is named once, as `folder/`, for all the files below it."""
    names = []
    for file in files:
        first, slash, _ = file.partition("/")
        names.append(first + slash)
    return list(dict.fromkeys(names))


def _job(options: Namespace) -> Job:
    """Paths in options of their own start at the current folder, and those in --set at the config's."""
    is_config = options.source.suffix.lower() in _CONFIG_SUFFIXES
    is_config_elsewhere = is_config and options.source.parent != Path()
    keys: dict[str, Any] = {key: parse_yaml(value, f"--set {key}").content for key, value in options.set}
    for option, key in _KEY_OF_OPTION.items():
        value = getattr(options, option, None)  # Only `run` has --name and --output.
        if isinstance(value, Path) and is_config_elsewhere:
            value = value.absolute()
        if value is not None:
            keys[key] = value
    if is_config:
        return load_job(options.source, keys)
    return make_job({"model": options.source} | keys)


def _quantized(options: Namespace) -> Conversion:
    """The passes run again, in memory. They give the same model as `run`, and it cannot be out of date."""
    job = _job(options)
    conversion = prepare_job(job)
    conversion.run(job.passes)
    conversion.require_for_c()
    return conversion


def _compiled(options: Namespace) -> tuple[Conversion, Compiled]:
    conversion = _quantized(options)
    return conversion, conversion.compile()


def _emulator(options: Namespace, compiled: Compiled) -> Emulator | None:
    emulator = emulator_for(compiled.build.core)
    if emulator is None:
        return None
    try:
        flags = shlex.split(options.cflags)
    except ValueError as error:
        raise QonnxError(f"--cflags: {error}.") from error
    return replace(emulator, clang=options.clang, flags=tuple(flags))
