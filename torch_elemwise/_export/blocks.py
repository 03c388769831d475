"""The ops of the block formats as layers: the target's own where it has them, else the formulas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._execute.block_ops import OVERLOADS
from torch_elemwise._export.network import Unexportable, Wire, is_known, known_tensor, shape_of
from torch_elemwise._export.portable import Portable, Scale
from torch_elemwise._ir import block_formulas, definitions
from torch_elemwise._ir.formats import FORMATS, blocking_of
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._runtime.torch_private import schema_of

_FLOAT, _E2M1, _E8M0 = torch.float32, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


class BlockCall(NamedTuple):
    name: str
    x: Any  # the real values, or the data
    format: str
    block: Any
    scale: Any
    zero_point: Any
    tensor_scale: Any
    dtype: Any = None

    @classmethod
    def of(cls, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "BlockCall":
        names = [x.name for x in schema_of(OVERLOADS[name]).arguments]
        given: dict[str, Any] = dict.fromkeys(names) | dict(zip(names, args, strict=False))
        given |= kwargs
        return cls(name, given.pop(names[0]), **given)

    def map(self, function: Callable[[Any], Any]) -> "BlockCall":
        operands = {key: getattr(self, key) for key in ("x", "scale", "zero_point", "tensor_scale")}
        return self._replace(**{key: function(x) for key, x in operands.items() if x is not None})

    def parameters(self) -> tuple[Any, Any, Any]:
        return self.scale, self.zero_point, self.tensor_scale


class _Described(NamedTuple):
    shape: Sequence[int | None]
    dtype: torch.dtype


def lower_blocks(target: Portable, call: BlockCall) -> Any:
    """The handles of what the call's schema returns. Its operands are terms."""
    operands = [x for x in (call.x, *call.parameters()) if x is not None]
    if call.name == "dequantize_blocks":
        results = [_Blocks(target, call).dequantized().to(call.dtype or _FLOAT)]
    elif all(map(is_known, operands)):
        results = _of_weights(target, call)
    elif call.name == "quantize_blocks":
        results = _Blocks(target, call).quantized()
    else:
        results = [_Blocks(target, call).faked().to(call.x.dtype)]
    handles = target.handles_of(results, operands)
    return handles if len(handles) > 1 else handles[0]


def _of_weights(target: Portable, call: BlockCall) -> list[Term]:
    """They are quantized now, so that the network holds their codes."""
    given = call.map(known_tensor)
    results = OVERLOADS["quantize_blocks"](given.x, call.format, call.block, *given.parameters())
    data, scale = map(target.known, results)
    if call.name == "quantize_blocks":
        return [data, scale]
    stored = call._replace(name="dequantize_blocks", x=data, scale=scale)
    return [_Blocks(target, stored).dequantized().to(call.x.dtype)]


class _Blocks:
    def __init__(self, target: Portable, call: BlockCall) -> None:
        self._target, self._call, self._format = target, call, FORMATS[call.format]
        lengths = call.block or [self._format.default_block]
        sizes = shape_of(call.x)[-len(lengths) :]
        if None in sizes and (list(lengths) != [-1] or self._format.is_packed):
            raise Unexportable(
                "a dimension that is cut into blocks or pairs must have a fixed size; export it "
                "as static"
            )
        seen = call.map(lambda x: _Described(shape_of(x), x.dtype))
        self._blocking = blocking_of(call.name, seen.x, call.format, call.block, seen.parameters())
        self._rank = len(self._blocking.shape)
        self._lengths = (*[1] * self._blocking.first_dim, *self._blocking.lengths)
        self._of_blocks = self._formulas(lambda x: x)

    def _formulas(self, laid_out: Callable[[Term], Term]) -> block_formulas.Formulas:
        zero_point, tensor_scale = (
            None if x is None else laid_out(x.to(_FLOAT)) for x in self._call.parameters()[1:]
        )
        return block_formulas.Formulas(self._format, zero_point, tensor_scale, self._step)

    def _step(self, op: str, x: Term, *others: Any) -> Term:
        if op == "cast":
            return definitions.cast(x, *others)
        return self._target.elementwise(op, [x, *others])

    def _padded_shape(self, x: Term) -> tuple[int | None, ...]:
        return (*[1] * (self._rank - len(shape_of(x))), *shape_of(x))

    def _repeated(self, x: Term, dim: int) -> Term:
        blocks = torch.arange(self._blocking.shape[dim], device="cpu") // self._lengths[dim]
        return self._target.gathered(x, blocks * (self._padded_shape(x)[dim] != 1), dim, self._rank)

    def _spread(self, x: Term) -> Term:
        """From a value for each block to what broadcasts to the elements."""
        for dim in range(self._blocking.first_dim, self._rank):
            if self._padded_shape(x)[dim] != 1 and self._lengths[dim] != 1:
                x = self._repeated(self._target.wired(x), dim)
        return x

    def _amax(self, x: Term) -> Term:
        x, target = self._target.wired(x).abs(), self._target
        for dim in reversed(range(self._blocking.first_dim, self._rank)):
            size, count, length = shape_of(x)[dim], self._blocking.counts[dim], self._lengths[dim]
            if count == 1:
                x = target.reduced("amax", x, dim)
                continue
            assert size is not None
            if size != count * length:  # the last element fills the short block
                filled = torch.arange(count * length, device="cpu").clamp(max=size - 1)
                x = target.gathered(x, filled, dim, self._rank)
            before, after = shape_of(x)[:dim], shape_of(x)[dim + 1 :]
            x = target.reduced(
                "amax", target.reshaped(x, (*before, count, length, *after)), dim + 1
            )
            x = target.reshaped(x, (*before, count, *after))
        return x

    def _scale(self) -> tuple[block_formulas.Scale, Term]:
        """Also gives it as it is stored."""
        given = self._call.scale
        if given is not None:
            return block_formulas.Scale(given.to(_FLOAT), given.dtype == _E8M0), given
        return self._of_blocks.computed_scale(self._amax(self._call.x.to(_FLOAT)))

    def _layer_scale(self, unit: Term) -> Scale | None:
        """Layers take one scale, one for each index of an axis, or blocks along one axis."""
        target, blocking, last = self._target, self._blocking, self._rank - 1
        zero_point = self._call.zero_point
        if zero_point is not None:
            if not is_known(zero_point):
                return None
            values = known_tensor(zero_point)
            if ((values < self._format.least) | (values > self._format.largest)).any():
                return None
            zero_point = zero_point if values.any() else None
        if zero_point is not None and shape_of(zero_point) != shape_of(unit):
            unit = unit + zero_point.to(_FLOAT) * 0
        if 0 in blocking.shape or (is_known(unit) and not target.suits_layer(unit)):
            return None
        varying = [dim for dim, size in enumerate(self._padded_shape(unit)) if size != 1]
        if not varying or (len(varying) == 1 and self._lengths[varying[0]] == 1):
            axis = varying[0] if varying else None
            return Scale(unit, axis, self._format, zero_point)
        if blocking.shape[last] is None or any(
            blocking.shape[dim] is None for dim in range(last) if dim not in varying
        ):
            return None

        def laid_out(x: Term) -> Term:
            for dim in range(last):
                if self._padded_shape(x)[dim] != blocking.shape[dim]:
                    x = self._repeated(x, dim)
            return x

        length = self._lengths[last] if last in varying else blocking.shape[last]
        if zero_point is not None and shape_of(zero_point):
            zero_point = laid_out(zero_point)
        return Scale(laid_out(unit), last, self._format, zero_point, length)

    def _stored(self, scale: block_formulas.Scale) -> Term | None:
        """From a quantize layer, if there is one."""
        x, target = self._call.x.to(_FLOAT), self._target
        found = self._layer_scale(scale.value)
        if self._format.has_tensor_scale:  # its formula multiplies, where the layer would divide
            found = Scale(x.constant(1), None, self._format)
        if found is None or not target.takes_blocks(x, found, quantizes=True):
            return None
        if self._format.has_tensor_scale:
            x = self._formulas(self._spread).scaled(x, self._spread_scale(scale))
        return self._elements(
            target.add_quantize(target.handle(x, _FLOAT, self._rank), found), self._format.dtype
        )

    def _elements(self, handle: Any, dtype: torch.dtype = _FLOAT) -> Term:
        """One for each real value, also where `dtype` stands for pairs."""
        return Term(self._target, Wire(handle, dtype, self._rank, self._blocking.shape), dtype)

    def _widened(self, stored: Term) -> Term:
        """From the target's own type of 4 bits."""
        return self._elements(self._target.add_cast(stored.value, _FLOAT))

    def _spread_scale(self, scale: block_formulas.Scale) -> block_formulas.Scale:
        return scale._replace(value=self._spread(scale.value))

    def _codes(self, scale: block_formulas.Scale) -> Term:
        formulas = self._formulas(self._spread)
        return formulas.codes(formulas.scaled(self._call.x.to(_FLOAT), self._spread_scale(scale)))

    def _reals(self, codes: Term, scale: block_formulas.Scale) -> Term:
        unit = self._spread(self._of_blocks.unit(scale))
        return self._formulas(self._spread).levels(codes) * unit

    def _from_layer(self, handle: Any, found: Scale) -> Term:
        return self._elements(self._target.add_dequantize(handle, found))

    def _packed(self, codes: Term) -> Term:
        *leading, last = shape_of(codes)
        assert last is not None
        pairs = self._target.reshaped(codes.to(_FLOAT), (*leading, last // 2, 2))
        return self._target.reshaped(pairs.pack(), (*leading, last // 2)).to(torch.uint8)

    def _unpacked(self, data: Term) -> Term:
        target = self._target
        if is_known(data):
            data = target.known(data.value.view(torch.uint8))
        pairs = target.reshaped(target.wired(data).to(_FLOAT), (*shape_of(data), 1))
        high = (pairs / 16).floor()
        is_high = target.known(torch.tensor([False, True], device="cpu"))
        codes = target.reshaped(where(is_high, high, pairs - high * 16), self._blocking.shape)
        return where(codes > 7, codes - 16, codes) if self._format.least == -8 else codes

    def quantized(self) -> list[Term]:
        scale, kept = self._scale()
        data = self._stored(scale)
        if self._format.dtype == torch.uint8:
            data = self._packed(self._codes(scale) if data is None else self._widened(data))
        elif data is None:
            data = self._codes(scale)
            data = self._of_blocks.levels(data).to(_E2M1) if self._format.is_packed else data
        is_byte = self._call.scale is None and self._format.scale_dtype == _E8M0
        return [data, scale.value.to(_E8M0) if is_byte else kept]

    def dequantized(self) -> Term:
        data, target, scale = self._call.x, self._target, self._scale()[0]
        found = self._layer_scale(self._of_blocks.unit(scale))
        is_typed = is_known(data) or data.dtype != torch.uint8  # no layer reads pairs from bytes
        if found is not None and is_typed and target.takes_blocks(data, found, quantizes=False):
            if not is_known(data):
                return self._from_layer(target.handle(data, data.dtype, self._rank), found)
            handle = target.add_codes(data.value, self._format, self._blocking.shape)
            return self._from_layer(handle, self._with_stored_scale(found))
        if data.dtype == _E2M1 and not is_known(data):
            return self._widened(data) * self._spread(self._of_blocks.unit(scale))
        return self._reals(
            self._unpacked(data) if self._format.is_packed else target.wired(data), scale
        )

    def _with_stored_scale(self, found: Scale) -> Scale:
        """NVFP4's scales stay in fp8, under a dequantize layer of their own, as TensorRT wants."""
        scale, target = self._call.scale, self._target
        is_standard = self._format.has_tensor_scale and scale.dtype == self._format.scale_dtype
        if not (is_standard and is_known(scale) and shape_of(scale) == shape_of(found.term)):
            return found
        factor = self._of_blocks.unit(block_formulas.Scale(Term(target, 1.0, _FLOAT)))
        if not is_known(factor) or known_tensor(factor).numel() != 1:
            return found
        format, shape = FORMATS["fp8_e4m3"], shape_of(scale)
        codes = target.add_codes(scale.value, format, shape)
        handle = target.add_dequantize(codes, Scale(factor, None, format))
        return found._replace(term=Term(target, Wire(handle, _FLOAT, len(shape), shape), _FLOAT))

    def faked(self) -> Term:
        scale = self._scale()[0]
        found = self._layer_scale(self._of_blocks.unit(scale))
        stored = None if found is None else self._stored(scale)
        if stored is None or found is None:
            return self._reals(self._codes(scale), scale)
        return self._from_layer(stored.value.handle, found)
