"""Comparing the C with the simulator before it is handed over: the tuned C under QEMU, and the portable C here."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace

from qonnx_tools.data import Feed
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.pipeline.compiled import Compiled
from qonnx_tools.report.checks import Check, Code
from qonnx_tools.verify import Host, MissingToolError, emulator_for
from qonnx_tools.verify.compare import Comparison
from qonnx_tools.verify.machines import BoardTooSmallError, InconclusiveError, complaint

# The limit on time only ends a hang. These are over ten times what a loaded two-core machine needs.
_LEAST_SECONDS = 60
_CYCLES_A_SECOND = 2_000_000
_SOURCE_BYTES_A_SECOND = 200_000

_WAYS_OUT = {
    "tuned": "`target: portable` does without the tuned C, and `self_check: false` without the check.",
    "portable": "`self_check: false` does without the check.",
}


class SelfCheck:
    """On one real sample and one of noise. The tuned C starts to build and run in the pool at once."""

    def __init__(self, compiled: Compiled, samples: Iterable[Feed] | None, pool: Executor) -> None:
        inputs = compiled.test_inputs(samples, real=1, random=1)
        self._compiled = compiled
        self._comparison = Comparison(compiled.program, compiled.generated.cadence, inputs)
        self._emulation = pool.submit(self._run_emulated, len(inputs[0])) if compiled.build.core.isas else None
        self.warnings: list[str] = []
        """About C that did not build or end, with tools that are fit for the core. Firmware may fare no better."""

    def finish(self, host: Host | MissingToolError) -> list[Check]:
        """Takes this machine, or why it builds nothing. Raises if any C is wrong."""
        if isinstance(host, Host):
            portable = self._check("portable", lambda: self._comparison.run(self._compiled.for_host, host))
        else:
            portable = Check("portable", passed=False, why_skipped=str(host))
        return [self._check("tuned", self._emulation.result), portable] if self._emulation else [portable]

    def _run_emulated(self, calls: int) -> list[Array]:
        build = self._compiled.build
        emulator = emulator_for(build.core)
        if emulator is None:
            raise MissingToolError(f"{build.core.name} has no emulator. `firmware: self_test` checks the C on a board.")
        emulator.check_tools()
        to_build = len(self._compiled.source) // _SOURCE_BYTES_A_SECOND
        to_run = calls * build.worst_cycles // _CYCLES_A_SECOND
        seconds = min(_LEAST_SECONDS + to_build + to_run, emulator.seconds)
        return self._comparison.run(self._compiled.generated, replace(emulator, seconds=seconds))

    def _check(self, code: Code, run: Callable[[], list[Array]]) -> Check:
        try:
            self._comparison.require_equal(run())
        except (MissingToolError, BoardTooSmallError) as error:
            return Check(code, passed=False, why_skipped=str(error))
        except InconclusiveError as error:
            check = Check(code, passed=False, why_skipped=f"{complaint(error)} `qonnx-tools verify` tries it again.")
            self.warnings.append(check.omission)
            return check
        except QonnxError as error:
            raise QonnxError(f"the self-check of the {code} C failed: {error}\n{_WAYS_OUT[code]}") from error
        return Check(code, passed=True)


def check_alone(compiled: Compiled) -> list[Check]:
    """Where there is no data, and no other work to do meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        return SelfCheck(compiled, None, pool).finish(Host(flags=("-O0",)))
