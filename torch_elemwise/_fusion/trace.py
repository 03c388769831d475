"""Records one run of a function. Dynamo traces this code too, so it keeps to plain Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_elemwise._fusion.traced import Traced, TracedNumber, TracedTensor, refuse
from torch_elemwise._ir.program import Atom, Graph, Kind, kind_of, parse
from torch_elemwise._ir.spellings import Unfusable, look_up
from torch_elemwise._ir.table import DTYPES, OPS
from torch_elemwise._ops.calls import rank_of, trailing_dimensions, with_trailing
from torch_elemwise._ops.dispatch import SYMBOLIC_NUMBERS, as_number, check_option
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C

# Known only at run time, and so inputs of the program when a function captures them.
RUN_TIME_VALUES = (Tensor, torch.fx.Proxy, *SYMBOLIC_NUMBERS)


# Dynamo passes on the arguments of torch.nn.functional's activations as they were written.
_INPLACE_POSITIONS = dict.fromkeys(("relu", "relu6", "silu", "hardswish", "hardsigmoid"), 1)
_INPLACE_POSITIONS |= {"leaky_relu": 2, "hardtanh": 3}


class UnknownDType(NotImplementedError):
    """torch.fx.symbolic_trace does not know dtypes."""


class Derived(NamedTuple):
    """An input that Python makes from other inputs before each call."""

    name: str
    function: Callable[..., Any]
    operands: tuple[Atom, ...]


@torch_private.constant_under_dynamo
def _result_dtype(text: str, kinds: tuple[Kind, ...]) -> torch.dtype:
    return _C.infer_types(text, kinds)[-1][1]


@torch_private.constant_under_dynamo
def _name_of(function: Any) -> str:
    """Bare, except for our ops, for properties, and for a method with an order of its own."""
    if (ours := torch_private.name_if_ours(function)) is not None:
        return f"elemwise.{ours}"
    if function.__name__ == "__get__":
        return f"Tensor.{function.__self__.__name__}"
    return "Tensor.where" if function is Tensor.where else str(function.__name__)


def _along_axis(value: Any, axis: int, own_count: int, *sources: Any) -> Any:
    """Lays out one source of a scale or zero point. `sources` are its own, then the op's."""
    ranks = [rank_of(source) for source in sources]
    count = trailing_dimensions("fused", axis, max(ranks))
    return with_trailing(value, count if max(ranks[:own_count]) == 1 else 0)


class Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.values: dict[str, Any] = {}  # of the inputs, in this run
        self.captured: list[str] = []
        self.derived: list[Derived] = []
        # Whether the function has seen a dtype that promotion gave.
        self.saw_promotion = False
        self._looking = False

    def argument(self, value: Any) -> Traced:
        name = self.graph.input()
        self.values[name] = value
        is_tensor = isinstance(value, (Tensor, torch.fx.Proxy))
        return TracedTensor(self, name) if is_tensor else TracedNumber(self, name)

    def atom(self, value: Any, op: str = "fuse", parameter: str = "a result") -> Atom:
        if isinstance(value, Traced):
            if value._trace is not self:
                raise RuntimeError("te.fuse: a traced value came from another function's trace")
            return value._name
        if not isinstance(value, RUN_TIME_VALUES) and not torch_private.varies_under_dynamo(value):
            number: Atom = as_number(op, parameter, value)
            return number
        for name in self.captured if isinstance(value, Tensor) else ():
            if self.values[name] is value:
                return name
        self.captured.append(self.argument(value)._name)
        return self.captured[-1]

    def derive_number(self, function: Callable[..., Any], operands: Sequence[Any]) -> Traced:
        atoms = tuple(map(self.atom, operands))
        result = self.argument(
            function(*[self.values[x] if isinstance(x, str) else x for x in atoms])
        )
        self.derived.append(Derived(result._name, function, atoms))
        return result

    def dtype_of(self, name: str) -> torch.dtype:
        step = self.graph.steps.get(name)
        if step is not None and (step.op == "cast" or OPS[step.op].gives_bool):
            dtype: torch.dtype = step.options.get("dtype", torch.bool)
            return dtype
        text, inputs = self.graph.write([name])
        values = [self.values[x] for x in inputs]
        if any(isinstance(value, torch.fx.Proxy) for value in values):
            raise UnknownDType("te.fuse: dtypes are not known under torch.fx.symbolic_trace")
        self.saw_promotion = self.saw_promotion or step is not None
        self._looking = True
        kinds = tuple([kind_of(value) for value in values])
        self._looking = False
        return kinds[0][0] if step is None else _result_dtype(text, kinds)

    def make(self, op: str, *operands: Any, **options: Any) -> TracedTensor:
        """Records one of our ops."""
        parameters = OPS[op].parameters
        atoms = [
            None if x is None and p.type.endswith("?") else self.atom(x, op, p.name)
            for p, x in zip(parameters, operands, strict=False)
        ]
        for parameter in parameters[len(atoms) :]:
            if options.get(parameter.name) is not None or not parameter.type.endswith("?"):
                check_option(
                    op, parameter.name, parameter.type.rstrip("?"), options[parameter.name]
                )
            if parameter.type.startswith("Scalar") and options.get(parameter.name) not in (
                None,
                *DTYPES,
            ):
                refuse(op, f"{options[parameter.name]} is not supported")
        axis = options.pop("axis", None)
        if axis is not None:
            everything = self.graph.reach([x for x in atoms if isinstance(x, str)])[0]
            atoms = [
                self._laid_along(x, axis, everything)
                if p.follows_axis and isinstance(x, str)
                else x
                for p, x in zip(parameters, atoms, strict=False)
            ]
        return TracedTensor(self, self.graph.add(op, atoms, options))

    def _laid_along(self, name: str, axis: int, everything: Sequence[str]) -> str:
        """Program text has no axis, so this computes a parameter from views of its sources."""
        sources, steps = self.graph.reach([name])
        moved = {}
        for source in sources:
            moved[source] = self.argument(self.values[source])._name
            operands: tuple[Atom, ...] = (source, axis, len(sources), *sources, *everything)
            self.derived.append(Derived(moved[source], _along_axis, operands))
        for step in steps:
            op, operands_, options = self.graph.steps[step]
            renamed = [moved[x] if isinstance(x, str) else x for x in operands_]
            moved[step] = self.graph.add(op, renamed, options)
        return moved[name]

    def call_torch(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records a function or a method of PyTorch's."""
        spelling, in_place = look_up(name)
        if spelling is None:
            refuse(name)
        if len(args) - 1 == _INPLACE_POSITIONS.get(name):
            args, kwargs = args[:-1], {"inplace": args[-1]}
        options = {key: value for key, value in kwargs.items() if key != "inplace"}
        try:
            result = spelling(self.make, *args, **options)
        except (TypeError, Unfusable) as error:
            refuse(f"this call of {name}", str(error))
        if not in_place and not kwargs.get("inplace"):
            return result
        target = args[0]
        if not isinstance(target, TracedTensor) or target._name not in self.graph.steps:
            refuse(name, "it would change an argument or a captured tensor in place")
        if result.dtype != target.dtype:
            if (
                target.dtype == torch.bool
                or result.dtype.is_floating_point > target.dtype.is_floating_point
            ):
                raise RuntimeError(f"{name}: {result.dtype} cannot be cast to {target.dtype}")
            result = self.make("cast", result, dtype=target.dtype)
        target._name = result._name
        return target

    def call_ours(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name.endswith("_out") or kwargs.get("out") is not None:
            refuse(f"{name.strip('_').removesuffix('_out')} with out=", "use its result instead")
        if name in OPS and OPS[name].is_triangle:
            refuse(name, "its result depends on an element's position")
        weak = kwargs.get("weak", 0)
        if name not in OPS:
            inputs, text = *args, *[kwargs[key] for key in ("inputs", "program")[len(args) :]]
            atoms = [
                self.atom(self._unboxed(x) if weak >> i & 1 else x) for i, x in enumerate(inputs)
            ]
            return [TracedTensor(self, str(x)) for x in self.graph.inline(parse(text), atoms)]
        op = OPS[name]
        arguments = [*args, *[kwargs.get(x.name, x.default) for x in op.parameters[len(args) :]]]
        operands = [
            self._unboxed(x) if weak >> i & 1 else x for i, x in enumerate(arguments[: op.arity])
        ]
        options = zip(op.parameters, arguments, strict=True)
        return self.make(name, *operands, **{p.name: x for p, x in options if not p.is_operand})

    def _unboxed(self, value: Any) -> Any:
        step = self.graph.steps.get(value._name) if isinstance(value, Traced) else None
        if step is None or step.op != "cast":
            refuse("a call with weak=", "pass the number itself")
        number = step.operands[0]
        return TracedNumber(self, number) if isinstance(number, str) else number

    def _constant(self, data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
        if isinstance(data, (list, tuple)):
            refuse("the making of a tensor", "make it outside the function")
        if dtype is None and isinstance(data, (Tensor, TracedTensor)):
            return data
        if dtype is None:
            return self.make("where", True, data, data)
        return self.make("cast", data, dtype=torch.int64 if dtype == torch.uint64 else dtype)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._looking:
            return func(*args, **kwargs)
        name = _name_of(func)
        if name.startswith("elemwise."):
            return self.call_ours(name.removeprefix("elemwise."), args, kwargs)
        if name in ("Tensor.dtype", "Tensor.is_nested", "promote_types"):
            return func(*args, **kwargs)
        if name == "Tensor.where":
            return self.call_torch("where", (args[1], args[0], *args[2:]), kwargs)
        if name.startswith("Tensor."):
            refuse(name, "one program serves every shape and device")
        if name == "is_floating_point":
            return args[0].dtype.is_floating_point
        if name in ("tensor", "as_tensor", "scalar_tensor"):
            return self._constant(*args, **kwargs)
        return self.call_torch(name, args, kwargs)
