"""The manifest, which makes a folder of shards a checkpoint: written last, and checked first."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import GetPydanticSchema, TypeAdapter
from upath import UPath
from xxhash import xxh3_64_hexdigest as checksum

from ftrain.checkpoint.record import RunRecord
from ftrain.checkpoint.storage import write_atomically
from ftrain.core.box import Box
from ftrain.core.errors import UserError

NAME = "manifest.json"
FORMAT_VERSION = 1


class Damaged(UserError):
    """Raised for a checkpoint that is incomplete or corrupt."""

    def __init__(self, folder: UPath, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}. Use an earlier one, or copy it again.")
        self.folder, self.cause = folder, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return Damaged, (self.folder, self.cause)


@dataclass(frozen=True)
class Shard:
    """One box of a tensor, stored row-major in `file` from byte `start` on."""

    file: str
    start: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    band: int
    checksums: list[str]
    """A checksum for each band of rows in `Box.bands(band)`, so that a reader verifies only what it reads."""

    @property
    def box(self) -> Box:
        return Box(self.offsets, self.sizes)


@dataclass(frozen=True)
class Entry:
    """A tensor in the manifest: its full shape, its safetensors dtype and its shards."""

    shape: tuple[int, ...]
    dtype: str
    shards: list[Shard]


@dataclass(frozen=True)
class File:
    """The size and header checksum by which a file of shards is verified."""

    size: int
    header_size: int
    header_checksum: str


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json: the step, the seed, the run, and where each tensor is stored."""

    step: int
    seed: int
    run: Annotated[RunRecord, GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any]))]
    """The record of the run. It is not validated, so that keys which this release does not know are kept."""
    files: dict[str, File]
    tensors: dict[str, Entry]


_MANIFEST = TypeAdapter(Manifest)


def is_shard(file: UPath) -> bool:
    return file.name.startswith("shard-")


def _digest(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def write_manifest(folder: UPath, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **_MANIFEST.dump_python(manifest, mode="json")}
    write_atomically(folder / NAME, json.dumps({**content, "checksum": _digest(content)}).encode())


def read_manifest(folder: UPath) -> Manifest:
    """Reads and verifies a checkpoint's manifest. Raises if it is missing, damaged or of a newer format."""
    try:
        content = json.loads((folder / NAME).read_bytes())
        stated, version = content.pop("checksum", None), content["format_version"]
        is_newer = version > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError) as error:
        if not folder.is_dir():
            raise UserError(f"There is no checkpoint at {folder}. Check the path.") from error
        raise Damaged(folder, f"it has no {NAME}, so its save never finished") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(folder, f"its {NAME} cannot be read") from error
    if is_newer:
        raise UserError(
            f"{folder} has format version {version}, and this ftrain reads up to {FORMAT_VERSION}. Upgrade ftrain."
        )
    if stated != _digest(content):
        raise Damaged(folder, f"its {NAME} does not match its checksum")
    manifest = _MANIFEST.validate_python(content)
    used = {shard.file for entry in manifest.tensors.values() for shard in entry.shards}
    if not used <= manifest.files.keys() or any(UPath(name).name != name for name in manifest.files):
        raise Damaged(folder, f"its {NAME} names files outside the checkpoint")
    return manifest
