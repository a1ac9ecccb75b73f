"""BERT on OpenVINO, which runs it about twice as fast as llama.cpp on a CPU that has BF16.

The graph is built here from the GGUF file's own tensors, so nothing more is stored or fetched.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from corral.backends.llama.batch import Floats
from corral.backends.llama.context import PoolingName
from corral.backends.llama.model import Model
from corral.backends.llama.tensors import TensorFile

# OpenVINO would import its model converter, whose import reports to Intel over the network.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13 as op  # noqa: E402

_PADDED_TO = 16
"""Kernels are compiled for each length that comes, so lengths are kept few."""
_MASKED = np.float32(-1e4)


class Bert:
    """What the lanes share."""

    def __init__(
        self,
        model: Model,
        metadata: Mapping[str, Any],
        pooling: PoolingName,
        lanes: int,
        threads: int,
    ) -> None:
        self._file, self._metadata, self._pooling = TensorFile(model.path), metadata, pooling
        self._width = model.dimensions
        self._tokens = self._file.table("token_embd.weight", self._width)
        segment = self._matrix("token_types.weight")[0]
        self._positions = self._matrix("position_embd.weight") + segment
        head = ("cls", "cls.output") if pooling == "rank" else ()
        self._head = [(self._matrix(f"{name}.weight").T, self._bias(name)) for name in head]
        settings = {
            "INFERENCE_PRECISION_HINT": "dynamic",  # that is, as the graph says
            "NUM_STREAMS": lanes,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        self.compiled = openvino.Core().compile_model(self._graph(), "CPU", settings)

    def encode(self, request: Any, inputs: Sequence[Sequence[int]], rows: Floats | None) -> Floats:
        lengths = np.array([len(tokens) for tokens in inputs])
        starts, size = np.cumsum(lengths) - lengths, int(lengths.sum())
        owners = np.repeat(np.arange(len(inputs) + 1), [*lengths, -size % _PADDED_TO])
        embedded = np.zeros((1, len(owners), self._width), np.float32)
        embedded[0, :size] = self._tokens.rows(np.concatenate(inputs)) if rows is None else rows
        embedded[0, :size] += self._positions[np.arange(size) - starts[owners[:size]]]
        mask = (owners[:, None] != owners) * _MASKED
        arguments = [embedded, mask[None, None]]
        if self._pooling != "mean":
            arguments.append(starts + (lengths - 1) * (self._pooling == "last"))
        states: Floats = request.infer(arguments, share_inputs=True)[0][0]
        if self._pooling == "mean":
            states = np.add.reduceat(states[:size], starts)
            states /= lengths[:, None]
        if self._head:
            (pooler, pooler_bias), (classifier, bias) = self._head
            states = np.tanh(states @ pooler + pooler_bias) @ classifier + bias
        return states

    def _graph(self) -> Any:
        embedded = op.parameter([1, -1, self._width], np.float32)
        mask = op.parameter([1, 1, -1, -1], np.float32)
        pooled = [] if self._pooling == "mean" else [op.parameter([-1], np.int64)]
        states, layers = self._norm(embedded, "token_embd_norm"), self._number("block_count")
        for layer in range(int(layers)):
            name = f"blk.{layer}"
            attended = self._attention(states, mask, name)
            if pooled and layer == layers - 1:  # No other token's last state is read.
                states, attended = (op.gather(each, pooled[0], 1) for each in (states, attended))
            attended = self._linear(attended, f"{name}.attn_output")
            states = self._norm(
                op.add(op.convert(attended, np.float32), states), f"{name}.attn_output_norm"
            )
            hidden = op.gelu(self._linear(states, f"{name}.ffn_up"), "erf")
            hidden = self._linear(hidden, f"{name}.ffn_down")
            states = self._norm(
                op.add(op.convert(hidden, np.float32), states), f"{name}.layer_output_norm"
            )
        return openvino.Model([states], [embedded, mask, *pooled])

    def _attention(self, states: Any, mask: Any, layer: str) -> Any:
        heads, swap = int(self._number("attention.head_count")), np.array([0, 2, 1, 3])

        def by_head(name: str) -> Any:
            shape = np.array([0, 0, heads, self._width // heads])
            return op.transpose(op.reshape(self._linear(states, name), shape, True), swap)

        query, key, value = (by_head(f"{layer}.attn_{part}") for part in "qkv")
        attended = op.transpose(
            op.scaled_dot_product_attention(query, key, value, _rounded(mask)), swap
        )
        return op.reshape(attended, np.array([0, 0, self._width]), True)

    def _linear(self, states: Any, name: str) -> Any:
        width = states.get_output_partial_shape(0)[2].get_length()
        weights = self._file.table(f"{name}.weight", width).as_bf16()
        tensor = openvino.Tensor(weights, openvino.Shape(weights.shape), openvino.Type.bf16)
        product = op.matmul(_rounded(states), op.constant(tensor, shared_memory=False), False, True)
        if name.endswith(
            "attn_k"
        ):  # Softmax cancels its bias, which is large enough to cost digits.
            return product
        return op.add(product, _rounded(op.constant(self._bias(name))))

    def _norm(self, states: Any, name: str) -> Any:
        epsilon = self._number("attention.layer_norm_epsilon")
        normal = op.mvn(states, np.array([-1]), True, epsilon, "inside_sqrt")
        return op.add(op.multiply(normal, self._matrix(f"{name}.weight")[0]), self._bias(name))

    def _matrix(self, name: str, width: int | None = None) -> Floats:
        table = self._file.table(name, width or self._width)
        return table.rows(range(len(table)))

    def _bias(self, name: str) -> Floats:
        return self._matrix(f"{name}.bias", width=1)[:, 0]

    def _number(self, key: str) -> float:
        return float(self._metadata[f"bert.{key}"])


def _rounded(values: Any) -> Any:
    """Only products are computed in BF16: errors in the residual would add up over the layers."""
    return op.convert(values, openvino.Type.bf16)


class BertLane:
    def __init__(self, bert: Bert, batch_size: int, slots: int) -> None:
        self.batch_size, self.slots = batch_size, slots
        self._bert = bert
        self._request = bert.compiled.create_infer_request()

    def use_threads(self, threads: int) -> None:
        """Its share was fixed when the graph was compiled."""

    def encode(self, inputs: Sequence[Sequence[int]], rows: Floats | None = None) -> Floats:
        return self._bert.encode(self._request, inputs, rows)
