"""Writing an ONNX graph layer by layer, with a model's weights."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from corral.backends.llama.batch import Floats
from corral.backends.onnx_session import CPU, session_options
from corral.backends.whisper.weights import Weights

CONTRIB = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""

_OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)]
_IR_VERSION = 10
_LARGEST_INLINE_BYTES = 2**12
_TINY = np.float32(1e-12)
"""It is added to each scale, so that a row of zeros is not divided by zero."""


class Graph:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._nodes: list[NodeProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[str] = []
        self._constants: dict[str, NDArray[Any]] = {}
        self._quantized: dict[str, tuple[str, str]] = {}

    def input(self, name: str, element_type: int = TensorProto.FLOAT) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, element_type, None))
        return name

    def constant(self, values: Any) -> str:
        name = f"constant{len(self._constants)}"
        self._constants[name] = np.asarray(values, order="C")
        return name

    def op(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """`outputs` names the node's further results, which become outputs of the graph."""
        name = f"{kind}{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name, *outputs], **attributes))
        self._outputs += outputs
        return name

    def output(self, name: str, value: str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(name)

    def parameters(self, module: str) -> list[str]:
        return [self.constant(self.weights[f"{module}.{part}"]) for part in ("weight", "bias")]

    def norm(self, x: str, module: str) -> str:
        return self.op("LayerNormalization", x, *self.parameters(module))

    def linear(self, x: str, module: str, factor: float = 1) -> str:
        """`x` has three axes. `factor` multiplies the result, at no cost."""
        weight, bias = f"{module}.weight", f"{module}.bias"
        matrix = self.weights[weight]
        biases = [self.constant(self.weights[bias] * factor)] if bias in self.weights else []
        if self.weights.is_quantized(weight):
            product = self._product_of_bytes(x, matrix, factor)
        else:
            product = self.op("MatMul", x, self.constant(matrix.T * factor))
        return self.op("Add", product, *biases) if biases else product

    def _product_of_bytes(self, x: str, matrix: Floats, factor: float) -> str:
        scales = np.maximum(matrix.max(axis=1), -matrix.min(axis=1)) / 127 + _TINY
        matrix /= scales[:, None]
        columns = self.constant(np.rint(matrix, out=matrix).astype(np.int8).T)
        rows, row_scales = self._quantize(x)
        one, zero_point = self.constant(np.float32(1)), self.constant(np.uint8(128))
        factors = (rows, columns, one, self.constant(scales * factor), zero_point)
        product = self.op("MatMulIntegerToFloat", *factors, domain=CONTRIB)
        return self.op("Mul", product, row_scales)

    def _quantize(self, x: str) -> tuple[str, str]:
        """Each row gets a scale of its own, so no result depends on what else is in the batch."""
        if x not in self._quantized:
            last_axis = self.constant([-1])
            lowest = self.op("Neg", self.op("ReduceMin", x, last_axis))
            peaks = self.op("Max", self.op("ReduceMax", x, last_axis), lowest, self.constant(_TINY))
            scales = self.op("Div", peaks, self.constant(np.float32(127)))
            one, zero_point = self.constant(np.float32(1)), self.constant(np.uint8(128))
            rows = self.op("QuantizeLinear", self.op("Div", x, scales), one, zero_point)
            self._quantized[x] = rows, scales
        return self._quantized[x]

    def session(self, threads: int) -> onnxruntime.InferenceSession:
        """The weights are handed over beside the graph, which protobuf limits to 2 GiB."""
        constants = self._constants
        large = {name: a for name, a in constants.items() if a.nbytes > _LARGEST_INLINE_BYTES}
        tensors = [
            _placeholder(name, values) if name in large else numpy_helper.from_array(values, name)
            for name, values in constants.items()
        ]
        outputs = [helper.make_tensor_value_info(o, TensorProto.FLOAT, None) for o in self._outputs]
        graph = helper.make_graph(self._nodes, "whisper", self._inputs, outputs, tensors)
        options = session_options(threads)
        # By default a thread spins for so long that it halves the speed on a busy machine.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
        if self._quantized and products_overflow():
            options.add_session_config_entry("session.x64quantprecision", "1")
        handed = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, large.values()))
        options.add_external_initializers(list(large), handed)
        return _session(graph, options)


@cache
def products_overflow() -> bool:
    """Whether ONNX Runtime's fastest product of bytes is inexact, as on an x86 CPU without VNNI.

    Its setting for an exact one halves the speed on every x86 CPU, so it is used only if needed.
    """
    rows, columns = np.full((16, 64), 255, np.uint8), np.full((64, 64), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["rows", "columns"], ["sums"])],
        "probe",
        [helper.make_tensor_value_info("rows", TensorProto.UINT8, None)],
        [helper.make_tensor_value_info("sums", TensorProto.INT32, None)],
        [numpy_helper.from_array(columns, "columns")],
    )
    (sums,) = _session(graph, session_options(1)).run(None, {"rows": rows})
    return not np.array_equal(sums, rows.astype(int) @ columns)


def _session(
    graph: GraphProto, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    model = helper.make_model(graph, opset_imports=_OPSETS, ir_version=_IR_VERSION)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, CPU)


def _placeholder(name: str, values: NDArray[Any]) -> TensorProto:
    element_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = TensorProto(name=name, data_type=element_type, dims=values.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="memory")
    return tensor
