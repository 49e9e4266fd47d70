"""`ftrain export`: a checkpoint's weights in a form that other tools load."""

import tempfile
from pathlib import Path

from ftrain.checkpoint.history import newest_checkpoint
from ftrain.checkpoint.huggingface import write_huggingface
from ftrain.checkpoint.importing import read_checkpoint
from ftrain.checkpoint.llmc import write_llmc
from ftrain.checkpoint.manifest import read_manifest
from ftrain.checkpoint.storage import locate
from ftrain.checkpoint.tensor_files import DTYPES
from ftrain.core.errors import UserError, unknown
from ftrain.data.tokenizer import load_tokenizer

FORMATS = ("hf", "llmc")
LLMC_FILE = "model.bin"


def export(run: str, target: Path, format: str = "hf") -> int:
    """Returns the step that was exported. `target` appears whole or not at all, and replaces nothing."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    checkpoint = newest_checkpoint(locate(run))
    if checkpoint is None:
        raise UserError(f"There is no checkpoint at {run}. Give a run's folder, or one of its checkpoints.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} already exists, and an export replaces nothing. Give a new or empty folder.")
    manifest, weights = read_manifest(checkpoint), read_checkpoint(checkpoint)
    tensors, dtype = weights.tensors() or {}, DTYPES[manifest.tensors["params.embed"].dtype]
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        folder = Path(scratch, "export")
        folder.mkdir()
        if format == "llmc":
            write_llmc(folder / LLMC_FILE, weights.config, tensors, dtype)
        else:
            if weights.tokenizer:
                load_tokenizer(weights.tokenizer).export(folder)
            write_huggingface(folder, weights.config, tensors, dtype, weights.hints)
        folder.replace(target)
    return manifest.step
