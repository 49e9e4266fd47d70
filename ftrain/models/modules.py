"""An existing `nn.Module` as a model of one piece."""

import glob
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain import nn
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.param import Param
from ftrain.core.primitive import Interpreter
from ftrain.core.tree import Tree


def from_module(module: torch.nn.Module, loss: Callable[[Any, Tree], Tree]) -> Model:
    """Makes a model of one piece from an existing module, for dp and fsdp.

    `module.load_state_dict(ft.tree.flatten(ft.whole(state.params)), strict=False)` puts the trained weights back.

    Args:
        module: Its parameters are the starting weights, and are left alone. Those that require a gradient train.
        loss: `loss(module, batch)` returns a sum of losses and their count.

    Returns:
        A model whose paths are the module's names for its parameters.
    """
    for name, inner in module.named_modules():
        if inner.training and getattr(inner, "track_running_stats", False):
            raise UserError(
                f"{name} ({type(inner).__name__}) keeps running statistics over the batch, which a pure step cannot. "
                "Call .eval() on it to freeze them, or use GroupNorm or LayerNorm."
            )
    named = dict(module.named_parameters())
    params = {name: _declared(x) for name, x in named.items()}
    caller = _Caller(module, loss)

    def whole_module(p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tree:
        weights, modes = tree.flatten(p), {inner: inner.training for inner in module.modules()}
        like = next(iter(weights.values()))
        # As under torch's own mixed precision, only products are 16-bit: the batch, buffers and norms are not.
        tensors = {name: buffer.to(like.device) for name, buffer in module.named_buffers()}
        tensors |= {name: weight.float() if weight.ndim < 2 else weight for name, weight in weights.items()}
        narrow = (
            torch.autocast(like.device.type, like.dtype, cache_enabled=False) if like.itemsize < 4 else nullcontext()
        )
        try:
            if key is None:
                module.eval()
            with narrow, _KeyedDropout(key):
                return torch.func.functional_call(caller, tree.flatten(tensors, "module"), (batch,))
        finally:
            for inner, was_training in modes.items():
                inner.training = was_training

    trainable = [glob.escape(name) for name, x in named.items() if x.requires_grad]
    return Model(
        tree.nested(params), [Piece(whole_module)], trainable=["*"] if len(trainable) == len(named) else trainable
    )


def _declared(x: Tensor) -> Param:
    """Returns a Param that starts from `x`, with its outputs in the first dimension, as torch's layers have them."""
    param = Param(x.detach(), **{f"dim{dim}": size for dim, size in enumerate(x.shape)})
    return param.maps(f"{' '.join(param.axes[1:])} -> dim0") if x.ndim > 1 else param


class _Caller(torch.nn.Module):
    """A module whose forward pass is the user's loss, so that `functional_call` can run that with other weights."""

    def __init__(self, module: torch.nn.Module, loss: Callable[[Any, Tree], Tree]) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, batch: Tree) -> Tree:
        return self.loss(self.module, batch)


class _KeyedDropout(Interpreter):
    """An interpreter that runs our dropout in place of torch's, whose mask would depend on the mesh."""

    def __init__(self, key: Tensor | None) -> None:
        super().__init__()
        self.key, self._numbers = key, count()

    def operator(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func is F.dropout and self.key is not None and args[0].ndim > 1 and len(args[0]) == len(self.key):
            rate = kwargs["p"] * kwargs["training"]
            return nn.dropout(args[0], rate, self.key, f"dropout {next(self._numbers)}")
        return func(*args, **kwargs)
