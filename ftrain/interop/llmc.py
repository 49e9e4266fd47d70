"""Reads and writes llm.c's GPT-2 model file: a header of 256 int32, then each kind of tensor for all layers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ftrain.checkpoint.reading import Stored
from ftrain.checkpoint.tensor_files import raw
from ftrain.core.errors import UserError
from ftrain.interop.families import form_of
from ftrain.interop.hf_tensors import Foreign, foreign_tensors
from ftrain.interop.pretrained import Pretrained
from ftrain.models import Gpt2, Transformer

_MAGIC, _HEADER = 20240326, 256
_DTYPES = {3: torch.float32, 5: torch.bfloat16}
_EMBED = "wte.weight"


def _in_file_order(c: Gpt2) -> dict[str, Foreign]:
    tensors = foreign_tensors(c)
    blocks = [f"h.{layer}.{name}" for name in form_of(c).block for layer in range(c.layers)]
    names = [_EMBED, "wpe.weight", *blocks, "ln_f.weight", "ln_f.bias"]
    return {name: replace(tensors[name], transposed=False) for name in names}


def read_llmc(file: Path) -> Pretrained:
    fields = np.fromfile(file, "<i4", 8).tolist()
    if len(fields) < 8 or fields[0] != _MAGIC:
        raise UserError(f"{file} is neither an llm.c model nor a config.json. Give the model's folder instead.")
    _, version, context, vocab, layers, heads, width, padded = fields
    if version not in _DTYPES:
        raise UserError(f"{file} has llm.c version {version}; ftrain reads 3 (fp32) and 5 (bf16). Write it again.")
    config, dtype = (
        Gpt2(layers=layers, width=width, heads=heads, vocab=vocab, context=context),
        _DTYPES[version],
    )
    tensors = _in_file_order(config)
    sizes = (padded * width if name == _EMBED else prod(each.shape) for name, each in tensors.items())
    *starts, end = accumulate((size * dtype.itemsize for size in sizes), initial=4 * _HEADER)
    if file.stat().st_size != end:
        raise UserError(f"{file} has {file.stat().st_size:,} bytes, but its header calls for {end:,}. Copy it again.")

    def fetch(start: int, shape: tuple[int, ...]) -> Tensor:
        mapped = np.memmap(file, np.uint8, "c", start, prod(shape) * dtype.itemsize)
        return torch.from_numpy(mapped).view(dtype).view(shape)

    stored = {
        path: part
        for (name, each), start in zip(tensors.items(), starts, strict=True)
        for path, part in each.split(name, partial(fetch, start, each.shape)).items()
    }
    return Pretrained(config, lambda: stored)


def write_llmc(file: Path, c: Transformer, tensors: Mapping[str, Stored], dtype: torch.dtype) -> None:
    if not (isinstance(c, Gpt2) and c.tie and not c.classes and c.ffn_size == 4 * c.width and c.norm_eps == 1e-5):
        raise UserError(
            "llm.c's file holds only GPT-2 with a tied head, ffn = 4 x width and norm_eps = 1e-5. Use --format hf."
        )
    padding = -c.vocab % 128
    version = next(version for version, each in _DTYPES.items() if each == dtype)
    fields = [_MAGIC, version, c.context, c.vocab, c.layers, c.heads, c.width, c.vocab + padding]
    with file.open("wb") as out:
        out.write(np.pad(np.array(fields, "<i4"), (0, _HEADER - len(fields))).data)
        for name, each in _in_file_order(c).items():
            out.write(raw(each.join(tensors, dtype)))
            if name == _EMBED:
                out.write(bytes(padding * c.width * dtype.itemsize))
