"""Computes the loss of a linear layer and its gradients from one part of the logits at a time.

The forward pass takes *chunks* of rows, each with the logits of all classes. It finishes the loss
and the input's gradient for each chunk. The gradients of the layer's weight and bias are sums over
all rows. Where those can be summed in place, the forward pass makes them too, and three products do
all the work. Otherwise the backward pass computes the logits again, in *blocks* of classes, and
finishes each block of the sums in a small buffer.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_elemwise._fusion.function import fuse
from torch_elemwise._ir.table import compute_type
from torch_elemwise._runtime.torch_sizes import is_known
from torch_elemwise._training.cross_entropy_formulas import losses_of_chunk, to_gradient_of_block
from torch_elemwise._training.products import add_product, multiply, operand_dtype

# A chunk has at most 1 KiB for each class, and a third of the rows. But it reads all the weights,
# which takes about a hundred rows to repay.
_BYTES_FOR_A_CLASS, _FEWEST_CHUNKS, _FEWEST_ROWS = 1024, 3, 128
_ROWS_BESIDE_A_BLOCK, _FEWEST_CLASSES = 1024, 512
# For few rows a fourth product costs little, and a loop over many such calls would otherwise hold a
# large gradient for each.
_FEW_ROWS, _MANY_WEIGHTS = 64, 1 << 20
_ALIGNMENT = 16  # of the elements at which a part starts
# Float16 would lose most probabilities, so the largest gradient of a logit is scaled up to this.
_LARGEST_IN_FLOAT16 = 2.0**14


class _Limits(NamedTuple):
    """The sizes that repay the fixed cost of the calls for one part."""

    fewest_bytes_in_a_chunk: int
    elements_in_a_block: int


_ON_THE_CPU, _ON_A_GPU = _Limits(2 << 20, 1 << 20), _Limits(32 << 20, 1 << 24)


class Call(NamedTuple):
    """The arguments of the op `elemwise::linear_cross_entropy`."""

    input: Tensor
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None
    weight: Tensor | None
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    autocast: torch.dtype | None

    def dtype_of(self, operand: Tensor) -> torch.dtype:
        """Gives the dtype in which `F.linear` takes one of its operands."""
        is_cast = operand.is_floating_point() and operand.dtype != torch.float64
        return self.autocast if self.autocast is not None and is_cast else operand.dtype

    @property
    def logit_dtype(self) -> torch.dtype:
        return self.dtype_of(self.input)

    @property
    def loss_dtype(self) -> torch.dtype:
        return compute_type(self.logit_dtype)

    @property
    def operand_dtype(self) -> torch.dtype:
        """Gives the dtype in which the operands of the products are stored."""
        return operand_dtype(self.logit_dtype, self.input.device)


@fuse
def _rounded(x: Tensor, dtype: torch.dtype, stored: torch.dtype) -> Tensor:
    return x.to(dtype).to(stored)


@fuse
def _copied(x: Tensor) -> Tensor:
    return x.clone()


def _zeros_like(x: Tensor) -> Tensor:
    """Our kernels ask for huge pages, and so fill fresh memory sooner than PyTorch's."""
    if x.is_cpu and x.is_contiguous():
        return _copied(x.new_zeros(()).expand(x.shape))
    return torch.zeros_like(x)


def _parts(count: int, most: int) -> list[slice]:
    """Cuts a range into the fewest parts of about equal length."""
    if count == 0:
        return []
    most = max(most // _ALIGNMENT, 1) * _ALIGNMENT
    length = -(-count // (-(-count // most) * _ALIGNMENT)) * _ALIGNMENT
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def _part_of(x: Tensor | None, part: slice) -> Tensor | None:
    return None if x is None else x[part]


class _Batch:
    """The rows of a call that take part, with the columns of numbers that the formulas read.

    cross_entropy_formulas.py explains `share`, `spread`, `mass` and `factor`.
    """

    def __init__(self, call: Call) -> None:
        self.call, self.dtype, self.stored = call, call.logit_dtype, call.operand_dtype
        self.limits = _ON_THE_CPU if call.input.is_cpu else _ON_A_GPU
        self.class_count, self.width = call.linear_weight.shape
        self.all_classes = slice(0, self.class_count)
        self.input = call.input.reshape(call.target.numel(), self.width)
        self.bias = None if call.linear_bias is None else self.operand(call.linear_bias)

        target = call.target.reshape(-1).long()
        is_counted = target != call.ignore_index
        self.kept = self._rows_to_keep(is_counted)
        target, is_counted = self.of_kept(target), self.of_kept(is_counted)
        self.target, self.is_counted = (
            self._checked(target * is_counted)[:, None],
            is_counted[:, None],
        )
        self.count = len(target)

        self.factor = row_weights = self.is_counted.to(call.loss_dtype)
        class_weights = None if call.weight is None else call.weight.to(call.loss_dtype)
        if class_weights is not None:
            row_weights = torch.where(self.is_counted, class_weights[self.target], 0)
        self.divisor = None
        if call.reduction == "mean":
            total = row_weights.sum()
            self.divisor = torch.where(total == 0, torch.nan, total)
            self.factor = torch.where(self.is_counted, self.divisor.reciprocal(), 0)

        self.share, self.mass, self.spread = row_weights, row_weights, None
        if smoothing := call.label_smoothing:
            if class_weights is None:
                class_weights = row_weights.new_ones(self.class_count)
            self.share = row_weights * (1 - smoothing)
            self.spread = class_weights * (smoothing / self.class_count)
            self.mass = self.share + self.spread.sum()

    def _rows_to_keep(self, is_counted: Tensor) -> Tensor | None:
        """Gives their indices, or None for all. On a GPU, counting them would mean a wait."""
        if not is_counted.is_cpu or is_counted.all():
            return None
        # An ignored row that is not finite makes the gradients NaN, as it does in PyTorch.
        return (is_counted | ~self.input.sum(-1).isfinite()).nonzero().view(-1)

    def _checked(self, target: Tensor) -> Tensor:
        """Gives the targets as int32. On CUDA, one that is out of range fails an assertion."""
        if target.is_cpu and (is_outside := (target < 0) | (target >= self.class_count)).any():
            raise IndexError(
                f"te.linear_cross_entropy: the target {int(target[is_outside][0])} is out of "
                f"bounds for {self.class_count} classes"
            )
        classes = torch.arange(self.class_count, dtype=torch.int32, device=target.device)
        return classes.index_select(0, target)

    def of_kept(self, rows: Tensor) -> Tensor:
        return rows if self.kept is None else rows.index_select(0, self.kept)

    def of_all(self, rows: Tensor) -> Tensor:
        """Puts the kept rows in their places, between rows of zeros."""
        if self.kept is None:
            return rows
        return rows.new_zeros(len(self.input), *rows.shape[1:]).index_copy_(0, self.kept, rows)

    def is_operand(self, x: Tensor) -> bool:
        return x.dtype == self.dtype == self.stored

    def operand(self, x: Tensor) -> Tensor:
        """Gives a tensor as `F.linear` would round it, in the dtype that the products take."""
        return x if self.is_operand(x) else _rounded(x, self.dtype, self.stored)

    def inputs(self, rows: slice) -> Tensor:
        x = self.input[rows] if self.kept is None else self.input.index_select(0, self.kept[rows])
        return self.operand(x)

    def chunks(self, bytes_for_a_class: int) -> list[slice]:
        size = self.stored.itemsize
        third = -(-self.count // (_FEWEST_CHUNKS * _ALIGNMENT)) * _ALIGNMENT
        rows = max(min(bytes_for_a_class // size, third), _FEWEST_ROWS)
        fewest = self.limits.fewest_bytes_in_a_chunk // (size * max(self.class_count, self.width))
        return _parts(self.count, max(rows, fewest))

    def blocks(self, rows: int = 1) -> list[slice]:
        """Gives blocks whose weights fit the limit, as do their logits for so many rows."""
        classes = self.limits.elements_in_a_block // max(self.width, rows)
        return _parts(self.class_count, max(classes, _FEWEST_CLASSES))

    def room_for_logits(self, rows: slice, classes: slice) -> Callable[[int, int], Tensor]:
        """Takes the largest parts, and gives a function that views the room with other sizes."""
        # The fastest kernels of cuBLAS, and ours, need aligned rows.
        step = 1 if self.input.is_cpu else _ALIGNMENT
        memory = self.input.new_empty(
            rows.stop * -(-classes.stop // step) * step, dtype=self.stored
        )
        return lambda height, width: memory.as_strided(
            (height, width), (-(-width // step) * step, 1)
        )

    def operands_of(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Gives the layer's weight as operands, which are blocks if it has to be converted."""
        for block in [self.all_classes] if self.is_operand(matrix) else self.blocks():
            yield block, self.operand(matrix[block])

    def _targets_in(self, rows: slice, block: slice) -> tuple[Tensor, Tensor]:
        """Gives the row and the column of each target that lies in a part of the logits."""
        columns = self.target[rows, 0] - block.start
        (found,) = ((columns >= 0) & (columns < block.stop - block.start)).nonzero(as_tuple=True)
        return found, columns[found]

    def add_to_input(
        self, sums: Tensor, gradient: Tensor, weights: Tensor, rows: slice, block: slice
    ) -> None:
        """Adds what the gradient of a part of the logits gives to the input's."""
        add_product(sums, gradient, weights, lambda: self._targets_in(rows, block))

    def add_to_layer(
        self, sums: Sequence[Tensor | None], gradient: Tensor, x: Tensor, rows: slice, block: slice
    ) -> None:
        """Adds what the gradient of a part of the logits gives to the weight's and the bias's."""
        of_weight, of_bias = sums
        if of_bias is not None:
            of_bias.add_(gradient.sum(0, dtype=of_bias.dtype))
        if of_weight is not None:
            add_product(of_weight, gradient.t(), x, lambda: self._targets_in(rows, block)[::-1])

    def reduced(self, losses: Tensor) -> Tensor:
        losses = torch.where(self.is_counted, losses, 0)
        if self.call.reduction == "none":
            return self.of_all(losses).view(self.call.target.shape).clone()
        return losses.sum() if self.divisor is None else losses.sum() / self.divisor

    def lift(self) -> Tensor | float:
        """Gives the factor with which a row's gradient keeps the most digits as a half."""
        if self.stored != torch.float16:
            return 1.0
        if self.call.weight is None:
            return _LARGEST_IN_FLOAT16
        return _LARGEST_IN_FLOAT16 / self.call.weight.abs().max().float().clamp(min=2.0**-100)


def sums_layer_in_forward(call: Call, needs: Sequence[bool]) -> bool:
    """Says whether the forward pass makes the layer's gradients, before the loss's is known.

    `needs` says whether the input, the weight and the bias need a gradient.
    """
    _, needs_weight, needs_bias = needs
    if call.reduction == "none" or not (needs_weight or needs_bias):
        return False
    if is_known(call.target.numel() <= _FEW_ROWS) and is_known(
        call.linear_weight.numel() >= _MANY_WEIGHTS
    ):
        return False
    is_exact = call.operand_dtype == call.loss_dtype
    return is_exact and (call.linear_weight.dtype == call.loss_dtype or not needs_weight)


def _layer_sums(call: Call, needs: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
    weight = call.linear_weight
    bias_sums = weight.new_zeros(len(weight), dtype=call.loss_dtype) if needs[1] else None
    return _zeros_like(weight) if needs[0] else None, bias_sums


def by_chunks(call: Call, needs: Sequence[bool], sums_layer: bool) -> list[Tensor | None]:
    """Gives the loss, the rows' statistics, and the gradients for an incoming gradient of ones.

    `needs` says whether the input, the weight and the bias need a gradient. The last two get it
    here only with `sums_layer`. Those gradients have the dtype of the loss.
    """
    batch, matrix = _Batch(call), call.linear_weight
    input_sums = batch.factor.new_zeros(batch.input.shape) if needs[0] else None
    weight_sums, bias_sums = _layer_sums(call, [x and sums_layer for x in needs[1:]])
    bytes_for_a_class = _BYTES_FOR_A_CLASS
    if needs[1] and not sums_layer:
        # The room that the weight's gradient will take is free until the backward pass.
        bytes_for_a_class = max(bytes_for_a_class, batch.width)
        if batch.stored.itemsize < matrix.itemsize:
            matrix = batch.operand(matrix)
    lift = batch.lift() if needs[0] and batch.stored != call.loss_dtype else None
    factor = None
    if needs[0] or sums_layer:
        factor = batch.factor if lift is None else batch.is_counted.float() * lift

    found = [batch.factor.new_empty(0, 4)]
    if chunks := batch.chunks(bytes_for_a_class):
        room = batch.room_for_logits(chunks[0], batch.all_classes)
    for rows in chunks:
        x = batch.inputs(rows)
        logits = room(len(x), batch.class_count)
        for block, weights in batch.operands_of(matrix):
            multiply(logits[:, block], x, weights.t(), _part_of(batch.bias, block))
            del weights  # here and below, or two blocks would be held at once
        columns = batch.target[rows], batch.share[rows], batch.mass[rows], _part_of(factor, rows)
        results = losses_of_chunk(logits, batch.dtype, call.softcap, batch.spread, *columns)
        found.append(torch.cat(results, 1))
        batch.add_to_layer((weight_sums, bias_sums), logits, x, rows, batch.all_classes)
        if input_sums is not None:
            sums = input_sums[rows] if batch.kept is None else input_sums.new_zeros(x.shape)
            for block, weights in batch.operands_of(matrix):
                batch.add_to_input(sums, logits[:, block], weights, rows, block)
                del weights
            if batch.kept is not None:
                input_sums.index_copy_(0, batch.kept[rows], sums)

    if input_sums is not None:
        if lift is not None:
            input_sums.mul_(batch.of_all(batch.factor / lift))
        input_sums = input_sums.view(call.input.shape)
    table = torch.cat(found)
    statistics = batch.of_all(table[:, 1:]).contiguous()
    return [batch.reduced(table[:, :1]), statistics, input_sums, weight_sums, bias_sums]


def by_blocks(
    call: Call, statistics: Tensor, seed: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Gives the gradients of the weight and the bias, as needed, from `seed`, the loss's own."""
    batch = _Batch(call)
    weight_gradient, bias_sums = _layer_sums(call, needs)
    seeds = batch.of_kept(seed.expand(call.target.shape).reshape(-1, 1))
    factor = torch.where(batch.is_counted, seeds * batch.factor, 0)
    columns = batch.target, batch.share, batch.mass, factor, *batch.of_kept(statistics).split(1, 1)
    chunks = _parts(batch.count, _ROWS_BESIDE_A_BLOCK)
    if not chunks:
        return [weight_gradient, bias_sums]
    blocks = batch.blocks(chunks[0].stop)
    room = batch.room_for_logits(chunks[0], blocks[0])
    parts = [(rows, [x[rows] for x in columns]) for rows in chunks]
    only_inputs = batch.inputs(chunks[0]) if len(chunks) == 1 else None
    # A half takes a sum in place only if that is rounded once.
    is_one_product = len(chunks) == 1 and call.linear_weight.dtype == batch.stored
    is_in_place = is_one_product or call.linear_weight.dtype == call.loss_dtype

    for block in blocks:
        weights, bias = batch.operand(call.linear_weight[block]), _part_of(batch.bias, block)
        spread = _part_of(batch.spread, block)
        sums = finished = _part_of(weight_gradient, block)
        if finished is not None and not is_in_place:
            sums = finished.new_zeros(finished.shape, dtype=call.loss_dtype)
        for rows, own in parts:
            x = batch.inputs(rows) if only_inputs is None else only_inputs
            logits = room(len(x), len(weights))
            multiply(logits, x, weights.t(), bias)
            to_gradient_of_block(logits, block.start, batch.dtype, call.softcap, spread, *own)
            batch.add_to_layer((sums, _part_of(bias_sums, block)), logits, x, rows, block)
            del x
        if finished is not None and sums is not None and not is_in_place:
            finished.copy_(sums)
        del weights, sums
    return [weight_gradient, bias_sums]
