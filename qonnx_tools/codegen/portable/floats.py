"""The way into and out of float32."""

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import PortableElementwise
from qonnx_tools.codegen.portable.counts import load_centred
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.program import Float
from qonnx_tools.program.ops import FromFloat, ToFloat
from qonnx_tools.targets import Work


@implements(ToFloat)
class PortableToFloat(PortableElementwise[ToFloat]):
    tensor_types = (Encoding, Float)
    title = "dequantize"
    template = """
        for (int32_t i = 0; i < {{y.size}}; i++) {
            y[i] = (float){{centred(x, "x[i]")}} * {{float_literal(x.encoding.scale)}};
        }
    """

    @property
    def element_work(self) -> Work:
        return load_centred(self.op.inputs[0]) + Work(float_operations=2, stores=1)


@implements(FromFloat)
class PortableFromFloat(PortableElementwise[FromFloat]):
    tensor_types = (Encoding, Float)
    title = "quantize"
    template = """
        for (int32_t i = 0; i < {{y.size}}; i++) {
            y[i] = {{quantized("x[i]")}};
        }
    """

    @property
    def element_work(self) -> Work:
        return Work(loads=1, float_divisions=1, float_operations=5, operations=19, jumps=2, stores=1)
