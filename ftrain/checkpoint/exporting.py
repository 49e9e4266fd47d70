"""`ftrain export`: a checkpoint's weights in a form that other tools load."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ftrain.checkpoint.history import require_checkpoint
from ftrain.checkpoint.huggingface import write_huggingface
from ftrain.checkpoint.importing import read_checkpoint
from ftrain.checkpoint.llmc import write_llmc
from ftrain.checkpoint.manifest import read_manifest
from ftrain.checkpoint.peft import write_adapter
from ftrain.checkpoint.pretrained import Tensors
from ftrain.checkpoint.tensor_files import DTYPES, header, raw
from ftrain.core.errors import RunError, UserError, unknown
from ftrain.data.tokenizers import load_tokenizer
from ftrain.models import Transformer

FORMATS = ("hf", "peft", "llmc")
LLMC_FILE = "model.bin"


def export(run: str, target: Path, format: str = "hf", base: str | None = None, code: str | None = None) -> int:
    """Returns the step that was exported. `target` appears whole or not at all, and replaces nothing."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    checkpoint = require_checkpoint(run)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} already exists, and an export replaces nothing. Give a new or empty folder.")
    manifest, weights = read_manifest(checkpoint), read_checkpoint(checkpoint, base, code)
    saved = (DTYPES[entry.dtype] for path, entry in manifest.tensors.items() if path.startswith("params."))
    dtype = max(saved, key=lambda each: each.itemsize)
    with _appearing(target.resolve()) as folder:
        if weights.tokenizer and format != "llmc":
            load_tokenizer(weights.tokenizer).export(folder)
        if not isinstance(weights.config, Transformer):
            _write_own(folder, weights.merged().tensors() or {}, dtype, format)
        elif format == "peft":
            write_adapter(folder, weights.config, weights, dtype)
        elif format == "llmc":
            write_llmc(folder / LLMC_FILE, weights.config, weights.merged().tensors() or {}, dtype)
        else:
            write_huggingface(folder, weights.config, weights.merged().tensors() or {}, dtype, weights.hints)
    return manifest.step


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
