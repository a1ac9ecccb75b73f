"""The callback that hands a graph's nodes to the kernels.

ggml's scheduler calls `cb_eval` for every node of a split, after the inputs are set and before any
of those nodes is computed. Ours is machine code. It turns each node that a kernel can serve into a
`GGML_OP_CUSTOM`, and never asks to see a result, so the split still runs in one piece. llama.cpp
reuses graphs, and so a node may come back already turned.

It calls Python only when it first meets a weight, or needs a kernel that it has not used.
"""

from corral.backends.kernels.attention.plan import Planner
from corral.backends.kernels.ir.control import Function, Variable, call_at, loop, when
from corral.backends.kernels.ir.memory import Fields, load, store
from corral.backends.kernels.ir.types import BOOL, F32, I8, I64
from corral.backends.kernels.ir.values import Operand, Value, const, select
from corral.backends.kernels.workspace import (
    MOST_KERNELS,
    MOST_MASKS,
    Kernel,
    Node,
    PackedWeight,
    Workspace,
)
from corral.backends.llama.ggml import (
    COMPUTE_FLAG,
    INPUT_FLAG,
    operation_number,
    type_number,
    unary_number,
)

_ALL_THREADS = -1
_PAGE = 4096
_GELU_KEY = -1
_MASK, _CELL_LISTS = 3, 5
"""These are places among the sources of `FLASH_ATTN_EXT`."""
_HINT, _ALIBI = 1, 1
"""These are places among the parameters of `MUL_MAT` and of `FLASH_ATTN_EXT`."""
_SAVED = F32[4]
"""A custom op's parameters overwrite this much of the original's."""


class _Visit:
    """What the callback does with one node."""

    def __init__(self, node: Node, workspace: Fields) -> None:
        self._node, self._workspace = node, workspace

    def run(self) -> None:
        node, workspace = self._node, self._workspace
        with when(workspace["has_run"] != 0):  # What was known of the last split no longer holds.
            workspace["has_run"] = workspace["plan_count"] = workspace["converted"] = 0
        is_custom = self._is("CUSTOM")
        with when(is_custom & (node.diversion["workspace"] == workspace.address)):
            node.fields["op"] = node.diversion["original_op"]
            original = load(_SAVED, node.diversion.address_of("original_params"))
            store(node.diversion.address, original)
        # A product with a hint is a Hadamard transform, which ggml computes row by row.
        is_product = self._is("MUL_MAT") | self._is("MUL_MAT_ID")
        is_product &= node.fields["op_params", _HINT] == 0
        has_work = (node.fields["flags"] & COMPUTE_FLAG != 0) & (node.count != 0)
        with when(has_work & (is_product | self._is("FLASH_ATTN_EXT"))):
            with when(self._is_for_the_cpu()):
                with when(is_product):
                    self._visit_product()
                with when(~is_product):
                    self._visit_attention()
            workspace["declined_nodes"] += (~self._is("CUSTOM")).to(I64)
        is_gelu = self._is("UNARY") & (node.fields["op_params", 0] == unary_number("GELU"))
        with when(has_work & is_gelu), when(self._is_for_the_cpu()):
            self._visit_gelu()

    def _is(self, operation: str) -> Value:
        return self._node.fields["op"] == operation_number(operation)

    def _is_for_the_cpu(self) -> Value:
        """An accelerator, such as BLAS, computes in host memory too, and aborts on a custom op."""
        accelerator = self._workspace["accelerator"]
        answer, node = Variable(self._in_host_memory(self._node)), self._node.address
        with when(answer.value & (accelerator != 0)):
            answer.value = ~self._ask("ggml_backend_dev_supports_op", accelerator, node)
        return answer.value

    def _in_host_memory(self, tensor: Node) -> Value:
        return self._ask("ggml_backend_buffer_is_host", tensor.fields["buffer"])

    def _ask(self, function: str, *arguments: Value) -> Value:
        return call_at(self._workspace[function], *arguments, result=I8) & 1 != 0

    def _visit_product(self) -> None:
        node, workspace = self._node, self._workspace
        weight, inputs = node.source(0), node.source(1)
        is_plain = _has_rows_of(inputs, "F32") & _is_leaf(weight) & ~_is_input(weight)
        # A weight that ggml has repacked is not in host memory, and stays ggml's.
        with when(is_plain), when(self._in_host_memory(weight)):
            with when(weight.fields["attachment"] == 0):
                call_at(workspace["adopt_weight"], weight.address)
            with when(weight.fields["attachment"] != 0):
                kernel = Fields(Kernel, Fields(PackedWeight, weight.fields["attachment"])["kernel"])
                with when(kernel.address != 0), when(self._has_scratch_for(kernel)):
                    self._divert(kernel)
                    is_converted = workspace["converted"] == inputs.address
                    is_converted &= workspace["converted_form"] == kernel["form"]
                    node.diversion["is_converted"] = is_converted
                    workspace["converted"] = inputs.address
                    workspace["converted_form"] = kernel["form"]

    def _visit_attention(self) -> None:
        node = self._node
        queries, keys, values, mask = map(node.source, range(4))
        is_plain = Variable(_has_rows_of(queries, "F32") & (node.fields["op_params", _ALIBI] == 0))
        is_plain.value &= (keys.size(3) == 1) & (keys.size(2) == values.size(2))
        # The plan is made now, so it cannot follow what the graph has yet to compute.
        for source in mask, node.source(_CELL_LISTS):
            with when(source.address != 0):
                is_plain.value &= _is_leaf(source) & _is_input(source) & (source.size(2) == 1)
        with when(is_plain.value):
            shape = keys.size(0), values.size(0), keys.fields["type"], values.fields["type"]
            kernel = self._kernel(sum(part << 16 * place for place, part in enumerate(shape)))
            # The plan comes last, since only a kernel that runs ends the life of the plans.
            with when(kernel.address != 0), when(self._has_scratch_for(kernel)):
                with when((plan := self._plan()) != 0):
                    self._divert(kernel)
                    node.diversion["plan"], self._workspace["converted"] = plan, 0

    def _visit_gelu(self) -> None:
        with when(_is_dense(self._node) & _is_dense(self._node.source(0))):
            with when((kernel := self._kernel(_GELU_KEY)).address != 0):
                self._divert(kernel)

    def _kernel(self, key: Operand) -> Fields:
        """Python is asked once for each key. `wanted` becomes 0 when its entry has been found."""
        workspace, kernel, wanted = self._workspace, Variable(0), Variable(key)
        for index in loop(0, MOST_KERNELS):
            with when((wanted.value != 0) & (workspace["kernel_keys", index] == 0)):
                workspace["kernel_keys", index] = key
                workspace["kernels", index] = call_at(workspace["find_kernel"], self._node.address)
            with when((wanted.value != 0) & (workspace["kernel_keys", index] == key)):
                kernel.value, wanted.value = workspace["kernels", index], 0
        return Fields(Kernel, kernel.value)

    def _plan(self) -> Value:
        """The address of the plan for this node's mask, or 0 if it can have none."""
        workspace, plan, count = self._workspace, Variable(0), self._workspace["plan_count"]
        for index in loop(0, count):
            if_same = _same_cells(self._node, Node(workspace["planned", index]))
            plan.value = select(if_same, workspace["memory", 1 + index], plan.value)
        with when((plan.value == 0) & (count < MOST_MASKS)):
            with when(self._reserve(1 + count, Planner(self._node, 0).end)):
                with when(Planner(self._node, workspace["memory", 1 + count]).make()):
                    workspace["planned", count] = self._node.address
                    workspace["plan_count"] = count + 1
                    plan.value = workspace["memory", 1 + count]
        return plan.value

    def _has_scratch_for(self, kernel: Fields) -> Value:
        size = call_at(kernel["scratch_size"], self._node.address, self._workspace["threads"])
        return self._reserve(0, size)

    def _divert(self, kernel: Fields) -> None:
        node, diversion = self._node, self._node.diversion
        store(diversion.address_of("original_params"), load(_SAVED, diversion.address))
        diversion["original_op"], node.fields["op"] = node.fields["op"], operation_number("CUSTOM")
        diversion["function"], diversion["tasks"] = kernel["run"], _ALL_THREADS
        diversion["workspace"] = self._workspace.address

    def _reserve(self, area: Value | int, size: Value) -> Value:
        """An area may move as it grows, since none of the nodes that will use it has run yet."""
        workspace = self._workspace
        with when(size > workspace["memory_sizes", area]):
            larger = size + size // 4 + _PAGE & -_PAGE
            with when((memory := call_at(workspace["aligned_alloc"], _PAGE, larger)) != 0):
                call_at(workspace["free"], workspace["memory", area])
                workspace["memory", area], workspace["memory_sizes", area] = memory, larger
        return size <= workspace["memory_sizes", area]


def _has_rows_of(tensor: Node, scalar: str) -> Value:
    return (tensor.fields["type"] == type_number(scalar)) & (tensor.stride(0) == 4)


def _is_dense(tensor: Node) -> Value:
    """Whether it holds float32s with no gaps, in order."""
    answer = _has_rows_of(tensor, "F32")
    for axis in range(3):
        answer &= tensor.stride(axis + 1) == tensor.stride(axis) * tensor.size(axis)
    return answer


def _is_leaf(tensor: Node) -> Value:
    return (tensor.fields["op"] == operation_number("NONE")) & (tensor.fields["view_src"] == 0)


def _is_input(tensor: Node) -> Value:
    return tensor.fields["flags"] & INPUT_FLAG != 0


def _same_cells(one: Node, other: Node) -> Value:
    """Whether two attention nodes' tokens see the same cells."""
    same = const(BOOL, 1)
    for place in _MASK, _CELL_LISTS:
        same &= one.source(place).address == other.source(place).address
    for place, axis in (0, 1), (0, 3), (1, 1):
        same &= one.source(place).size(axis) == other.source(place).size(axis)
    return same


def emit() -> None:
    def cb_eval(node: Value, _is_asking: Value, workspace: Value) -> None:
        _Visit(Node(node), Fields(Workspace, workspace)).run()

    Function(cb_eval, "cb_eval")
