"""Which nodes convert. The rules are a dry run of the lowering that the converters use."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_elemwise._export.blocks import BlockCall, lower_blocks
from torch_elemwise._export.emulations import FMOD_QUOTIENT_BITS
from torch_elemwise._export.moves import Size
from torch_elemwise._export.network import (
    Shape,
    Unexportable,
    Wire,
    is_known,
    shape_of,
    static_shape,
)
from torch_elemwise._export.portable import Portable, Scale
from torch_elemwise._export.tensorrt.gpus import LEAST_CAPABILITIES, current_gpu, requirement
from torch_elemwise._ir.formats import BLOCK_OPS, Format
from torch_elemwise._ir.table import OPS
from torch_elemwise._ir.terms import Term
from torch_elemwise._ops.calls import read_call
from torch_elemwise._runtime.torch_private import name_if_ours, real_tensors

MAX_RANK = 8
REFUSALS = {
    torch.float64: "TensorRT has no float64; use float32",
    torch.int16: "TensorRT has no int16; use int32 or int8",
    torch.float8_e5m2: "TensorRT has no float8_e5m2; use float8_e4m3fn",
    **{
        dtype: f"TensorRT takes {dtype} only in weights; use te.fake_quantize_blocks"
        for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
    },
}
# The lengths of block that the dequantize layer takes for weights, by the dtype of their data.
_BLOCKS = {torch.uint8: (64, 128), torch.float4_e2m1fn_x2: (16,)}
_FORMATS = {torch.bfloat16: "bfloat16", torch.float8_e4m3fn: "fp8", torch.float4_e2m1fn_x2: "fp4"}
DIFFERENCES = {
    "rounding": "rounded as TensorRT's own functions are, not within our bounds",
    "pow": "a negative, zero or infinite base has TensorRT's special values",
    "mul_add": "the product may be rounded before the sum",
    "fmod": f"a float remainder counts as 0 once |x / y| reaches 2^{FMOD_QUOTIENT_BITS}",
    "relu": "NaN may become 0",
    "gelu": "minus infinity may become NaN",
    "Q layer": "the quantize layer divides by the scale, so a value near a tie may move one step; "
    "its result for NaN is unspecified",
    "ties": "TensorRT may contract or reorder the float steps, so a value near a tie may move one "
    "step",
}


class Verdict(NamedTuple):
    refusal: str | None = None
    differences: tuple[str, ...] = ()  # keys of DIFFERENCES
    has_dequantize_layer: bool = False
    formats: tuple[str, ...] = ()  # keys of LEAST_CAPABILITIES


class TensorRT(Portable):
    formulas = ("softmax", "layer_norm")  # it has no layer for rms_norm

    def takes_blocks(self, x: Term, scale: Scale, quantizes: bool) -> bool:
        format, shape = scale.format, shape_of(x)
        if scale.zero_point is not None or not is_known(scale.term) or format.name == "uint4":
            return False
        if not scale.block:
            has_type = format.dtype in (torch.int8, torch.float8_e4m3fn)
            return has_type and (scale.axis is None or (is_known(x) and not quantizes))
        if quantizes or not is_known(x) or len(shape) != 2:
            return False
        is_whole = x.value.shape[-1] * 2 % scale.block == 0
        return is_whole and scale.block in _BLOCKS.get(format.dtype, ())


class _DryRun(TensorRT):
    def __init__(self) -> None:
        super().__init__()
        self.differences: set[str] = set()
        self.has_dequantize_layer = False
        self.formats: set[str | None] = set()

    def _made(self, *dtypes: torch.dtype) -> object:
        for dtype in dtypes:
            if dtype in REFUSALS:
                raise Unexportable(REFUSALS[dtype])
            self.formats.add(_FORMATS.get(dtype))
        return object()

    def _made_in(self, format: Format) -> object:
        self.formats.add(_FORMATS.get(format.dtype, format.name))
        return self._made()

    def add_layer(self, op: str, handles: Sequence[Any], dtype: torch.dtype) -> Any:
        if op in OPS and not OPS[op].is_cheap:
            self.differences.add("rounding")
        self.differences.update({op.removesuffix("_tanh")} & {"pow", "relu", "gelu"})
        return self._made(dtype)

    def add_reduction(self, op: str, handle: Any, axis: int) -> Any:
        self.differences.add("rounding")
        return self._made()

    def add_softmax(self, handle: Any, axis: int) -> Any:
        return self.add_reduction("sum", handle, axis)

    def add_norm(self, op: str, handles: Sequence[Any], axis: int, eps: float) -> Any:
        return self.add_reduction("sum", handles[0], axis)

    def add_constant(self, tensor: Tensor) -> Any:
        return self._made(tensor.dtype)

    def add_cast(self, wire: Wire, dtype: torch.dtype) -> Any:
        return self._made(wire.dtype, dtype)

    def add_unsqueeze(self, handle: Any, axes: list[int]) -> Any:
        return self._made()

    def add_reshape(self, handle: Any, sizes: list[int]) -> Any:
        if len(sizes) > MAX_RANK:
            raise Unexportable(f"its blocks need a rank above {MAX_RANK}; merge dimensions")
        return self._made()

    def add_gather(self, handle: Any, indices: Any, axis: int) -> Any:
        return self._made()

    def add_codes(self, data: Tensor, format: Format, shape: Sequence[Any]) -> Any:
        return self._made_in(format)

    def add_scalar(self, handle: Any) -> Any:
        return self._made()

    def add_size(self, handle: Any, dim: int) -> Size:
        return self._made()

    def add_range(self, count: Size) -> Any:
        return self._made()

    def add_concat(self, handles: Sequence[Any], axis: int) -> Any:
        return self._made()

    def add_permute(self, handle: Any, order: Sequence[int]) -> Any:
        return self._made()

    def add_view(self, handle: Any, shape: Sequence[Size]) -> Any:
        if len(shape) > MAX_RANK:
            raise Unexportable(f"a view in it has a rank above {MAX_RANK}; merge dimensions")
        return self._made()

    def add_expand(self, handle: Any, own: Shape, shape: Sequence[Size]) -> Any:
        return self.add_view(handle, shape)

    def add_slice(self, handle: Any, own: Shape, dim: int, bounds: Sequence[Size]) -> Any:
        return self._made()

    def move(self, op: str, parts: list[Term], sizes: list[Term], dtype: torch.dtype) -> Term:
        result = super().move(op, parts, sizes, dtype)
        if not is_known(result):
            self._made(result.value.dtype)
        return result

    def add_quantize(self, handle: Any, scale: Scale) -> Any:
        self.differences.add("Q layer")
        return self._made_in(scale.format)

    def add_dequantize(self, handle: Any, scale: Scale) -> Any:
        self.has_dequantize_layer = True
        return self._made_in(scale.format)

    def fmod(self, x: Term, y: Term) -> Term:
        self.differences.add("fmod")
        return super().fmod(x, y)

    def elementwise(self, op: str, operands: Sequence[Term]) -> Term:
        if op == "mul_add" and operands[0].is_float:
            self.differences.add(op)
        return super().elementwise(op, operands)

    def quantize(self, x: Term, *args: Any) -> Term:
        result = super().quantize(x, *args)
        if isinstance(result.value, Wire) and result.value.dtype != torch.int8:
            self.differences.add("ties")
        return result


def _foreign_reader_of_uint8(node: fx.Node) -> fx.Node | None:
    """Our converters pass uint8 values to each other in float32, which others would misread."""
    results = node.users if isinstance(node.meta["val"], Sequence) else [node]
    for result in results:
        for user in result.users if result.meta["val"].dtype == torch.uint8 else ():
            reads_values = isinstance(user.meta.get("val"), (Tensor, Sequence))
            if reads_values and user.op != "output" and not name_if_ours(user.target):
                return user
    return None


def boxes_symbolic_float(node: fx.Node) -> bool:
    """Whether this is the `ones(()) * s` of _ops/dispatch.py. It is converted in float32."""
    if node.target != torch.ops.aten.mul.Tensor or not node.users:
        return False
    factor, number = node.args
    if not (isinstance(factor, fx.Node) and isinstance(number, fx.Node)):
        return False
    is_operand = all(name_if_ours(user.target) for user in node.users)
    if not (is_operand and isinstance(number.meta.get("val"), torch.SymFloat)):
        return False
    one = Rules().folded(factor)
    with real_tensors():
        return one is not None and one.dtype == torch.float64 and one.tolist() == 1


def results_of(node: fx.Node) -> Sequence[Tensor]:
    example = node.meta["val"]
    return example if isinstance(example, Sequence) else [example]


def dtype_at(node: fx.Node) -> torch.dtype:
    """That of an operand that is computed at run time."""
    return torch.float32 if boxes_symbolic_float(node) else node.meta["val"].dtype


def lower(target: Portable, node: fx.Node, term_of: Callable[[fx.Node], Term]) -> Any:
    name = name_if_ours(node.target)
    assert name is not None
    with real_tensors():
        terms: dict[fx.Node, Any] = {source: term_of(source) for source in node.all_input_nodes}
        if name in BLOCK_OPS:
            call = BlockCall.of(name, node.args, node.kwargs)
            return lower_blocks(target, call.map(terms.__getitem__))
        return target.call(read_call(name, node.args, node.kwargs).map(terms.__getitem__))


class Rules:
    """Judges the nodes of one graph, before or after torch-tensorrt has folded its constants."""

    def __init__(self, state: Mapping[str, Tensor] | None = None) -> None:
        """`state` has the values of the placeholders that are weights."""
        self._state = state or {}
        self._values: dict[fx.Node, Any] = {}

    def verdict(self, node: fx.Node) -> Verdict:
        """Judges a node for the current GPU. With none, any GPU may be the target."""
        verdict, gpu = self.verdict_on_any_gpu(node), current_gpu()
        for format in reversed(verdict.formats):
            if gpu and gpu.capability < LEAST_CAPABILITIES[format]:
                return Verdict(f"in TensorRT, {requirement(format)}, and the GPU is {gpu}")
        return verdict

    def verdict_on_any_gpu(self, node: fx.Node) -> Verdict:
        """Judges a node for a GPU that has every number format."""
        if name_if_ours(node.target) == "linear_cross_entropy":
            return Verdict("TensorRT has no layer for this loss; use te.decompose first")
        for source in node.all_input_nodes:
            example = source.meta["val"]
            if example.dim() > MAX_RANK:
                return Verdict(
                    f"{source.name} has rank {example.dim()}, and TensorRT allows {MAX_RANK}; "
                    "merge dimensions with reshape"
                )
            if example.dtype == torch.int16:  # even as weights, which its ONNX parser refuses
                return Verdict(REFUSALS[torch.int16])
        for result in results_of(node):
            if result.dtype in REFUSALS:
                return Verdict(REFUSALS[result.dtype])
        if reader := _foreign_reader_of_uint8(node):
            return Verdict(
                f"{reader.name} reads its uint8 result, which TensorRT allows only at an engine's "
                "inputs and outputs; convert it with te.cast or te.dequantize first"
            )
        run = _DryRun()

        def term_of(source: fx.Node) -> Term:
            if (value := self.folded(source)) is not None:
                return run.known(value)
            dtype, shape = dtype_at(source), static_shape(source.meta["val"].shape)
            return Term(run, Wire(object(), dtype, len(shape), shape), dtype)

        try:
            lower(run, node, term_of)
        except Unexportable as refusal:
            return Verdict(str(refusal))
        if name_if_ours(node.target) in ("quantize_blocks", "fake_quantize_blocks"):
            run.differences.add("ties")
        differences = tuple(key for key in DIFFERENCES if key in run.differences)
        formats = tuple(key for key in LEAST_CAPABILITIES if key in run.formats)
        return Verdict(None, differences, run.has_dequantize_layer, formats)

    def keeps_weights_quantized(self, node: fx.Node) -> bool:
        """Whether a node of constants must stay unfolded, for TensorRT's int8 kernels to use."""
        if not (name_if_ours(node.target) and self._has_constant_inputs(node)):
            return False
        is_float = all(result.is_floating_point() for result in results_of(node))
        return is_float and self.verdict(node).has_dequantize_layer

    def folded(self, node: fx.Node) -> Any:
        """The value that constant folding gives a node, or None."""
        pending = [node]  # not by recursion, which a deep model would exhaust
        while node not in self._values:
            # One input that varies settles it, and the others need not be computed.
            sources = pending[-1].all_input_nodes
            open_source = next((x for x in sources if self._values.get(x) is None), None)
            if open_source is None:
                ready = pending.pop()
                self._values[ready] = self._evaluate(ready)
            elif open_source in self._values:
                self._values[pending.pop()] = None
            else:
                pending.append(open_source)
        return self._values[node]

    def _has_constant_inputs(self, node: fx.Node) -> bool:
        return all(self.folded(source) is not None for source in node.all_input_nodes)

    def _evaluate(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return self._state.get(node.name)
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return value if isinstance(value, Tensor) else None
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not callable(node.target) or is_random or node.is_impure():
            return None
        if self.keeps_weights_quantized(node):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        with real_tensors(), torch.no_grad():
            return node.target(*args, **kwargs)
