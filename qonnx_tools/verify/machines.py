"""The places where generated C can be built and run."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qonnx_tools.errors import QonnxError
from qonnx_tools.targets import Board, Core, Toolchain

SUPPORT = Path(__file__).parent / "board"
_TIMEOUT_SECONDS = 600
_PROBE_SECONDS = 30
_MAX_QUOTED_CHARACTERS = 3000
_MAX_COMPLAINT_CHARACTERS = 200
_BOARD_OVERFLOW = "the model is larger than the memory of the emulated board"
"""As `memory.ld` says it."""

Command = tuple[str, ...]


class MissingToolError(QonnxError):
    """A tool is not installed, or is unfit for the target whatever the model."""


class BoardTooSmallError(QonnxError):
    pass


class InconclusiveError(QonnxError):
    """The C did not build for a board, or a program ran out of time. Either the C or a tool may be at fault."""


@contextmanager
def build_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as path:
            yield Path(path)
    except OSError as error:
        cause = error.strerror or error
        raise QonnxError(f"cannot build the C in a temporary folder: {cause}. Make room, or set TMPDIR.") from error


def call(command: Sequence[str | Path], folder: Path, seconds: int = _TIMEOUT_SECONDS) -> str:
    """Runs a program in the folder, and returns its standard output."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        raise InconclusiveError(f"{command[0]} did not finish in {seconds} seconds.") from error
    except OSError as error:
        raise MissingToolError(f"cannot start {command[0]}: {error.strerror}.") from error
    if done.returncode:
        errors = done.stderr[:_MAX_QUOTED_CHARACTERS].strip()
        raise QonnxError(f"{command[0]} failed with status {done.returncode}.\n{errors}")
    return done.stdout


def complaint(error: QonnxError) -> str:
    """The gist of an error of `call`, as a sentence without folders or temporary names, which a report may hold."""
    outcome, *output = str(error).splitlines()
    causes = [line for line in output if not re.search(r"warning:|note:|ld returned|^\s|[:,]$", line)]
    gist = outcome
    if causes:
        cause = re.sub(r"^.*?\b[Ee]rror: |^\S+: ", "", causes[0])
        gist = f"{outcome.partition(' failed with')[0]} says: {cause}"
    gist = re.sub(r"(?<!\w)(?:[A-Z]:)?[/\\]\S*[/\\]", "", gist)
    return gist[:_MAX_COMPLAINT_CHARACTERS].removesuffix(".") + "."


@dataclass(frozen=True, kw_only=True)
class Machine(ABC):
    flags: tuple[str, ...] = ("-O2",)
    """For compiling the generated code."""

    @abstractmethod
    def check_tools(self) -> None:
        """Raises MissingToolError, with the command that installs what is missing."""

    @abstractmethod
    def execute(self, folder: Path, source: str) -> None:
        """Builds `main.c` and `source` in the folder, and runs them there."""


def host_compiler() -> list[str]:
    """The command in `CC`, or else the first of the usual compilers, that builds programs for this machine."""
    candidates = _stated_compiler()
    candidates += [(path,) for name in ("cc", "gcc", "clang") if (path := shutil.which(name))]
    if importlib.util.find_spec("ziglang"):
        candidates.append((sys.executable, "-m", "ziglang", "cc"))
    for command in candidates:
        if not _fault_of(command, runs=True):
            return list(command)
    cause = "there is no C compiler."
    if candidates:
        cause = f"no C compiler works on this machine: {_fault_of(candidates[0], runs=True)}"
    raise MissingToolError(f"{cause} Install gcc or clang, or run `pip install ziglang`.")


def _stated_compiler() -> list[Command]:
    """That of `CC`, if it is set. A firmware's build may well have set it to a cross compiler, so that is no fault."""
    stated = os.environ.get("CC", "").strip()
    if not stated:
        return []
    try:
        name, *arguments = [stated] if shutil.which(stated) else shlex.split(stated)
    except ValueError as error:
        raise MissingToolError(f"CC={stated}: {error}. Correct or unset CC.") from error
    path = shutil.which(name)
    if path is None:
        raise MissingToolError(f'CC={stated}: there is no program "{name}". Correct or unset CC.')
    command = (str(Path(path).absolute()), *arguments)  # It is run in another folder.
    if fault := _fault_of(command, runs=False):
        raise MissingToolError(f"CC={stated} cannot compile: {fault} Correct or unset CC.")
    return [command]


@cache
def _fault_of(compiler: Command, runs: bool) -> str | None:
    """Why it cannot compile the least of programs or, if `runs`, build one that runs here. None if it can."""
    with build_folder() as folder:
        include = "#include <stdio.h>\n" if runs else ""
        (folder / "probe.c").write_text(f"{include}int main(void) {{ return 0; }}\n", "ascii")
        try:
            if runs:
                call([*compiler, "probe.c", "-o", "probe.exe"], folder)
                call([folder / "probe.exe"], folder)
            else:
                call([*compiler, "-c", "probe.c"], folder)
        except QonnxError as error:
            return " ".join(str(error).split()).removesuffix(".") + "."
    return None


@dataclass(frozen=True, kw_only=True)
class Host(Machine):
    def check_tools(self) -> None:
        host_compiler()

    def execute(self, folder: Path, source: str) -> None:
        program = folder / "program.exe"
        sources: list[str | Path] = ["main.c", source, SUPPORT / "host.c"]
        call([*host_compiler(), *self.flags, "-I", SUPPORT, *sources, "-o", program], folder)
        call([program], folder)


@dataclass(frozen=True, kw_only=True)
class Emulator(Machine):
    """A core's board under QEMU. gcc always links; `clang` names another compiler for the generated code."""

    toolchain: Toolchain
    board: Board
    clang: str | None = None
    seconds: int = _TIMEOUT_SECONDS
    """The longest that the compiler or the emulator may take."""

    def tool(self, name: str) -> str:
        return f"{self.toolchain.triple}-{name}"

    @property
    def compiler(self) -> list[str]:
        return [self.tool("gcc"), *self.toolchain.flags, *self.toolchain.libc_flags]

    @property
    def model_compiler(self) -> list[str]:
        """For the generated code."""
        if not self.clang:
            return self.compiler
        triple = self.toolchain.triple.replace("riscv64", "riscv32")  # One gcc serves both widths.
        return [self.clang, f"--target={triple}", *self.toolchain.flags, "-ffreestanding"]

    @property
    def startup(self) -> Path:
        return self.board.startup or SUPPORT / "start.c"

    @property
    def placement(self) -> list[str]:
        """The linker options that `memory.ld` needs."""
        board = self.board
        addresses = {"ENTRY": board.entry_address, "CODE": board.code_address, "DATA": board.data_address}
        symbols = [f"-Wl,--defsym={name}_AT={address:#x}" for name, address in addresses.items()]
        symbols.append(f"-Wl,--defsym=CODE_BYTES={board.code_bytes:#x}")
        symbols.append(f"-Wl,--defsym=DATA_BYTES={board.data_bytes:#x}")
        return ["-nostartfiles", "-Wl,--gc-sections", *symbols]

    @property
    def launcher(self) -> list[str]:
        """Runs the program whose path follows."""
        silent = ["-display", "none", "-monitor", "none", "-serial", "null", "-nic", "none"]
        return [*self.board.emulator, *silent, "-semihosting", "-kernel"]

    def check_tools(self) -> None:
        _require_fit(self.toolchain, self.board, self._installed())

    def _installed(self) -> tuple[str, str]:
        """Where gcc and QEMU are."""
        gcc = _require_tool(self.tool("gcc"), self.toolchain.packages)
        qemu = _require_tool(self.board.emulator[0], self.toolchain.packages)
        if self.clang:
            _require_tool(self.clang, "clang")
        return gcc, qemu

    def link(self, folder: Path, source: str) -> None:
        """Builds `program.elf`."""
        self._installed()
        objects = ["main.o", "start.o", "model.o"]
        commands: list[Sequence[str | Path]] = [
            [
                *self.model_compiler,
                *self.flags,
                "-ffunction-sections",
                "-fdata-sections",
                "-c",
                source,
                "-o",
                "model.o",
            ],
            [*self.compiler, "-O1", "-I", SUPPORT, "-c", "main.c"],
            [*self.compiler, "-O1", "-I", SUPPORT, "-c", self.startup, "-o", "start.o"],
            [*self.compiler, *objects, *self.placement, "-T", SUPPORT / "memory.ld", "-o", "program.elf"],
        ]
        try:
            for command in commands:
                call(command, folder, self.seconds)
        except MissingToolError:
            raise
        except QonnxError as error:
            if _BOARD_OVERFLOW in str(error):
                raise BoardTooSmallError(f"{_BOARD_OVERFLOW}. `firmware: self_test` checks it on yours.") from error
            raise InconclusiveError(str(error)) from error

    def run(self, folder: Path, *options: str) -> None:
        """Runs `program.elf`. The options are QEMU's."""
        call([*self.launcher, "program.elf", *options], folder, self.seconds)

    def execute(self, folder: Path, source: str) -> None:
        self.link(folder, source)
        self.run(folder)


def emulator_for(core: Core) -> Emulator | None:
    """None for portable C, and for a core that names no toolchain or no board."""
    if core.toolchain is None or core.board is None:
        return None
    return Emulator(toolchain=core.toolchain, board=core.board)


def _require_tool(tool: str, packages: str) -> str:
    if path := shutil.which(tool):
        return path
    raise MissingToolError(f"{tool} is not installed. On Debian or Ubuntu: `apt install {packages}`.")


@cache
def _require_fit(toolchain: Toolchain, board: Board, paths: tuple[str, str]) -> None:
    """Builds and runs `probe.c`, so that a tool's fault is not taken for the C's. Success is remembered by `paths`."""
    emulator = Emulator(toolchain=toolchain, board=board, seconds=_PROBE_SECONDS)
    install = f"On Debian or Ubuntu: `apt install {toolchain.packages}`."
    qemu = f"`{' '.join(board.emulator)}`"
    with build_folder() as folder:
        shutil.copyfile(SUPPORT / "probe.c", folder / "main.c")
        (folder / "model.c").write_text("#include <stdint.h>\n", "ascii")
        (folder / "in.bin").write_bytes(b"ping")
        (folder / "out.bin").touch()
        try:
            emulator.link(folder, "model.c")
        except QonnxError as error:
            raise MissingToolError(
                f"the cross compiler builds no program with `{' '.join(toolchain.flags)}`: {complaint(error)} "
                f"It needs a version that knows the core, and its C library. {install}"
            ) from error
        fault = None
        try:
            emulator.run(folder)
        except QonnxError as error:
            fault = complaint(error)
        if fault or (folder / "out.bin").read_bytes() != b"ping":
            fault = fault or "nothing came back through semihosting."
            raise MissingToolError(f"{qemu} runs no program: {fault} It needs QEMU 7 or later. {install}")
