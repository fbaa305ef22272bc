"""One function for each command, of the same name."""

import shlex
import textwrap
from argparse import Namespace
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from qonnx_tools.cli.answer import Answer, Status
from qonnx_tools.cli.starter import write_starter
from qonnx_tools.config import Job, load_job, make_job
from qonnx_tools.config.json_schema import json_schema
from qonnx_tools.config.reference import describe_pass, describe_recipes
from qonnx_tools.config.yaml_files import parse_yaml
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.passes.registry import builtin_passes, find_pass, installed_passes, load_passes
from qonnx_tools.pipeline.analyze import estimate
from qonnx_tools.pipeline.assess import compare_models, evaluator_for, findings_of
from qonnx_tools.pipeline.compiled import Compiled, compile_qdq
from qonnx_tools.pipeline.convert import Conversion, prepare_job
from qonnx_tools.pipeline.folder import write_folder
from qonnx_tools.pipeline.job import run_job
from qonnx_tools.report import text
from qonnx_tools.report.record import record_layers, record_tensors
from qonnx_tools.report.report import to_json
from qonnx_tools.report.resources import Resources, layer_costs
from qonnx_tools.verify import Emulator, Host, Machine, compare, emulator_for
from qonnx_tools.verify.profile import profile as profile_on

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_MOST_PRINTED_CLASSES = 20
_MOST_PRINTED_FINDINGS = 10


def init(options: Namespace) -> Answer:
    write_starter(options.to, options.model, options.target, options.calibration, options.evaluation)
    return Answer(f"Wrote {options.to}. Look it over, then: qonnx-tools run {options.to}", {"config": str(options.to)})


def run(options: Namespace) -> Answer:
    outcome = run_job(_job(options))
    report = outcome.report
    names = ", ".join(dict.fromkeys("".join(file.partition("/")[:2]) for file in outcome.files))
    lines = text.labelled([*text.summary(report), ("wrote", f"{outcome.folder}: {names}")])
    data = report.as_dict() | {"folder": str(outcome.folder), "files": outcome.files}
    notices = [*report.warnings, *map(str, report.findings[:_MOST_PRINTED_FINDINGS])]
    if len(report.findings) > _MOST_PRINTED_FINDINGS:
        notices.append(f"the report has {len(report.findings) - _MOST_PRINTED_FINDINGS} more findings.")
    return Answer(lines, data, notices)


def analyze(options: Namespace) -> Answer:
    job = _job(options)
    conversion = prepare_job(job)
    # On made-up data, the default recipe would take longer to reach the same layers.
    is_plain = job.config.passes == "int8" and job.config.calibration is None
    build = estimate(conversion, load_passes("fast") if is_plain else job.passes)
    layers, used = layer_costs(build), Resources.of(build)
    rows = ([layer.name, layer.method, layer.macs, layer.cycles, layer.flash, layer.ram] for layer in layers)
    table = text.table(["layer", "kernel", "MACs", "cycles", "flash", "RAM"], rows)
    lines = text.labelled([("converts", "yes"), *text.resource_lines(used, job.config.target)])
    return Answer(f"{table}\n\n{lines}", {"target": job.config.target, "resources": used, "layers": layers})


def evaluate(options: Namespace) -> Answer:
    job = _job(options)
    conversion = prepare_job(job)
    if conversion.evaluation is None:
        raise QonnxError("there is nothing to evaluate on. Give --data, or `evaluation:` in the config.")
    if options.quantized:
        evaluator = compare_models(conversion, load_model(options.quantized))
    else:
        conversion.run(job.passes)
        evaluator = evaluator_for(conversion)
    result, seconds = evaluator.evaluate(conversion.evaluation, options.top), evaluator.timings
    before, after = (f"{1000 * side / result.samples:.3g} ms" for side in (seconds.original, seconds.quantized))
    timing = "time", f"{before} a sample for the original and {after} for the simulated result, on this machine"
    parts = [text.labelled([*text.evaluation_lines(result), timing])]
    if result.classes and 0 < len(result.classes.names) <= _MOST_PRINTED_CLASSES:
        parts.append(text.confusion_table(result.classes))
    return Answer("\n\n".join(parts), asdict(result) | {"seconds": seconds}, conversion.warnings)


def check(options: Namespace) -> Answer:
    conversion = _quantized(options)
    findings = findings_of(conversion)
    unchecked = "" if conversion.samples else " Give --data to check for clipping too."
    lines = "\n".join(map(str, findings)) or f"No findings.{unchecked}"
    return Answer(lines, {"findings": findings}, conversion.warnings, Status.FINDINGS if findings else Status.DONE)


def verify(options: Namespace) -> Answer:
    conversion, compiled = _compiled(options)
    machines: dict[str, Machine] = {"portable C on this machine": Host()}
    if emulator := _emulator(options, compiled):
        machines[f"{conversion.settings.target} under QEMU"] = emulator
    for machine in machines.values():
        machine.check_tools()
    probes = compiled.probes(conversion.samples, options.samples, options.samples)
    for machine in machines.values():
        compare(compiled.program, compiled.generated, machine, probes)
    lines = "\n".join(f"{name}: the simulator's bytes, on {len(probes[0])} samples" for name in machines)
    return Answer(lines, {"verified": list(machines), "samples": len(probes[0])}, conversion.warnings)


def profile(options: Namespace) -> Answer:
    conversion, compiled = _compiled(options)
    if not (emulator := _emulator(options, compiled)):
        raise QonnxError("portable C has no board to be profiled on. Choose a processor with --target.")
    probes = compiled.probes(conversion.samples, 1, 1)
    compare(compiled.program, compiled.generated, emulator, probes)
    counted = profile_on(compiled.generated, emulator, probes)
    given = "the first sample of the data" if conversion.samples else "noise"
    return Answer(
        text.profile_text(counted, given, compiled.resources), asdict(counted) | {"input": given}, conversion.warnings
    )


def record(options: Namespace) -> Answer:
    conversion, compiled = _compiled(options)
    program, samples = compiled.build.program, conversion.samples
    layers = record_layers(program)
    lines, data = text.record_table(layers), {"layers": layers}
    if options.tensors:
        if not 0 <= options.sample < (count := len(samples) if samples else 1):
            raise QonnxError(f"there is no sample {options.sample}: the last is number {count - 1}.")
        files = record_tensors(program, compiled.probes(islice(samples or (), options.sample, None), 1, 0))
        files["record.json"] = f"{to_json(data)}\n".encode()
        conversion.warnings += write_folder(options.tensors, "the record", files)
        lines += f"\n\nWrote {len(files)} files to {options.tensors}."
    return Answer(lines, data, conversion.warnings)


def passes(options: Namespace) -> Answer:
    if options.name:
        about = describe_pass(options.name, find_pass(options.name))
        parts = [about.description]
        for option in about.options:
            choices = f" One of: {', '.join(map(str, option.choices))}." if option.choices else ""
            meaning = textwrap.fill(option.description + choices, 100, initial_indent="    ", subsequent_indent="    ")
            parts.append(f"  {option.name}: {option.default}\n{meaning}")
        return Answer("\n\n".join(parts), asdict(about))
    kinds = builtin_passes() | {name: find_pass(name) for name in installed_passes()}
    listed, recipes = [describe_pass(*entry) for entry in kinds.items()], describe_recipes()
    lines = ["Passes (`qonnx-tools passes NAME` explains the options):"]
    for about in listed:
        lines.append(f"  {about.name:<18}{about.description.partition(chr(10))[0]}")
        lines += [f"{'':<20}options: {', '.join(option.name for option in about.options)}"] * bool(about.options)
    lines += ["", "Recipes:", *(f"  {recipe.name:<18}{recipe.description}" for recipe in recipes)]
    return Answer("\n".join(lines), {"passes": listed, "recipes": recipes})


def schema(_: Namespace) -> Answer:
    data = json_schema()
    return Answer(to_json(data), data)


def _job(options: Namespace) -> Job:
    """Paths in options of their own start at the current folder, and those in --set at the config's."""
    is_config = options.source.suffix.lower() in _CONFIG_SUFFIXES
    keys: dict[str, Any] = {key: parse_yaml(value, f"--set {key}")[0] for key, value in options.set}
    for key in ("target", "passes", "name", "output", "calibration.path", "evaluation.path"):
        if (value := getattr(options, key.removesuffix(".path"), None)) is not None:
            moves = isinstance(value, Path) and is_config and options.source.parent != Path()
            keys[key] = value.absolute() if moves else value
    return load_job(options.source, keys) if is_config else make_job({"model": options.source} | keys)


def _quantized(options: Namespace) -> Conversion:
    """The passes run again, in memory. They give the same model as `run`, and it cannot be out of date."""
    job = _job(options)
    conversion = prepare_job(job)
    conversion.run(job.passes)
    conversion.require_quantized()
    return conversion


def _compiled(options: Namespace) -> tuple[Conversion, Compiled]:
    conversion = _quantized(options)
    return conversion, compile_qdq(conversion.reloaded(), conversion.settings)


def _emulator(options: Namespace, compiled: Compiled) -> Emulator | None:
    emulator = emulator_for(compiled.build.core)
    try:
        return emulator and replace(emulator, clang=options.clang, flags=tuple(shlex.split(options.cflags)))
    except ValueError as error:
        raise QonnxError(f"--cflags: {error}.") from error
