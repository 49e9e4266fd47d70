"""Opens whatever `model.weights` names, detecting its format from the files that are there."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from upath import UPath

from ftrain.checkpoint.frozen import Base, checksum_of
from ftrain.checkpoint.history import History, newest_checkpoint
from ftrain.checkpoint.loading import stored_tensors
from ftrain.checkpoint.manifest import Manifest, read_manifest
from ftrain.checkpoint.reading import Stored, Tensors
from ftrain.checkpoint.storage import is_local, locate
from ftrain.core.errors import UserError
from ftrain.data.tokenizers import tokenizer_file
from ftrain.files.hub import model_file
from ftrain.files.named_code import anchored_code
from ftrain.files.text import read_json
from ftrain.interop import peft
from ftrain.interop.huggingface import has_weights, read_huggingface
from ftrain.interop.llmc import read_llmc
from ftrain.interop.meta import PARAMS, read_meta
from ftrain.interop.pretrained import Adapter, Pretrained, config_from, lora_from
from ftrain.interop.trust import require_trusted, trust
from ftrain.models import Transformer
from ftrain.models.own import OwnModel


def open_weights(source: str, base: str | None = None, code: str | None = None) -> Pretrained:
    """Opens the weights at `source`: a run, a checkpoint, a Hugging Face model, a PEFT adapter, or Meta's or llm.c's.

    `base` is the new location of an adapter's base model or a run's frozen weights, if they have moved. `code` names
    the code of a run's model, if that is a user's own.
    """
    location, path = locate(source), Path(source)
    if checkpoint := newest_checkpoint(location):
        return read_checkpoint(checkpoint, base, code)
    if not is_local(location):
        raise UserError(f"There is no checkpoint at {source}. Other tools' weights must be local, or on the hub.")
    if path.is_file() and path.suffix.lower() != ".json":
        return replace(read_llmc(path), source=source)
    if (path / PARAMS).exists() and not (path / "config.json").exists():
        return replace(read_meta(path), source=source)
    if path.is_file() or not (file := model_file(source, peft.CONFIG)):
        return replace(read_huggingface(source), source=source)
    if not base and model_file(source, "config.json") and has_weights(source):
        # `source` names the model and its adapter together, so the base alone gets no source name.
        return with_adapter(read_huggingface(source), source)
    if not (name := base or read_json(file).get("base_model_name_or_path")) or name == source:
        raise UserError(f"{file} names no base model. Give that as model.weights, and the adapter as lora.weights.")
    return with_adapter(open_weights(name), source)


def with_adapter(base: Pretrained, source: str) -> Pretrained:
    """Returns `base` with the PEFT adapter at `source` attached. Any adapter that it already has is merged in first."""
    base = base.merged()
    if not isinstance(base.config, Transformer):
        raise UserError(f"{source} is a PEFT adapter, which fits no model of your own.")
    config, adapter = peft.read_adapter(source, base.config)
    tokenizer = source if tokenizer_file(source) else base.tokenizer
    return replace(base, config=config, tensors=lambda: base.tensors_for(config), tokenizer=tokenizer, adapter=adapter)


def read_checkpoint(folder: UPath, base: str | None = None, code: str | None = None) -> Pretrained:
    """Opens the weights in a run's checkpoint. `base` and `code` are as in `open_weights`."""
    manifest = read_manifest(folder)
    run = manifest.run
    if "model" not in run:
        raise UserError(f"{folder} was written by ft.save, so it does not say what its model is. Read it with ft.load.")
    own, config = _params(folder, manifest), config_from(run["model"])
    if isinstance(config, OwnModel):
        config = replace(config, name=anchored_code(code, Path.cwd()) if code else config.name)
        trust(config.name) if code else require_trusted(config.name, folder)
    frozen = cache(lambda: frozen_tensors(folder, manifest, base))
    copy = _history(folder).tokenizer_at(run.get("tokenizer_copy") or "none")
    tokenizer = str(copy) if run["tokenizer"] and is_local(copy) and copy.is_dir() else run["tokenizer"]
    whole = Pretrained(
        config, lambda: {**frozen(), **own}, tokenizer, run["hints"], chat=run.get("chat"), template=run.get("template")
    )
    if not (lora := lora_from(run.get("lora"))):
        return whole
    record = Base(**run["base"] or {})
    if not record.taken:
        return replace(whole, tensors=frozen, adapter=Adapter(None, lora, lambda: own))

    def only(paths: list[str]) -> Tensors:
        return {path: frozen()[path] for path in paths}

    # Frozen weights that are not from the base go with the adapter, so that the two still make up the whole model.
    adapter = Adapter(None, lora, lambda: {**only(record.kept), **own})
    return replace(whole, tensors=lambda: only(record.taken), source=base or record.source, adapter=adapter)


def _history(checkpoint: UPath) -> History:
    return History((checkpoint.resolve() if is_local(checkpoint) else checkpoint).parent.parent)


def _params(folder: UPath, manifest: Manifest) -> dict[str, Stored]:
    stored = stored_tensors(folder, manifest)
    return {path.removeprefix("params."): each for path, each in stored.items() if path.startswith("params.")}


def frozen_tensors(folder: UPath, manifest: Manifest, moved: str | None = None) -> Tensors:
    """Returns the frozen parameters that a checkpoint leaves out, verified against its record of them.

    `moved` is the new location of their source, if it has moved.
    """
    if not (record := manifest.run.get("base")):
        return {}
    base, config = Base(**record), config_from(manifest.run["model"])
    kept = _history(folder).frozen_at(base.folder)
    if base.kept and not kept.exists():
        raise UserError(f"{folder} takes its frozen weights from {kept}, which is gone. Copy the whole run's folder.")
    found = _params(kept, read_manifest(kept)) if base.kept else {}
    if not base.taken:
        return found
    source = moved or base.source or ""
    mend = "Put the original back, or say where it is now with --base, or for a run, in model.weights."
    try:
        tensors = open_weights(source).merged().tensors_for(config) or {}
    except UserError as error:
        raise UserError(f"{folder} takes its frozen weights from {source}, which failed: {error} {mend}") from error
    if checksum_of(tensors, base.taken) != base.checksum:
        raise UserError(f"The weights at {source} are not those on which {folder} was trained. {mend}")
    return found | {path: tensors[path] for path in base.taken}
