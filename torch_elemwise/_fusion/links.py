"""Links each result of a fused function, in autograd's graph, to the other results that feed it.

A fused backward pass goes straight from the results to the inputs, so a hook on `hidden` would miss
the gradient that comes through `out = hidden * 3`. One more node therefore stands on `out`, with
edges to `hidden` and to the inputs. If nothing awaits the gradient of `hidden`, that node passes
its own on to the fused backward pass. Otherwise it makes the function's calls again in PyTorch, and
sends PyTorch's gradients along those edges.
"""

import functools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._fusion.executable import Executable, Source
from torch_elemwise._fusion.tape import Entry, may_share_memory, memories_of
from torch_elemwise._fusion.unfused import run_unfused
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.views import VIEWS

_any_requires_grad = torch_private.any_requires_grad
# The links of a loop's results grow with the square of its length.
_MOST_LINKS = 256


class TooManyLinks(Exception):
    """A call that needs gradients has to run in PyTorch. Nothing of it has run yet."""


def _differentiable_operands(entry: Entry) -> list[int]:
    if entry.is_detached or entry.name in ("detach", "data") or entry.name.endswith("_like"):
        return []
    return entry.operands()[: 1 if entry.name == "to" or entry.name.endswith("_as") else None]


def _memories_behind(
    tape: Sequence[Entry], memories: Sequence[int], bits: Mapping[int, int]
) -> dict[int, int]:
    """Gives, for each memory, the `bits` of the memories to which it passes a gradient."""
    behind = dict.fromkeys(memories, 0)
    varies: list[bool] = []
    for slot, entry in enumerate(tape):
        is_float = entry.dtype is not None and entry.dtype.is_floating_point
        sources = [x for x in _differentiable_operands(entry) if is_float and varies[x]]
        varies.append(bool(sources) or (is_float and not entry.name))
        for source in sources:
            behind[memories[slot]] |= behind[memories[source]] | bits.get(memories[source], 0)
        if entry.returns == "written":
            varies[memories[slot]] |= varies[slot]
    return behind


def _bits_in(number: int) -> Iterator[int]:
    while number:
        yield (bit := number & -number)
        number ^= bit


def _source_among(
    tape: Sequence[Entry], slot: int, results: Container[int], last_write: int
) -> int | None:
    """Finds the nearest result of which a slot may be a view, with its gradient."""
    while (
        slot > last_write and may_share_memory(tape[slot]) and _differentiable_operands(tape[slot])
    ):
        if (slot := tape[slot].operands()[0]) in results:
            return slot
    return None


class _Fed(NamedTuple):
    """A result, with the results and the inputs to which it passes a gradient. All are slots."""

    slot: int
    results: list[int]
    inputs: list[int]


def _sharing(tensor: Tensor, others: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in others if torch_private.share_storage(tensor, x)]


def _stop_gradient_at(tensor: Tensor) -> Any:
    def without_own(gradients: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([None if i == tensor.output_nr else x for i, x in enumerate(gradients)])

    return tensor.grad_fn.register_prehook(without_own)  # type: ignore[union-attr]


class Links:
    """The links among some results of one tape. The inputs that it writes to count as results."""

    def __init__(
        self, tape: Sequence[Entry], slots: Sequence[int], views: Collection[int] = ()
    ) -> None:
        """PyTorch makes `views` of results that have their links, so those only feed others."""
        self._tape, self._slots = list(tape), slots
        self.inputs = [slot for slot, entry in enumerate(tape) if not entry.name]
        # A memory is named by the slot that made it.
        memories = memories_of(tape)
        last_write = {memory: memory for memory in memories}
        last_write |= {memories[i]: i for i, entry in enumerate(tape) if entry.returns == "written"}
        self.written = [x for x in self.inputs if last_write[x] != x]
        results = {x for x in slots if tape[x].name} | {*self.written}
        self.fed: list[_Fed] = []
        self.are_too_many = False
        if len(results) + len(views) > 1:
            order = sorted({*results, *views}, key=lambda slot: (last_write[memories[slot]], slot))
            self._find_fed(order, memories, results)
        sources = {x: _source_among(tape, x, results, last_write[memories[x]]) for x in results}
        self._sources = sorted((x, source) for x, source in sources.items() if source is not None)

    def _find_fed(
        self, order: Sequence[int], memories: Sequence[int], results: Container[int]
    ) -> None:
        named = dict.fromkeys([*self.inputs, *[memories[x] for x in order]])
        bits = {memory: 1 << i for i, memory in enumerate(named)}
        behind, inputs = (
            _memories_behind(self._tape, memories, bits),
            {bits[x]: x for x in self.inputs},
        )
        earlier: dict[int, list[int]] = {}  # by their memory's bit
        seen = count = 0
        for slot in order:
            own, reached = bits[memories[slot]], behind[memories[slot]]
            # A view passes its gradient to the other views of its memory by itself.
            others = seen & reached & ~(0 if self._may_copy(slot) else own)
            if slot in results and others:
                feeding = [x for bit in _bits_in(others) for x in earlier[bit]]
                read = [inputs[bit] for bit in _bits_in(reached) if bit in inputs]
                self.fed.append(_Fed(slot, feeding, read))
                if (count := count + len(feeding)) > _MOST_LINKS:
                    self.are_too_many = True
                    return
            earlier.setdefault(own, []).append(slot)
            seen |= own

    def _may_copy(self, slot: int) -> bool:
        """Says whether a slot may have other memory than the one that is named for it."""
        while may_share_memory(entry := self._tape[slot]):
            if entry.returns == "shared" and entry.name not in VIEWS:
                return True
            slot = entry.operands()[0]
        return False

    def check_count(self, inputs: Iterable[Any]) -> None:
        if self.are_too_many and _any_requires_grad(*inputs):
            raise TooManyLinks

    def old_values(self, inputs: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Copies the inputs that the call is about to write to, if it will be recorded."""
        is_recorded = any(x.requires_grad for x in inputs.values())
        return {slot: inputs[slot].clone() for slot in self.written if is_recorded}

    def add(
        self,
        results: Sequence[Tensor],
        inputs: Mapping[int, Tensor],
        old_values: Mapping[int, Tensor],
        numbers: Sequence[Any],
        view_at: Callable[[int], Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """Changes the history of each result that another one feeds, and gives the results."""
        if torch_private.hides_derivatives() or torch.compiler.is_compiling():
            return results  # these take no hooks
        tensors = dict(inputs)
        tensors.update(zip(self._slots, results))  # noqa: B905  (faster)
        linked = set[int]()
        views = [x for x in tensors.values() if torch_private.base_of(x) is not None]
        for slot, feeding, read in self.fed:
            target = result = tensors[slot]
            if not result.requires_grad:
                continue
            base, aliases = torch_private.base_of(result), views and _sharing(result, views)
            if base is not None and slot not in inputs:
                if _sharing(result, inputs.values()):
                    continue  # it is linked already, to what it is a view of
                target = base if torch_private.why_not_writable(result, True) else result
            if view_at:
                tensors.update({x: view_at(x) for x in feeding if x not in tensors})
            feeding = [x for x in feeding if tensors[x].requires_grad]
            if aliases:
                feeding = [x for x in feeding if not _sharing(result, [tensors[x]])]
            if not feeding:
                continue
            count, given = result.numel(), []
            for i in self.inputs:
                x = old_values.get(i, inputs[i])
                given.append(_C.snapshot(x) if x.numel() < count or x.is_inference() else x)
            gradients = functools.partial(
                self._gradients, slot, feeding, read, target is base, numbers
            )
            edges = [tensors[x] for x in feeding] + [old_values.get(i, inputs[i]) for i in read]
            version = torch_private.version_of(result)
            call = gradients, len(feeding), given, base is not None and target is result
            _Link.apply(target, call, *edges)
            torch_private.restore_version(result, version, aliases)
            linked.add(id(base))
        return self._with_views_of_views(results, tensors, linked) if self._sources else results

    def _with_views_of_views(
        self, results: Sequence[Tensor], tensors: Mapping[int, Tensor], bases: Container[int]
    ) -> list[Tensor]:
        """A new history leads each view straight to its base, so views of views are made again."""
        new: dict[int, Tensor] = {}
        for slot, source in self._sources:
            view, whole = tensors[slot], tensors[source]
            base = torch_private.base_of(whole)
            is_nested = view is not whole and base is not None and id(base) in bases
            if is_nested and view.requires_grad and torch_private.share_storage(view, whole):
                layout = view.shape, view.stride(), view.storage_offset()
                new[id(view)] = new.get(id(whole), whole).as_strided(*layout)
        return [new.get(id(x), x) for x in results]

    def _gradients(
        self,
        slot: int,
        feeding: Sequence[int],
        read: Sequence[int],
        takes_base: bool,
        numbers: Sequence[Any],
        inputs: Sequence[Tensor],
        seed: Tensor,
    ) -> list[Tensor | None]:
        """Gives a result's gradients by the results that feed it, and then by the inputs."""
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            # Through these, an input that was computed from another gets a gradient of its own.
            aliases = {i: x.view_as(x) for i, x in zip(self.inputs, inputs, strict=True)}
            values = self._values(aliases, numbers)
        wanted = [values[x] for x in feeding] + [aliases[x] for x in read]
        result = torch_private.base_of(values[slot]) if takes_base else values[slot]
        hooks = [_stop_gradient_at(values[x]) for x in feeding if values[x].requires_grad]
        needed = {id(x): x for x in wanted if x.requires_grad}
        options: Any = {"create_graph": is_recorded, "allow_unused": True}
        gradients = torch.autograd.grad(result, list(needed.values()), seed, **options)
        for hook in hooks:
            hook.remove()
        # Two slots may be one tensor, as after a cast to its own dtype, and it gets one gradient.
        found = dict(zip(needed, gradients, strict=True))
        return [found.pop(id(x), None) for x in wanted]

    def _values(self, inputs: Mapping[int, Tensor], numbers: Sequence[Any]) -> list[Any]:
        """Makes the tape's calls in PyTorch."""
        copies = {slot: inputs[slot].clone() for slot in self.written}
        return run_unfused(self._tape, {**inputs, **copies}, numbers, range(len(self._tape)), {})


class _Link(torch_private.SingleLevelFunction):
    """Its arguments are a result, a call, the results that feed it, and then inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        result: Tensor,
        call: tuple[Callable[..., Any], int, list[Tensor], bool],
        *edges: Tensor,
    ) -> Tensor:
        ctx.gradients, ctx.result_count, inputs, ctx.is_view = call
        ctx.nothing = (None,) * (1 + len(edges))
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(result)  # so the tensor and its views keep their identities
        ctx.save_for_backward(*inputs)
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot follow this
            return torch.compiler.disable(_Link.backward)(ctx, seed)
        if seed is None or not _C.is_gradient_awaited(1, ctx.result_count):
            return seed, *ctx.nothing
        # For a view, autograd would take None for the gradient of all of its base.
        own = torch.zeros_like(seed) if ctx.is_view else None
        return own, None, *ctx.gradients(ctx.saved_tensors, seed)


class _Linking:
    """Runs an executable, whose last inputs may be ones that only the links read."""

    def __init__(
        self, executable: Executable, links: Links, numbers: Sequence[Any], varying: Any
    ) -> None:
        self._run, self._count, self._links = executable.run, len(executable.sources), links
        tensors = [Source(True, slot) for slot in links.inputs]
        self.executable = executable.also_reading(tensors)
        self._inputs = list(zip(links.inputs, self.executable.indices_of(tensors), strict=True))
        self._varying = list(executable.number_inputs(varying).items())
        self._numbers = list(numbers)

    def run(self, given: tuple[Any, ...], text: str) -> Sequence[Tensor]:
        if not _any_requires_grad(*given):
            return self._run(given[: self._count], text)
        links, inputs = self._links, {x: given[i] for x, i in self._inputs}
        links.check_count(given)
        old = links.old_values(inputs) if links.written else {}
        results, numbers = self._run(given[: self._count], text), self._numbers
        if self._varying:
            numbers = numbers.copy()
            for position, i in self._varying:
                numbers[position] = given[i]
        return links.add(results, inputs, old, numbers)


def with_links(
    executable: Executable,
    tape: Sequence[Entry],
    outputs: Sequence[int],
    numbers: Sequence[Any],
    varying: Sequence[Sequence[int]],
) -> Executable:
    """Makes an executable link its results. `varying` is as for make_executable."""
    if not (links := Links(tape, outputs)).fed:
        return executable
    linking = _Linking(executable, links, numbers, varying)
    return linking.executable._replace(run=linking.run)
