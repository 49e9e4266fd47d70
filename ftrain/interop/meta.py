"""Meta's Llama folders: params.json, and one consolidated.NN.pth for each of their tensor-parallel ranks."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor

from ftrain.checkpoint.reading import Stored
from ftrain.core.errors import UserError
from ftrain.files.text import read_json
from ftrain.interop.hf_tensors import foreign_tensors, from_foreign
from ftrain.interop.pretrained import Pretrained
from ftrain.interop.torch_files import open_tensors
from ftrain.models import Llama
from ftrain.nn import RopeScaling

PARAMS = "params.json"

_HF_NAMES = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    **{f"attention.w{name}": f"self_attn.{name}_proj" for name in "qkvo"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_UNDERSTOOD = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier", "norm_eps"),
    *("rope_theta", "use_scaled_rope", "rope_scaling_factor", "max_seq_len", "max_batch_size"),
}
# The (width, layers) of Llama 3.2 1B and 3B, whose RoPE scaling factor is 32, which params.json does not say.
_STRETCHED_BY_32 = {(2048, 16), (3072, 28)}


def read_meta(folder: Path) -> Pretrained:
    settings = read_json(folder / PARAMS)
    for name in sorted(settings.keys() - _UNDERSTOOD):
        raise UserError(f"{folder / PARAMS} sets {name}, which ftrain does not implement. Use a model without it.")
    for name in sorted({"dim", "n_layers", "n_heads"} - settings.keys()):
        raise UserError(f"{folder / PARAMS} lacks {name}. Fetch it again.")
    ranks = [open_tensors(file) for file in sorted(folder.glob("consolidated.*.pth"))]
    if not ranks or "tok_embeddings.weight" not in ranks[0]:
        raise UserError(f"{folder} has no consolidated.00.pth of a Llama beside its {PARAMS}. Fetch the whole model.")

    width, layers, multiple = settings["dim"], settings["n_layers"], settings.get("multiple_of", 256)
    ffn = int((settings.get("ffn_dim_multiplier") or 1) * (8 * width // 3))
    rows, columns = ranks[0]["tok_embeddings.weight"]().shape
    factor = settings.get("rope_scaling_factor", 32.0 if (width, layers) in _STRETCHED_BY_32 else 8.0)
    config = Llama(
        layers=layers,
        width=width,
        heads=settings["n_heads"],
        kv_heads=settings.get("n_kv_heads"),
        ffn=ffn + -ffn % multiple,
        vocab=rows * len(ranks) if columns == width else rows,
        norm_eps=settings.get("norm_eps", 1e-5),
        rope_base=float(settings.get("rope_theta", 1e4)),
        rope_scaling=RopeScaling(factor) if settings.get("use_scaled_rope") else None,
    )
    tokenizer = str(folder) if (folder / "tokenizer.json").exists() else None
    return Pretrained(config, partial(_tensors, config, ranks, str(folder)), tokenizer)


def _tensors(c: Llama, ranks: list[dict[str, Callable[[], Tensor]]], source: str) -> Mapping[str, Stored]:
    shapes = {name: foreign.shape for name, foreign in foreign_tensors(c).items()}

    def joined(theirs: str, name: str) -> Tensor:
        tensor = ranks[0][theirs]()
        # A tensor was split along the dimension in which it falls short.
        for dim in (dim for dim, size in enumerate(shapes[name]) if tensor.shape[dim] < size):
            tensor = torch.cat([rank[theirs]() for rank in ranks], dim)
            break
        if tensor.shape == shapes[name] and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Meta's RoPE pairs adjacent features; ours pairs each with the one half a head further on.
            return rearrange(tensor, "(head i pair) embed -> (head pair i) embed", pair=2, i=c.head_size // 2)
        return tensor

    names = {
        theirs: re.sub(
            r"^(layers\.\d+\.)?(.*)(\.weight)$",
            lambda m: f"{m[1] or ''}{_HF_NAMES.get(m[2], m[2])}{m[3]}",
            theirs,
        )
        for theirs in ranks[0]
        if not theirs.endswith("rope.freqs")
    }
    return from_foreign(c, {name: partial(joined, theirs, name) for theirs, name in names.items()}, source)
