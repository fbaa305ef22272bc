import pytest

from tests.programs import machine_for

PROCESSORS = {
    **{f"{count} registers": ("-DQONNX_VECTORS=0", f"-DQONNX_REGISTERS={count}") for count in (8, 16, 32)},
    "vectors": ("-DQONNX_VECTORS=1",),
}


@pytest.fixture(params=PROCESSORS)
def machine(request):
    """This one, under the sanitizers, with each form of the loops that the preprocessor may choose."""
    return machine_for("portable", *PROCESSORS[request.param])
