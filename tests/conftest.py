import gc
import os

import pytest

# Tests run side by side, so each keeps to one thread. This must come before numpy is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks leave millions of objects, which the garbage collector would go through again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(1_000_000)
        gc.enable()


def pytest_runtest_logfinish():
    """What outlives a test is in a cache, so the collector need see it only once."""
    gc.collect()
    gc.freeze()


def _fail_if_skipped(report):
    """CI installs every compiler, emulator and framework, so there a skipped test is one that silently did not run."""
    if report.skipped and os.environ.get("QONNX_TOOLS_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped, though QONNX_TOOLS_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
