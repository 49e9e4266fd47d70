"""What `model.weights` can name, told apart by what is there."""

from pathlib import Path

from upath import UPath

from ftrain.checkpoint.history import newest_checkpoint
from ftrain.checkpoint.huggingface import read_huggingface
from ftrain.checkpoint.llmc import read_llmc
from ftrain.checkpoint.loading import stored_tensors
from ftrain.checkpoint.manifest import read_manifest
from ftrain.checkpoint.meta import PARAMS, read_meta
from ftrain.checkpoint.pretrained import Pretrained, config_from
from ftrain.checkpoint.storage import is_local, locate
from ftrain.core.errors import UserError


def open_weights(source: str) -> Pretrained:
    location, path = locate(source), Path(source)
    if checkpoint := newest_checkpoint(location):
        return read_checkpoint(checkpoint)
    if not is_local(location):
        raise UserError(f"There is no checkpoint at {source}. Other tools' weights must be local, or on the hub.")
    if path.is_file() and path.suffix.lower() != ".json":
        return read_llmc(path)
    if (path / PARAMS).exists() and not (path / "config.json").exists():
        return read_meta(path)
    return read_huggingface(source)


def read_checkpoint(folder: UPath) -> Pretrained:
    manifest = read_manifest(folder)
    if "model" not in manifest.run:
        raise UserError(f"{folder} was written by ft.save, so it does not say what its model is. Read it with ft.load.")
    stored = stored_tensors(folder, manifest)
    params = {path.removeprefix("params."): each for path, each in stored.items() if path.startswith("params.")}
    return Pretrained(
        config_from(manifest.run["model"]), lambda: params, manifest.run["tokenizer"], manifest.run["hints"]
    )
