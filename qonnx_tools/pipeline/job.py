"""A whole run: from a config to the files in its output folder."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from qonnx_tools.config import Config, Job
from qonnx_tools.errors import QonnxError
from qonnx_tools.firmware import is_common, package
from qonnx_tools.firmware.test_data import require_byte_labels
from qonnx_tools.passes.keep_float import keeps_float
from qonnx_tools.pipeline.assess import engine_for, evaluator, evaluator_for, findings_of, noise_of
from qonnx_tools.pipeline.compiled import Compiled
from qonnx_tools.pipeline.convert import Conversion, prepare_job
from qonnx_tools.pipeline.folder import require_free, require_own_name, write_folder
from qonnx_tools.pipeline.gate import require_quality
from qonnx_tools.pipeline.self_check import SelfCheck
from qonnx_tools.progress import activity
from qonnx_tools.report.checks import Check
from qonnx_tools.report.page import plotted_layers, render_page, unmatched_patterns
from qonnx_tools.report.report import Report, join_layers, to_json
from qonnx_tools.report.resources import FloatUse, layer_costs
from qonnx_tools.verify import MissingToolError
from qonnx_tools.verify.hosted import HostedModel, hosted


@dataclass(frozen=True)
class Outcome:
    report: Report
    folder: Path
    files: list[str]
    """Below the folder."""


def run_job(job: Job) -> Outcome:
    config = job.config
    conversion = prepare_job(job)
    _fail_early(job, conversion)
    conversion.run(job.passes)

    files = {_model_file(config, conversion.model.is_quantized, conversion.model.is_for_c): conversion.serialized}
    compiled = None
    if conversion.ships_c:
        with activity("Choosing kernels and planning memory"):
            compiled = conversion.compile()
        files |= compiled.files
        if config.firmware:
            files |= package(
                config.firmware,
                compiled.generated,
                compiled.program,
                self_test_inputs=compiled.test_inputs(conversion.samples),
                test_data=conversion.evaluation,
            )
    elif config.firmware or config.flash or config.ram:
        raise QonnxError(
            "`firmware:`, `flash:` and `ram:` are about C, but no pass quantizes the model. Add insert_qdq."
        )
    report = _report(conversion, compiled)
    files |= _report_files(report, compiled, config.plots)

    folder = job.path(config.output)
    common = list(filter(is_common, files))
    set_aside = write_folder(folder, config.prefix, files, _input_files(job), origin=config.model_name, common=common)
    warnings = [*conversion.warnings, *unmatched_patterns(report, config.plots), *set_aside]
    return Outcome(replace(report, warnings=warnings), folder, list(files))


def _fail_early(job: Job, conversion: Conversion) -> None:
    """Raises before the passes run what would otherwise be raised only after them."""
    config = job.config
    in_float = keeps_float(job.passes)
    quantizes = conversion.model.is_quantized or (any(step.quantizes for step in job.passes) and not in_float)
    is_for_c = conversion.model.is_for_c or (in_float and config.writes_c)
    require_free(job.path(config.output), [_model_file(config, quantizes, is_for_c)], _input_files(job))
    if not config.name:
        require_own_name(job.path(config.output), config.prefix, config.model_name)
    if "test_data" in config.firmware:
        require_byte_labels(conversion.evaluation)


def _model_file(config: Config, is_quantized: bool, is_for_c: bool) -> str:
    kind = "qdq" if is_quantized else "float" if is_for_c else "opt"
    return f"{config.prefix}.{kind}.onnx"


def _input_files(job: Job) -> list[Path]:
    config = job.config
    paths = [job.path(config.model)]
    for source in (config.calibration, config.evaluation):
        if source and source.path:
            paths.append(job.path(source.path))
    if job.document.path:
        paths.append(job.document.path)
    return paths


def _report(conversion: Conversion, compiled: Compiled | None) -> Report:
    settings = conversion.settings
    probe = conversion.probe
    # Compilers and QEMU are other processes, so they run while the figures are computed. Only this thread reads data.
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        building = self_check = None
        if compiled and settings.self_check:
            calls = len(probe) if probe and not conversion.context.windowed else 0
            building = pool.submit(stack.enter_context, hosted(compiled.for_host, calls))
            self_check = SelfCheck(compiled, conversion.samples, pool)
        noise = noise_of(conversion)
        findings = findings_of(conversion)
        model = None
        checks: list[Check] = []
        if self_check and building:
            with activity("Checking the C"):
                model, checks = _checked(self_check, building)
            conversion.warnings += self_check.warnings
        evaluation = None
        if probe:
            if conversion.model.postprocessing is None:
                judge = evaluator(conversion, engine_for(conversion, compiled, model))
            else:  # The C that ships does not show its boxes and scores.
                judge = stack.enter_context(evaluator_for(conversion))
            evaluation = judge.evaluate(probe)
            require_quality(conversion, evaluation)
    costs = layer_costs(compiled.build) if compiled else []
    return Report(
        name=settings.prefix,
        target=settings.target,
        quantized=conversion.model.is_quantized,
        passes=conversion.context.logs,
        noise=noise,
        evaluation=evaluation,
        widened=conversion.context.widened,
        narrowed=conversion.context.narrowed,
        trade_offs=conversion.context.trade_offs,
        resources=compiled.resources if compiled else None,
        floats=FloatUse.of(compiled.build, is_whole=not conversion.model.is_quantized) if compiled else None,
        memory=compiled.build.core.memory if compiled else None,
        layers=join_layers(conversion.comparable, noise, costs),
        findings=findings,
        warnings=_warnings_without_paths(conversion),
        checks=checks if compiled else None,
    )


def _checked(self_check: SelfCheck, building: Future[HostedModel]) -> tuple[HostedModel | None, list[Check]]:
    """The C as it was built for this machine, if it could be, and the outcome of the self-check."""
    try:
        model = building.result()
    except MissingToolError as error:
        return None, self_check.finish(error)
    return model, self_check.finish(model.machine)


def _warnings_without_paths(conversion: Conversion) -> list[str]:
    """Warnings start with the path of the data, which differs from one machine to the next."""
    warnings = conversion.warnings
    for samples in (conversion.evaluation, conversion.context.samples):
        if samples:
            name = Path(samples.source).name or samples.source
            warnings = [warning.replace(samples.source, name) for warning in warnings]
    return warnings


def _report_files(report: Report, compiled: Compiled | None, plots: Sequence[str]) -> dict[str, bytes]:
    page = render_page(report, compiled.build if compiled else None, plotted_layers(report, plots))
    return {
        "report.json": f"{to_json(report.as_dict())}\n".encode(),
        "report.html": page.encode(errors="backslashreplace"),
    }
