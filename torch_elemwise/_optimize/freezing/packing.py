"""Puts a packed layer in the place of each convolution or linear node and of what it can absorb."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_elemwise._optimize.freezing import pairs
from torch_elemwise._optimize.freezing.constants import Constants
from torch_elemwise._optimize.freezing.layers import (
    Activation,
    FloatLayer,
    Int8Layer,
    Layer,
    Quantization,
    Window,
    both_sides,
)
from torch_elemwise._optimize.freezing.layouts import has_usual_layout
from torch_elemwise._optimize.memory import Writes
from torch_elemwise._optimize.nodes import all_arguments, op_name, sole_user, value_of
from torch_elemwise._optimize.report import Report, skip
from torch_elemwise._optimize.translate import Skip
from torch_elemwise._runtime import packed_kernels, torch_private

_LAYERS = ("aten::conv2d", "aten::convolution", "aten::linear", "aten::addmm")
# With a smaller float weight, a packed linear kernel's call takes longer than it saves.
_LEAST_PACKED_BYTES = 1 << 20
_SATURATES = (
    "without VNNI the processor's int8 kernels would saturate, so it runs in float32; quantize "
    "with reduce_range=True"
)


class _Operands(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None
    window: Window | None = None
    is_transposed: bool = False


def _operands(node: Node) -> _Operands:
    named = all_arguments(node)
    if op_name(node) == "aten::linear":
        return _Operands(named["input"], named["weight"], named["bias"])
    if op_name(node) == "aten::addmm":
        if (named["alpha"], named["beta"]) != (1, 1):
            raise Skip("it scales its terms")
        return _Operands(named["mat1"], named["mat2"], named["input"], is_transposed=True)
    if named.get("transposed") or isinstance(named["padding"], str) or value_of(node).dim() != 4:
        raise Skip("only plain convolutions of batches of images are packed")
    sizes = [both_sides(named[key]) for key in ("stride", "padding", "dilation")]
    return _Operands(
        named["input"],
        named["weight"],
        named["bias"],
        Window(sizes[0], sizes[1], sizes[2], named["groups"]),
    )


def _activation(node: Node | None) -> Activation | None:
    name = op_name(node).removeprefix("aten::") if node else ""
    if node is not None and name == "hardtanh":
        return Activation(name, [float(all_arguments(node)[key]) for key in ("min_val", "max_val")])
    if name == "relu6":
        return Activation("hardtanh", [0.0, 6.0])
    return Activation(name) if name in ("relu", "hardswish") else None


class Packer:
    def __init__(
        self, module: GraphModule, constants: Constants, writes: Writes, report: Report
    ) -> None:
        self._module, self._constants, self._writes, self._report = (
            module,
            constants,
            writes,
            report,
        )
        self.convolutions: set[Node] = set()

    def run(self) -> None:
        for node in [x for x in self._module.graph.nodes if op_name(x) in _LAYERS]:
            if node not in self._constants:
                try:
                    self._pack(node)
                except Skip as reason:
                    skip(self._report, node, reason)

    def _pack(self, node: Node) -> None:
        operands, result = _operands(node), value_of(node)
        if operands.weight not in self._constants or operands.bias not in self._constants:
            raise Skip("its weights are not constants")
        if not result.is_cpu or not packed_kernels.has_float_kernels(result.dtype):
            raise Skip(f"there is no packed kernel for {result.dtype} on this {result.device.type}")
        if self._writes.reach(node) or self._writes.reach(operands.x):
            raise Skip("its input or its result is written to")
        weight, bias = value_of(operands.weight), self._constants[operands.bias]
        channels = weight.shape[operands.is_transposed]
        is_plain = bias is None or (bias.shape == (channels,) and bias.dtype == result.dtype)
        if not (is_plain and weight.dim() >= 2 and weight.numel() and has_usual_layout(node)):
            raise Skip("its weights or its result have an unusual form")
        if {value_of(operands.x).dtype, weight.dtype} != {result.dtype}:
            raise Skip("autocast changes its dtype")
        bias = None if bias is None else bias.contiguous()
        if pairs.is_dequantize(operands.x) and "dequantize_per_" in op_name(operands.weight):
            try:
                return self._pack_int8(node, operands, bias)
            except Skip as reason:
                skip(self._report, node, reason)
        self._pack_floats(node, operands, bias)

    def _next(self, node: Node) -> Node | None:
        """The only reader of a node, if a layer may do its work too."""
        user = sole_user(node)
        is_alike = (
            user is not None and isinstance(value_of(user), Tensor) and has_usual_layout(user)
        )
        return user if user and is_alike and not self._writes.reach(user) else None

    def _residual(self, node: Node) -> Node | None:
        """What a convolution's only reader adds to it."""
        user = self._next(node)
        if user is None or op_name(user) != "aten::add" or all_arguments(user).get("alpha") != 1:
            return None
        other: Any = user.args[user.args[0] is node]
        x, y = value_of(node), value_of(other)
        is_alike = isinstance(y, Tensor) and (y.dtype, y.device, y.dim()) == (x.dtype, x.device, 4)
        is_alike = is_alike and all(map(torch_private.known_equal, x.shape, y.shape))
        return other if is_alike and other is not node and not self._writes.reach(other) else None

    def _pack_floats(self, node: Node, operands: _Operands, bias: Tensor | None) -> None:
        weight, taken, inputs = self._constants[operands.weight], [node], [operands.x]
        weight = weight.t() if operands.is_transposed else weight
        activation = None
        if operands.window is None:
            is_static = all(isinstance(size, int) for size in value_of(operands.x).shape)
            if weight.nbytes < _LEAST_PACKED_BYTES or not is_static:
                raise Skip("packing gains nothing for a small weight, or where shapes vary")
            weight = weight.contiguous()
        else:
            if (residual := self._residual(node)) is not None:
                taken, inputs = [node, *node.users], [operands.x, residual]
            activation = _activation(self._next(taken[-1]))
            if activation and (residual is None or activation.name == "relu"):
                taken += taken[-1].users
            else:
                activation = None
        layer = FloatLayer(
            weight, bias, operands.window, activation or Activation(), _example_shape(operands.x)
        )
        self._replace(taken, layer, inputs)

    def _int8_weight(self, operands: _Operands) -> tuple[Tensor, Tensor]:
        named = {key: self._constants[x] for key, x in all_arguments(operands.weight).items()}
        weight = named["input"].t() if operands.is_transposed else named["input"]
        scales = torch.as_tensor(named.get("scales", named.get("scale")), device="cpu")
        zero_points = named.get("zero_points", named.get("zero_point"))
        is_by_output = (
            named.get("axis", int(operands.is_transposed)) % weight.dim() == operands.is_transposed
        )
        is_symmetric = zero_points is None or not torch.as_tensor(zero_points).any()
        if (
            "group" in op_name(operands.weight)
            or "token" in op_name(operands.weight)
            or not (weight.dtype == torch.int8 and is_by_output and is_symmetric)
        ):
            raise Skip("int8 kernels need symmetric int8 weights with a scale for each output")
        return weight.contiguous(), scales.float().expand(len(weight)).contiguous()

    def _pack_int8(self, node: Node, operands: _Operands, bias: Tensor | None) -> None:
        if not packed_kernels.has_int8_kernels() or value_of(node).dtype != torch.float32:
            raise Skip("this processor or this torch has no int8 kernel for it")
        weight, scales = self._int8_weight(operands)
        named = all_arguments(operands.x)
        if named["dtype"] != torch.uint8 or self._writes.reach(named["input"]):
            raise Skip("int8 kernels need a uint8 input that is not written to")
        largest = max(-int(weight.min()), int(weight.max()))
        if (
            2 * pairs.largest_code(operands.x) * largest >= 2**15
            and packed_kernels.int8_sums_saturate()
        ):
            raise Skip(_SATURATES)
        taken = [node]
        if activation := _activation(self._next(node)):
            taken += node.users
        activation, result = (
            activation or Activation(),
            pairs.static_quantization(self._next(taken[-1])),
        )
        if result and (activation.name != "hardswish" or result[2:] == (0, 255)):
            taken += taken[-1].users
        else:
            result = None
        parameters = named["scale"], named["zero_point"]
        is_dynamic = any(isinstance(x, Node) for x in parameters)
        given = Quantization(1.0, 1) if is_dynamic else Quantization(*parameters)
        layer = Int8Layer(
            scales,
            given,
            result,
            weight,
            bias,
            operands.window,
            activation,
            _example_shape(operands.x),
        )
        self._replace(taken, layer, [named["input"], *parameters])
        if not operands.x.users:
            node.graph.erase_node(operands.x)
            self._report.replaced += 1

    def _replace(self, taken: list[Node], layer: Layer, inputs: list[Any]) -> None:
        graph, last = self._module.graph, taken[-1]
        layer.kernel()  # packs now, and not at the first call
        self._module.add_submodule(name := f"packed_{taken[0].name}", layer)
        with graph.inserting_before(last):
            call = graph.call_module(name, tuple(inputs))
        call.meta["val"] = value_of(last)
        last.replace_all_uses_with(call)
        for node in reversed(taken):
            graph.erase_node(node)
        if layer.window is not None:
            self.convolutions.add(call)
        self._report._packed += 1
        self._report.replaced += len(taken) - 1


def _example_shape(node: Node) -> list[int]:
    return list(map(torch_private.example_of, value_of(node).shape))
