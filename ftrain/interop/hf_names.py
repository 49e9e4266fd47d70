"""Which of our tensors make up each of Hugging Face's. Import, export, Meta and llm.c all go by this."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor

from ftrain.checkpoint.reading import Stored
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.param import Param
from ftrain.models import Bert, Gpt2, Transformer

HEAD = "lm_head.weight"

_LLAMA = {"embed_tokens.weight": "embed", "norm.weight": "norm"}
_LLAMA_BLOCK = {
    "input_layernorm.weight": "attn_norm",
    "post_attention_layernorm.weight": "mlp_norm",
    **{f"self_attn.{name}_proj.weight": f"attn.{name}" for name in "qkvo"},
    **{f"self_attn.{name}_proj.bias": f"attn.{name}_bias" for name in "qkv"},
    **{f"self_attn.{name}_norm.weight": f"attn.{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj.weight": f"mlp.{name}" for name in ("gate", "up", "down")},
}
_GPT2 = {
    "wte.weight": "embed",
    "wpe.weight": "positions",
    "ln_f.weight": "norm.weight",
    "ln_f.bias": "norm.bias",
}
GPT2_BLOCK = {
    "ln_1.weight": "attn_norm.weight",
    "ln_1.bias": "attn_norm.bias",
    "attn.c_attn.weight": "attn.q attn.k attn.v",
    "attn.c_attn.bias": "attn.q_bias attn.k_bias attn.v_bias",
    "attn.c_proj.weight": "attn.o",
    "attn.c_proj.bias": "attn.o_bias",
    "ln_2.weight": "mlp_norm.weight",
    "ln_2.bias": "mlp_norm.bias",
    "mlp.c_fc.weight": "mlp.up",
    "mlp.c_fc.bias": "mlp.up_bias",
    "mlp.c_proj.weight": "mlp.down",
    "mlp.c_proj.bias": "mlp.down_bias",
}
"""In the order of llm.c's file."""


def _with_biases(modules: Mapping[str, str]) -> dict[str, str]:
    ends = {True: (".weight", ".bias"), False: ("", "_bias")}
    return {
        f"{theirs}.{kind}": ours + end
        for theirs, ours in modules.items()
        for kind, end in zip(("weight", "bias"), ends[ours.endswith("norm")], strict=True)
    }


_BERT = {
    "embeddings.word_embeddings.weight": "embed",
    "embeddings.position_embeddings.weight": "positions",
    "embeddings.token_type_embeddings.weight": "types",
    **_with_biases({"embeddings.LayerNorm": "embed_norm"}),
}
_BERT_BLOCK = _with_biases(
    {
        **{f"attention.self.{name}": f"attn.{name[0]}" for name in ("query", "key", "value")},
        "attention.output.dense": "attn.o",
        "attention.output.LayerNorm": "attn_norm",
        "intermediate.dense": "mlp.up",
        "output.dense": "mlp.down",
        "output.LayerNorm": "mlp_norm",
    }
)
_BERT_HEAD = _with_biases({"pooler.dense": "head.pool", "classifier": "head.out"})
_ROBERTA_HEAD = _with_biases({"classifier.dense": "head.pool", "classifier.out_proj": "head.out"})


@dataclass(frozen=True)
class Foreign:
    """`params`, each with its heads flattened, stacked by rows; then transposed, if GPT-2's."""

    params: Mapping[str, Param]
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *rest = self.flat
        shape = (rows * len(self.params), *rest)
        return shape[::-1] if self.transposed else shape

    @property
    def flat(self) -> tuple[int, ...]:
        param = next(iter(self.params.values()))
        if param.axes[-1] == "head_dim":
            return (param.shape[0], prod(param.shape[1:])) if param.axes[0] == "embed" else (param.numel,)
        return (prod(param.shape[:-1]), param.shape[-1]) if len(param.shape) > 1 else param.shape

    def join(self, source: Mapping[str, Stored], dtype: torch.dtype) -> Tensor:
        parts = [source[path].whole(dtype).view(self.flat) for path in self.params]
        joined = parts.pop() if len(parts) == 1 else torch.cat(parts)
        return joined.T.contiguous() if self.transposed else joined

    def split(self, name: str, fetch: Callable[[], Tensor]) -> dict[str, Stored]:
        def part(index: int, param: Param) -> Tensor:
            tensor = fetch()
            if tensor.shape != self.shape or not tensor.dtype.is_floating_point or tensor.itemsize < 2:
                raise UserError(
                    f"The weights' {name} is {tensor.dtype} of shape {list(tensor.shape)}, but their config "
                    f"calls for unquantized floats of shape {list(self.shape)}. Use the config made with them."
                )
            return (tensor.T if self.transposed else tensor).chunk(len(self.params))[index].reshape(param.shape)

        named = enumerate(self.params.items())
        return {path: Stored.of(param.shape, partial(part, index, param)) for index, (path, param) in named}


def prefix(c: Transformer) -> str:
    if isinstance(c, Bert):
        return "roberta." if c.roberta else "bert."
    return "transformer." if isinstance(c, Gpt2) else "model."


def foreign_tensors(c: Transformer) -> dict[str, Foreign]:
    """By Hugging Face's names, without their `prefix`."""
    params, is_gpt2 = tree.flatten(c.build().params), isinstance(c, Gpt2)
    if isinstance(c, Bert):
        top, block, blocks = _BERT | (_ROBERTA_HEAD if c.roberta else _BERT_HEAD), _BERT_BLOCK, "encoder.layer"
    else:
        top, block, blocks = (_GPT2, GPT2_BLOCK, "h") if is_gpt2 else (_LLAMA, _LLAMA_BLOCK, "layers")
        top = top | {"score.weight" if c.classes else HEAD: "head"}

    def names() -> Iterator[tuple[str, list[str]]]:
        yield from ((theirs, [ours]) for theirs, ours in top.items())
        for layer in range(c.layers):
            for theirs, ours in block.items():
                yield f"{blocks}.{layer}.{theirs}", [f"blocks.{layer}.{path}" for path in ours.split()]

    return {
        name: Foreign({path: params[path] for path in paths}, is_gpt2 and ".c_" in name and name.endswith("weight"))
        for name, paths in names()
        if paths[0] in params
    }


def by_full_name(c: Transformer) -> dict[str, Foreign]:
    heads = (HEAD, "score.", "classifier.")
    return {name if name.startswith(heads) else prefix(c) + name: each for name, each in foreign_tensors(c).items()}


def from_foreign(c: Transformer, found: Mapping[str, Callable[[], Tensor]], source: str) -> dict[str, Stored]:
    """Our tensors, from ways to fetch theirs. One missing or one too many means another architecture."""
    wanted = foreign_tensors(c)
    if c.is_encoder and not c.classes:
        # It was trained for another task, and has at most the first layer of our head.
        wanted = {n: each for n, each in wanted.items() if "classifier" not in n and ("pooler" not in n or n in found)}
        found = {name: fetch for name, fetch in found.items() if "classifier" not in name}
    for name in sorted(wanted.keys() ^ found.keys()):
        problem = f"lack {name}" if name in wanted else f"have {name}, for which their config has no place"
        raise UserError(f"The weights at {source} {problem}. Give a whole model with its own config.")
    return {path: part for name, foreign in wanted.items() for path, part in foreign.split(name, found[name]).items()}
