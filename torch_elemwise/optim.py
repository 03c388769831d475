"""Optimizers whose state can take less memory than PyTorch's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_elemwise._runtime import torch_tracing as _torch_tracing
from torch_elemwise._training import adamw as _adamw

__all__ = ["AdamW"]


class AdamW(torch.optim.Optimizer):
    """The algorithm of ``torch.optim.AdamW``, with ``state_bits`` bits for each of its two moments.

    The width is 32, 16 or 8, and a parameter group may have its own. Narrow moments, and parameters
    in bfloat16 or float16, are rounded stochastically, so that small updates count on average. The
    random bits follow ``torch.manual_seed``, except in a distributed job, whose replicas must all
    round alike. The ``state_dict`` keeps their seed.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        state_bits: int = 32,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"maximize": maximize, "state_bits": state_bits}
        _adamw.check_options(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, whose missing options are those of the constructor."""
        if isinstance(param_group, dict):  # PyTorch has the error for anything else
            _adamw.check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        param_group.setdefault(_adamw.SEED, None)

    @_torch_tracing.never_compile
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, after calling ``closure`` for the loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Under a mode, a fused function that makes a tensor is traced at each call.
        with torch.no_grad(), _torch_tracing.without_default_device():
            _adamw.step(self.param_groups, self.state)
        return loss

    @_torch_tracing.never_compile
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a copy of this class's state or of ``torch.optim.AdamW``'s, at our own widths."""
        states: dict[Any, Any] = {}

        # PyTorch would cast each moment to its parameter's dtype, so it gets only the groups.
        def take_states(_: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
            groups, found = _adamw.loaded(self.param_groups, saved)
            states.update(found)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(dict(state_dict))
