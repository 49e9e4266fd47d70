"""Maps our tensors to Hugging Face's and back. Import and export use this, for Meta's and llm.c's formats too."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor

from ftrain.checkpoint.reading import Stored
from ftrain.core.box import Box
from ftrain.core.errors import UserError
from ftrain.core.param import Param
from ftrain.interop.families import form_of
from ftrain.interop.families.base import HEAD
from ftrain.models import Transformer


@dataclass(frozen=True)
class Foreign:
    """One Hugging Face tensor: our `params` with their heads flattened, stacked by rows, and transposed for GPT-2."""

    params: Mapping[str, Param]
    transposed: bool
    expert: int | None = None
    """Its place in our stack, if it is one expert's matrix."""

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *rest = self.flat
        shape = (rows * len(self.params), *rest)
        return shape[::-1] if self.transposed else shape

    @property
    def flat(self) -> tuple[int, ...]:
        """The shape of one of `params` with its heads flattened."""
        param = next(iter(self.params.values()))
        if param.holds_experts:
            return param.shape[1:]
        if param.axes[-1] == "head_dim":
            return (param.shape[0], prod(param.shape[1:])) if param.axes[0] == "embed" else (param.numel,)
        return (prod(param.shape[:-1]), param.shape[-1]) if len(param.shape) > 1 else param.shape

    def join(self, source: Mapping[str, Stored], dtype: torch.dtype) -> Tensor:
        """Builds the Hugging Face tensor from our tensors in `source`."""
        boxes = {path: self._box(param) for path, param in self.params.items()}
        parts = [source[p].read(box, torch.empty(box.sizes, dtype=dtype)).view(self.flat) for p, box in boxes.items()]
        joined = parts.pop() if len(parts) == 1 else torch.cat(parts)
        return joined.T.contiguous() if self.transposed else joined

    def split(self, name: str, fetch: Callable[[], Tensor]) -> dict[str, Stored]:
        """Returns our tensors by path, each read on demand from the Hugging Face tensor that `fetch` returns."""

        def read(index: int, shape: tuple[int, ...], box: Box, out: Tensor) -> None:
            tensor = fetch()
            if tensor.shape != self.shape or not tensor.dtype.is_floating_point or tensor.itemsize < 2:
                raise UserError(
                    f"The weights' {name} is {tensor.dtype} of shape {list(tensor.shape)}, but their config "
                    f"calls for unquantized floats of shape {list(self.shape)}. Use the config made with them."
                )
            out.copy_(
                (tensor.T if self.transposed else tensor).chunk(len(self.params))[index].reshape(shape)[box.slices]
            )

        return {
            path: Stored(param.shape, [(self._box(param), partial(read, index, self._box(param).sizes))])
            for index, (path, param) in enumerate(self.params.items())
        }

    def _box(self, param: Param) -> Box:
        return Box.whole(param.shape) if self.expert is None else Box.whole(param.shape).narrow(0, self.expert, 1)


def foreign_tensors(c: Transformer) -> dict[str, Foreign]:
    """Returns the model's tensors by Hugging Face's names, without their prefix."""
    params, form = c.build().declared, form_of(c)

    def names() -> Iterator[tuple[str, list[str]]]:
        yield from ((theirs, [ours]) for theirs, ours in form.ends(c).items())
        for layer in range(c.layers):
            for theirs, ours in form.layer(c).items():
                yield f"{form.blocks}.{layer}.{theirs}", [f"blocks.{layer}.{path}" for path in ours.split()]

    return {
        name.format(expert): Foreign({path: params[path] for path in paths}, form.is_transposed(name), expert)
        for name, paths in names()
        if paths[0] in params
        for expert in (range(params[paths[0]].shape[0]) if params[paths[0]].holds_experts else [None])
    }


def by_full_name(c: Transformer) -> dict[str, Foreign]:
    """Returns the model's tensors by Hugging Face's names, with their prefix, such as "model."."""
    heads, prefix = (HEAD, "score.", "classifier."), form_of(c).prefix(c)
    return {name if name.startswith(heads) else prefix + name: each for name, each in foreign_tensors(c).items()}


def from_foreign(c: Transformer, found: Mapping[str, Callable[[], Tensor]], source: str) -> dict[str, Stored]:
    """Returns our tensors, given a function that fetches each of Hugging Face's.

    Raises if a tensor is missing or unexpected, since that means another architecture.
    """
    wanted = foreign_tensors(c)
    if c.is_encoder and not c.classes:
        # This encoder was trained for another task, so it has at most the pooler, the first layer of our head.
        wanted = {n: each for n, each in wanted.items() if "classifier" not in n and ("pooler" not in n or n in found)}
        found = {name: fetch for name, fetch in found.items() if "classifier" not in name}
    for name in sorted(wanted.keys() ^ found.keys()):
        problem = f"lack {name}" if name in wanted else f"have {name}, for which their config has no place"
        raise UserError(f"The weights at {source} {problem}. Give a whole model with its own config.")
    ours: dict[str, Stored] = {}
    for name, foreign in wanted.items():
        for path, each in foreign.split(name, found[name]).items():
            ours[path] = Stored(each.shape, [*(ours[path].parts if path in ours else ()), *each.parts])
    return ours
