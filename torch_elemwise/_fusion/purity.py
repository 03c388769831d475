"""Proves that a function depends on nothing but its arguments and a list of watched values.

The proof follows each object that the function can reach, through its variables and its calls. An
object may only be read, by a path such as `self.weight` that a watch repeats, or called, and then
its code is proved in turn. Only tensors, constants and known functions may meet an operator or a
known function. So nothing that the function can hold has state that we do not watch, or can be
changed by it. The proof fails for some harmless code, whose Python then runs at each call.
"""

import contextvars
import functools
import inspect
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_elemwise._execute import block_ops
from torch_elemwise._fusion.abstract_values import (
    DATA,
    NONE,
    Constant,
    Getter,
    Keywords,
    Reference,
    Super,
    Unknown,
    Unproved,
    Value,
    literal,
)
from torch_elemwise._fusion.bytecode import MOST_STEPS, Interpreter
from torch_elemwise._fusion.factories import FACTORIES
from torch_elemwise._fusion.modules import has_stock_getattr
from torch_elemwise._fusion.quantized_weights import WEIGHT_METADATA, linear_for
from torch_elemwise._fusion.tape import is_known, name_of
from torch_elemwise._fusion.watches import ALIKE, SAME, Watches, is_tensor
from torch_elemwise._fusion.watches import Watch as Watch
from torch_elemwise._ops import FUNCTIONS
from torch_elemwise._ops.dispatch import SYMBOLIC_NUMBERS, is_number
from torch_elemwise._runtime import torch_tracing

_DEEPEST_CALL = 24
_CONSTANTS = (str, type(None), torch.dtype, torch.device, torch.memory_format, type(...))
_SINGLETONS = (type(None), bool, torch.dtype, type(...))
# The proof decides branches on constants of exactly these types, whose operators it can trust.
_LITERALS = (*_SINGLETONS, int, float, str)
_ERRORS = (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError)
_TAKE_TEXT = (*_ERRORS, torch_tracing.assert_true)
_PURE = (
    *(abs, bool, float, int, isinstance, len, list, max, min, pow, range, round, tuple, *_ERRORS),
    *(all, any, enumerate, reversed, slice, sum, zip, torch_tracing.assert_true),
    *(Tensor, torch.finfo, torch.iinfo, torch.is_tensor, torch.promote_types),
    *FACTORIES,
    *FUNCTIONS.values(),
    *block_ops.FUNCTIONS.values(),
    *[value for name, value in vars(math).items() if callable(value) and name[0] != "_"],
)
_PURE_IDS = frozenset(map(id, _PURE))
# Those of torch.finfo and torch.iinfo, and of what `max` gives along a dimension.
_FIELDS = ("eps", "min", "max", "tiny", "smallest_normal", "bits", "values", "indices")
_READ_LISTS = (enumerate, list, reversed, zip)
_LIST_METHODS = ("append", "extend", "insert", "pop", "reverse")


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS) or (
        is_number(value) and not isinstance(value, SYMBOLIC_NUMBERS)
    )


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in _LITERALS


def _is_known_function(value: Any) -> bool:
    return id(value) in _PURE_IDS or bool(name_of(value))


class _Prover(Interpreter):
    """Says what a pure function may do with each value, and watches what it reads."""

    def __init__(self, given: Sequence[Any], most_steps: int) -> None:
        super().__init__(most_steps)
        self.watches = Watches(given)
        self._depth = 0  # of the calls that are being followed
        # The positions of the watches of calls that gave data, and so choose no later branch.
        self.in_finished_calls = set[int]()

    def _kind(self, value: Value) -> type | None:
        """Gives the type of a reference's object, which is then watched."""
        if isinstance(value, Reference):
            return type(self.watches.expect(value.position, ALIKE))
        return None

    def _is_data(self, value: Value) -> bool:
        """Says whether the value is opaque to the proof, as a tensor is."""
        if isinstance(value, Reference):
            found = self.watches.values[value.position]
            return is_tensor(found) or _is_constant(found)
        return not isinstance(value, Keywords | Getter | Super)

    def data(self, *values: Value) -> Value:
        for value in values:
            if isinstance(value, tuple):
                self.data(*value)
            elif isinstance(value, Reference):
                found = self.watches.expect(value.position, ALIKE)
                if _is_constant(found) or _is_known_function(found):
                    self.watches.expect(value.position, SAME)
                elif type(found) is tuple:
                    self.data(self.resolve(value))
                elif not is_tensor(found):  # a list is refused too, since data may be written to
                    raise Unproved(f"it uses a {type(found).__name__}")
            elif value is not DATA and not isinstance(value, Constant):
                raise Unproved
        return DATA

    def resolve(self, value: Value) -> Value:
        if not isinstance(value, Reference):
            return value
        position = value.position
        found = self.watches.values[position]
        if type(found) in (int, float) and self.watches.is_keyed(position):
            return value  # the key has only its type
        if _is_literal(found):
            return literal(self.watches.expect(position, SAME))
        if type(found) is tuple:
            return tuple(map(Reference, self.watches.items(position)))
        return value

    def items(self, value: Value) -> tuple[Value, ...] | None:
        if isinstance(value := self.resolve(value), tuple):
            return value
        if isinstance(value, Reference) and self._kind(value) is list:
            return tuple(map(Reference, self.watches.items(value.position)))
        self.data(value)
        return None

    def keywords(self, value: Value) -> dict[str, Value]:
        if isinstance(value, Keywords):
            return dict(value.items)
        if not isinstance(value, Reference):
            raise Unproved
        return {name: Reference(x) for name, x in self.watches.keywords(value.position).items()}

    def _is_dict(self, value: Value) -> bool:
        return isinstance(value, Keywords) or self._kind(value) is dict

    def _entry(self, owner: Value, key: Value) -> Value | None:
        """Gives a dict's item, or None if it has none."""
        if not isinstance(key := self.resolve(key), Constant) or key.kind is not str:
            raise Unproved
        if not isinstance(owner, Reference):
            return self.keywords(owner).get(key.value)
        if key.value in self.watches.values[owner.position]:
            return Reference(self.watches.read(owner.position, key.value))
        self.watches.expect_absent(owner.position, key.value)
        return None

    def variable(self, function: int, name: str, is_free: bool) -> Value:
        read, values = self.watches.read, self.watches.values
        if is_free:
            index = values[function].__code__.co_freevars.index(name)
            return Reference(read(read(read(function, "__closure__"), index), "cell_contents"))
        for scope in ("__globals__", "__builtins__"):
            if type(values[position := read(function, scope)]) is not dict:
                break
            if (found := self._entry(Reference(position), literal(name))) is not None:
                return found
        raise Unproved

    def module(self, function: int, name: str) -> Value:
        return Reference(self.watches.imported(function, name))

    def attribute(self, owner: Value, name: str) -> Value:
        if name == "get" and (self._is_dict(owner) or self._kind(owner) is contextvars.ContextVar):
            return Getter(owner)
        if isinstance(owner, Super) and owner.method is None:
            if type(self.watches.look_up(owner.start.position, name)) is not types.FunctionType:
                raise Unproved
            method = Reference(self.watches.read(owner.start.position, name))
            return Super(owner.start, owner.instance, method)
        if isinstance(owner, Reference) and not self._is_data(owner):
            found = self.watches.look_up(owner.position, name)
            if name in WEIGHT_METADATA and linear_for(type(self.watches.values[owner.position])):
                return Reference(self.watches.read(owner.position, name))
            if type(found) is not property:
                return Reference(self.watches.attribute(owner.position, name))
            return self._property(owner, name, found)
        if owner is DATA and name in _LIST_METHODS:  # such a list is the function's own
            return DATA
        # Those of tensors reach the trace. Any other might be state that is not watched.
        is_a_tensors = hasattr(Tensor, name) and is_known(name)
        if not (is_a_tensors or name in _FIELDS) or name.startswith("_"):
            raise Unproved(f"it uses .{name}")
        return self.data(owner)

    def _property(self, owner: Reference, name: str, found: property) -> Value:
        descriptor = self.watches.class_attribute(owner.position, name)
        holder = self.watches.values[owner.position]
        # An AttributeError in a property would lead to `__getattr__`.
        may_recover = hasattr(type(holder), "__getattr__") and not has_stock_getattr(holder)
        if self.watches.expect(descriptor, SAME) is not found or may_recover:
            raise Unproved
        return self.call(Reference(self.watches.read(descriptor, "fget")), [owner], {})

    def subscript(self, owner: Value, key: Value) -> Value:
        if self._is_dict(owner):
            if (found := self._entry(owner, key)) is None:
                raise Unproved
            return found
        items, index = self.items(owner), self.resolve(key)
        if items is not None and isinstance(index, Constant):
            if index.kind is int and -len(items) <= index.value < len(items):
                return items[index.value]
            if index.kind is slice and self._kind(owner) is not list:
                return items[slice(*index.value)]
        return self.data(items or (), key)

    def contains(self, owner: Value, key: Value) -> bool | None:
        if self._is_dict(owner):
            return self._entry(owner, key) is not None
        items = self.items(owner)
        self.data(items or (), key)
        if items is None:
            return None
        answers = [self.truth(self.compare("==", key, x)) for x in items]
        # NaN is in a tuple that holds that very object.
        is_float = isinstance(known := self.resolve(key), Constant) and known.kind is float
        return None if None in answers or is_float else any(answers)

    def _length(self, value: Value) -> int | None:
        if self._is_dict(value):
            return len(self.keywords(value))
        return None if (items := self.items(value)) is None else len(items)

    def truth(self, value: Value) -> bool | None:
        if isinstance(value := self.resolve(value), Constant):
            return value.kind is slice or bool(value.value)
        kind = None if self._is_data(value) else self._kind(value)
        if kind and not (hasattr(kind, "__bool__") or hasattr(kind, "__len__")):
            return True
        return None if (length := self._length(value)) is None else length > 0

    def is_identical(self, first: Value, second: Value) -> bool | None:
        if not isinstance(second := self.resolve(second), Constant):
            raise Unproved  # whether two tensors are one object is not part of any key
        if second.kind not in _SINGLETONS:
            raise Unproved
        if isinstance(first, Reference) and self._kind(first) is not second.kind:
            return False
        if isinstance(first := self.resolve(first), Constant):
            return first.value is second.value
        return None if first is DATA else False

    def is_super(self, value: Value) -> bool:
        if not isinstance(value, Reference) or self.watches.values[value.position] is not super:
            return False
        self.watches.expect(value.position, SAME)
        return True

    def call(self, callee: Value, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
        first = len(self.watches.values)
        if (result := self._call_value(callee, args, kwargs)) is DATA:
            self.in_finished_calls.update(range(first, len(self.watches.values)))
        return result

    def _call_value(
        self, callee: Value, args: Sequence[Value], kwargs: Mapping[str, Value]
    ) -> Value:
        match callee, args:
            case Super(_, instance, Reference() as function), _:
                return self.call(function, [instance, *args], kwargs)
            case _, [Reference(kind), Reference() as instance] if self.is_super(callee):
                return Super(Reference(self.watches.next_class(kind, instance.position)), instance)
        if isinstance(callee, Getter) and not kwargs:
            return self._get(callee.owner, args)
        if callee == literal(AssertionError):
            return self._call_known(AssertionError, args, kwargs)
        if not isinstance(callee, Reference):
            return self.data(callee, *args, *kwargs.values())
        watches, position = self.watches, callee.position
        value = watches.expect(position, ALIKE)

        def part(name: str) -> Reference:
            return Reference(watches.read(position, name))

        if _is_known_function(value):
            return self._call_known(watches.expect(position, SAME), args, kwargs)
        if type(value) is types.FunctionType:
            return self._enter(position, args, kwargs)
        if type(value) is types.MethodType:
            return self.call(part("__func__"), [part("__self__"), *args], kwargs)
        if type(value) is functools.partial:
            args = [*(self.items(part("args")) or ()), *args]
            return self.call(part("func"), args, self.keywords(part("keywords")) | dict(kwargs))
        found = inspect.getattr_static(type(value), "__call__", None)
        if type(found) is not types.FunctionType or isinstance(value, type | Tensor):
            if isinstance(getattr(value, "__self__", None), types.ModuleType | None):
                watches.expect(position, SAME)  # another function here might be a known one
            raise Unproved(f"it calls {getattr(value, '__name__', type(value).__name__)}")
        method = watches.class_attribute(position, "__call__")
        if watches.expect(method, SAME) is not torch_tracing.MODULE_CALL:
            return self.call(Reference(method), [callee, *args], kwargs)
        watches.expect_no_hooks(position)
        return self.call(self.attribute(callee, "forward"), args, kwargs)

    def _call_known(
        self, function: Any, args: Sequence[Value], kwargs: Mapping[str, Value]
    ) -> Value:
        if function is nn.functional.linear:
            weight = args[1] if args[1:] else kwargs.get("weight", DATA)
            if (kind := self._kind(weight)) and (linear := linear_for(kind)):
                return self.call(Reference(self.watches.constant(linear)), args, kwargs)
        if any(function is x for x in FACTORIES):  # a mode may give it a device
            self.watches.expect_true("no mode", lambda: not torch_tracing.count_function_modes())
        if function is len and len(args) == 1 and not kwargs:
            return DATA if (length := self._length(args[0])) is None else literal(length)
        if function is tuple and len(args) == 1 and not kwargs:
            return DATA if (items := self.items(args[0])) is None else items
        if function is isinstance and len(args) == 2 and not self._is_data(args[0]):
            return self._is_instance(*args)
        if any(function is x for x in _TAKE_TEXT) and Unknown.TEXT in args:
            return self.show([*args, *kwargs.values()])
        if name_of(function) or any(function is x for x in _READ_LISTS):
            return self._call_on_lists(function, [*args, *kwargs.values()])
        return self.data(*args, *kwargs.values())

    def _call_on_lists(self, function: Any, arguments: Sequence[Value]) -> Value:
        """Calls a function that may read watched lists, since it neither changes nor keeps one."""
        lists = [x for x in arguments if self._kind(x) is list]
        self.data(*[self.items(x) or () if x in lists else x for x in arguments])
        # An in-place `_foreach` op gives its list back, which must not become data.
        return lists[0] if lists and getattr(function, "__name__", "").endswith("_") else DATA

    def _is_instance(self, value: Value, classes: Value) -> Value:
        """Decides `isinstance` for a watched object, and classes that do not customize it."""
        kind, classes, answer = self._kind(value), self.resolve(classes), False
        for x in classes if isinstance(classes, tuple) else [classes]:
            if kind is None or not isinstance(x, Reference):
                raise Unproved
            other = self.watches.expect(x.position, SAME)
            if type(other) is not type and other is not Tensor:
                raise Unproved
            answer |= issubclass(kind, other)
        if isinstance(value, Reference):
            self.watches.class_attribute(value.position, "__class__")  # it must not be disguised
        return literal(answer)

    def _get(self, owner: Value, args: Sequence[Value]) -> Value:
        """Gives the result of `get` on a dict or a context variable."""
        if self._is_dict(owner) and len(args) in (1, 2):
            found = self._entry(owner, args[0])
            return (*args, NONE)[1] if found is None else found
        if args or self._is_dict(owner) or not isinstance(owner, Reference):
            raise Unproved
        variable = self.watches.expect(owner.position, SAME)
        if not _is_literal(value := variable.get()):
            raise Unproved
        self.watches.expect_true(variable, _holds(variable, value))
        return literal(value)

    def _enter(self, function: int, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
        """Binds the arguments as Python does, and follows the function's code."""
        code = self.watches.expect(self.watches.read(function, "__code__"), SAME)
        if code is torch_tracing.DECORATED_CODE:
            return self.call(self._under_no_grad(function), args, kwargs)
        count, names = code.co_argcount, iter(code.co_varnames)
        parameters = [next(names) for _ in range(count + code.co_kwonlyargcount)]
        variables, rest = dict(zip(parameters[:count], args, strict=False)), dict(kwargs)
        for i, name in enumerate(parameters):
            if i >= code.co_posonlyargcount and name in rest and name not in variables:
                variables[name] = rest.pop(name)
            elif name not in variables:
                variables[name] = self._default(function, i - count if i < count else name)
        if code.co_flags & inspect.CO_VARARGS:
            variables[next(names)] = tuple(args[count:])
        if code.co_flags & inspect.CO_VARKEYWORDS:
            variables[next(names)] = Keywords(tuple(rest.items()))
        # Arguments that do not fit raise a TypeError, and a call that raises is not replayed.
        if self._depth >= _DEEPEST_CALL:
            raise Unproved
        self._depth += 1
        result = self.run(function, code, variables)
        self._depth -= 1
        return result

    def _under_no_grad(self, function: int) -> Value:
        """Gives what `torch.no_grad()` has decorated. The trace sees the change of mode itself."""
        maker = self.variable(function, "ctx_factory", True)
        if not isinstance(maker, Reference) or torch_tracing.is_in_forward_mode():
            raise Unproved
        if type(self.watches.expect(maker.position, SAME).__self__) is not torch.no_grad:
            raise Unproved
        # The trace refuses it in forward mode, since tangents pass through no_grad.
        self.watches.expect_true("no tangents", lambda: not torch_tracing.is_in_forward_mode())
        return self.variable(function, "func", True)

    def _default(self, function: int, key: int | str) -> Value:
        """Reads a default, by its keyword or its index from the end."""
        defaults = self.watches.read(
            function, "__defaults__" if type(key) is int else "__kwdefaults__"
        )
        if type(self.watches.expect(defaults, ALIKE)) not in (tuple, dict):
            raise Unproved
        return Reference(self.watches.read(defaults, key))


def _holds(variable: contextvars.ContextVar[Any], value: Any) -> Callable[[], bool]:
    """Makes the test that a context variable still has this value."""

    def holds() -> bool:
        try:
            return variable.get() is value
        except LookupError:
            return False

    return holds


class Proof(NamedTuple):
    """The outcome of a proof. If it succeeds, it holds for each call that passes the watches."""

    watches: tuple[Watch, ...]
    doubt: str  # why the function may not be pure, and where; empty if it is pure


def prove(given: Sequence[Any], keywords: Sequence[str], most_steps: int = MOST_STEPS) -> Proof:
    """Tries to prove that a call is pure, by following at most so many instructions.

    `given` has the positional arguments, those of the `keywords`, and then the function.
    """
    *arguments, function = map(Reference, range(len(given)))
    count, prover = len(arguments) - len(keywords), _Prover(given, most_steps)
    try:
        named = dict(zip(keywords, arguments[count:], strict=True))
        prover.data(prover.call(function, arguments[:count], named))
    # The others are what a faulty function meets, as for a name that is not bound.
    except (Unproved, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        return Proof(prover.watches.behind_failure(prover.in_finished_calls), prover.explain(error))
    return Proof(tuple(prover.watches.found), "")
