"""The tuned C under the compilers and flags of real projects."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

import qonnx_tools
from qonnx_tools.firmware import package
from qonnx_tools.verify.machines import SUPPORT, call
from tests.builder import Builder, random_data
from tests.programs import WARNINGS, machine_for
from tests.projects import classifier

pytestmark = pytest.mark.cross
TARGETS = ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32"]
AS_GCC_7 = "-w -U__GNUC__ -D__GNUC__=7 -Dnaked=noclone,used -Dnoipa=noclone"
"""It took a naked function to leave r0 to r3 alone, as a later gcc does if it is not told of `naked` and `noipa`."""
BUILDS = {
    "unoptimized": "gcc -O0 -g -fno-omit-frame-pointer -std=c99 -pedantic",
    "position-independent": "gcc -O1 -fPIC",
    "instrumented": "gcc -O2 --coverage -finstrument-functions -fstack-protector-all",
    "link-time optimized": "gcc -O3 -g -flto -flto-partition=1to1",
    "old": f"gcc -Os {AS_GCC_7}",
    "clang": "clang -O0 -g -std=c99 -pedantic -finstrument-functions",
    "clang, link-time optimized": "clang -Os -flto",
}
IN_STEPS = {"position-independent", "link-time optimized", "old", "clang"}
"""These builds run in steps, from an input that is kept."""


@cache
def quantized():
    b = Builder()
    x = b.Relu(b.Conv(b.input(1, 3, 8, 8), b.weights(8, 3, 3, 3), b.weights(8), pads=[1] * 4, name="first"))
    y = b.Relu(b.Conv(x, b.weights(8, 1, 3, 3), b.weights(8), pads=[1] * 4, group=8, name="depthwise"))
    x = b.MaxPool(b.Add(x, b.Conv(y, b.weights(8, 8, 1, 1))), kernel_shape=[2, 2], strides=[2, 2])
    model = b.model(b.Softmax(b.Gemm(b.Flatten(x), b.weights(6, 128), transB=1)))
    return qonnx_tools.quantize(model, random_data(model), passes="fast")


@cache
def compiled(target, is_in_steps=False):
    keys = {"step_cycles": 20_000, "keep_inputs": True} if is_in_steps else {}
    return qonnx_tools.compile(quantized(), target=target, name="net", self_check=False, portable_twin=False, **keys)


def write_model(folder, model):
    inputs = model.test_inputs(None, real=0)
    files = model.files | package(
        ["self_test"], model.generated, model.program, self_test_inputs=inputs, test_data=None
    )
    for name, content in files.items():
        (folder / name).write_bytes(content)


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def compiler_for(target, family):
    return machine_for(target, clang="clang-19" if family == "clang" else None).model_compiler


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """For each target, a folder with the model, and the objects that no build's flags apply to."""

    @cache
    def project(target, is_in_steps):
        emulator = machine_for(target)
        folder = tmp_path_factory.mktemp(target)
        write_model(folder, compiled(target, is_in_steps))
        sources = [Path(__file__).with_name("interrupted.c"), emulator.startup]
        call([*emulator.compiler, "-O1", "-I.", "-I", SUPPORT, "-c", *sources], folder)
        return folder

    return project


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("target", TARGETS)
def test_any_build_gives_the_simulators_bytes_under_interrupts(projects, target, build):
    emulator = machine_for(target)
    folder = projects(target, build in IN_STEPS)
    family, *flags = BUILDS[build].split()
    objects = ["net.o", "net_self_test.o"]
    call([*compiler_for(target, family), *WARNINGS, *flags, "-c", "net.c", "net_self_test.c"], folder)
    if family == "clang" and "-flto" in flags:
        call([installed("ld.lld-19"), "-r", *objects, "-o", "native.o"], folder)
        objects = ["native.o"]
    layout = [*emulator.placement, "-T", SUPPORT / "memory.ld"]
    optimizing = [flag for flag in flags if flag.startswith(("-O", "-flto")) and family == "gcc"]
    call([*emulator.compiler, *optimizing, "interrupted.o", "start.o", *objects, *layout, "-o", "program.elf"], folder)
    counting = ["-icount", "shift=5"]  # An interrupt can then follow any instruction.
    subprocess.run([*emulator.launcher, "program.elf", *counting], cwd=folder, check=True, timeout=60)


STATIC_BASE = "-fPIC -msingle-pic-base -mpic-register=r9"


@pytest.mark.parametrize(
    ("target", "build", "cause", "way_out"),
    [
        ("cortex-m4", f"gcc {STATIC_BASE}", "reserves r9", "portable"),
        ("cortex-m0plus", f"gcc -Os {STATIC_BASE}", "reserves r9", "portable"),
        ("cortex-m55", "gcc -ffixed-r9", "reserves r9", "portable"),
        ("cortex-m0plus", "gcc -ffixed-r9", "reserves r9", "portable"),
        ("cortex-m4", "clang -ffixed-r9", "reserves r9", "portable"),
        ("cortex-m4", "clang -frwpi", "uses r9", "portable"),
        ("cortex-m4", "gcc -mno-unaligned-access", "-mno-unaligned-access", "cortex-m3"),
        ("cortex-m55", "clang -mno-unaligned-access", "-mno-unaligned-access", "cortex-m3"),
        ("cortex-m4", "gcc -mcpu=cortex-m33+nodsp", "without the DSP extension", "cortex-m3"),
        ("cortex-m4", "gcc -mcpu=cortex-m23 -mfloat-abi=soft", "without Thumb-2", "cortex-m0plus"),
        ("cortex-m55", "gcc -mfloat-abi=soft", "-mfloat-abi=hard", "cortex-m33"),
        ("cortex-m55", "gcc -mcpu=cortex-m55+nomve", "leaves out Helium", "cortex-m33"),
        ("cortex-m55", "gcc -mcpu=cortex-m7", "without Helium", "cortex-m4"),
        ("cortex-m4", "gcc -mbig-endian", "big-endian", "portable"),
        ("rv32", "gcc -march=rv32i", "M extension", "portable"),
    ],
)
def test_a_build_that_cannot_run_the_kernels_is_told_why_and_which_target_it_can(
    tmp_path, target, build, cause, way_out
):
    family, *flags = build.split()
    command = [*compiler_for(target, family), *flags, "-c", "net.c"]
    compiled(target).save(tmp_path)
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode and cause in refused.stderr
    assert set(re.findall(r"`target: (\S+)`", refused.stderr)) == {way_out}
    compiled(way_out).save(tmp_path)
    call(command, tmp_path)


def test_float_routines_assemble_where_the_compiler_has_not_yet_named_the_fpu(tmp_path):
    """gcc 8 to 11 name it only before their first function, and clang not at all under link-time optimization."""
    model = classifier()
    qonnx_tools.compile(qonnx_tools.quantize(model, passes="float"), target="cortex-m4", self_check=False).save(
        tmp_path
    )
    call([*compiler_for("cortex-m4", "gcc"), "-O1", *AS_GCC_7.split(), "-S", "net.c"], tmp_path)
    head, routines = (tmp_path / "net.s").read_text("ascii").split(".file", 1)
    assert "vmul.f32" in routines
    (tmp_path / "net.s").write_text(re.sub(r"\.fpu .*", "", head) + ".file" + routines, "ascii")
    call(["arm-none-eabi-as", "net.s"], tmp_path)
    call([*compiler_for("cortex-m4", "clang"), "-O1", "-flto", "-c", "net.c"], tmp_path)
    call([installed("ld.lld-19"), "-r", "net.o", "-o", "native.o"], tmp_path)


def test_link_time_optimization_for_size_is_not_taken_for_a_reserved_register(tmp_path):
    compiler = compiler_for("cortex-m0plus", "gcc")
    compiled("cortex-m0plus").save(tmp_path)
    call([*compiler, "-O1", "-flto", "-c", "net.c"], tmp_path)
    call([*compiler, "-Os", "-flto", "-nostartfiles", "-Wl,--entry=net_run", "net.o"], tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_a_debugger_can_unwind_each_routine(tmp_path, target):
    emulator = machine_for(target)
    model = compiled(target)
    model.save(tmp_path)
    call([*emulator.compiler, "-O1", "-g", "-c", "net.c"], tmp_path)
    frames = call([emulator.tool("readelf"), "--debug-dump=frames-interp", "net.o"], tmp_path).split(" FDE ")[1:]
    names = re.findall(r'_ROUTINE\("(\w+)"\)\n', model.source)
    routines = {routine for kernel in model.build.kernels.values() for routine in kernel.routines if routine.isa}
    assert len(names) == len(routines) > 3
    deepest = []
    for frame in frames[: len(names)]:  # File-scope assembly comes first.
        depths = [int(depth) for depth in re.findall(r"^\w+ (?:r13|sp)\+(\d+)", frame, re.MULTILINE)]
        deepest.append(max(depths, default=0))
        assert not depths or depths[0] == 0
    assert sorted(deepest) == sorted(routine.stack for routine in routines)
