"""`ftrain export`: a checkpoint's weights in a form that other tools load."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ftrain.checkpoint.history import require_checkpoint
from ftrain.checkpoint.manifest import read_manifest
from ftrain.checkpoint.reading import Tensors
from ftrain.checkpoint.tensor_files import DTYPES, header, raw
from ftrain.core.errors import RunError, UserError, unknown
from ftrain.data.chat import HEADINGS_TEMPLATE
from ftrain.data.tokenizers import load_tokenizer
from ftrain.interop.huggingface import write_huggingface
from ftrain.interop.importing import read_checkpoint
from ftrain.interop.llmc import write_llmc
from ftrain.interop.peft import write_adapter
from ftrain.interop.pretrained import Pretrained
from ftrain.models import Transformer

FORMATS = ("hf", "peft", "llmc")
LLMC_FILE = "model.bin"

_DTYPES: dict[Any, torch.dtype] = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


def export(
    run: str,
    target: Path,
    format: str = "hf",
    base: str | None = None,
    code: str | None = None,
    dtype: str | None = None,
) -> int:
    """Exports a run's checkpoint, and returns its step."""
    manifest = read_manifest(checkpoint := require_checkpoint(run))
    params = (path for path in manifest.tensors if path.startswith("params."))
    saved = {path.removeprefix("params."): DTYPES[manifest.tensors[path].dtype] for path in params}
    write_weights(read_checkpoint(checkpoint, base, code), target, format, dtype, saved)
    return manifest.step


def write_weights(
    weights: Pretrained, target: Path, format: str, dtype: str | None, held: Mapping[str, torch.dtype]
) -> None:
    """Writes weights that are `held` in these dtypes. `target` appears whole or not at all, and replaces nothing."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if dtype not in (None, *_DTYPES):
        raise unknown("dtype", str(dtype), _DTYPES)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} already exists, and an export replaces nothing. Give a new or empty folder.")
    # A family's tensors that change without a gradient, such as a router's bias, are always written in fp32.
    declared = weights.config.build().declared if isinstance(weights.config, Transformer) else {}
    apart = {path for path, param in declared.items() if param.update}
    widest = max((held[path] for path in held.keys() - apart or held), key=lambda each: each.itemsize)
    stored = _DTYPES[dtype] if dtype else widest
    narrow = _DTYPES.get(weights.hints.get("dtype"), stored)
    if not dtype and format == "hf" and narrow.itemsize < stored.itemsize:
        tensors = {path: each for path, each in (weights.merged().tensors() or {}).items() if path not in apart}
        stored = narrow if _fits(tensors, narrow) else stored
    with _appearing(target.resolve()) as folder:
        if weights.tokenizer and format != "llmc":
            tokenizer = load_tokenizer(weights.tokenizer, weights.template)
            if (weights.chat or weights.hints.get("headings")) and tokenizer.template is None:
                tokenizer.template = HEADINGS_TEMPLATE
            tokenizer.export(folder, pads=weights.config.is_classifier)
        if not isinstance(weights.config, Transformer):
            _write_own(folder, weights.merged().tensors() or {}, stored, format)
        elif format == "peft":
            write_adapter(folder, weights.config, weights, stored)
        elif format == "llmc":
            write_llmc(folder / LLMC_FILE, weights.config, weights.merged().tensors() or {}, stored)
        else:
            write_huggingface(folder, weights.config, weights.merged().tensors() or {}, stored, weights.hints)


def _fits(tensors: Tensors, dtype: torch.dtype) -> bool:
    """Returns whether `dtype` represents every value of the tensors exactly."""
    return all(torch.equal(x := each.whole(), x.to(dtype).float()) for each in tensors.values())


@contextmanager
def _appearing(target: Path) -> Iterator[Path]:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (folder := Path(scratch, "export")).mkdir()
            yield folder
            folder.replace(target)
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"Could not export to {target}: {cause}. Make room there, or choose another folder.") from error


def _write_own(folder: Path, tensors: Tensors, dtype: torch.dtype, format: str) -> None:
    if format != "hf":
        raise UserError(f"A model of your own has no form as {format}. Leave out --format, for plain safetensors.")
    with (folder / "model.safetensors").open("wb") as out:
        out.write(header({path: (each.shape, dtype) for path, each in tensors.items()}))
        for each in tensors.values():
            out.write(raw(each.whole(dtype)))
