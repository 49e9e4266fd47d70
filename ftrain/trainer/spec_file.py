"""From a TOML file, those that it extends and the command line's overrides, to a checked Spec."""

import glob
import os
import re
import tomllib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError

from ftrain.core.errors import UserError, unknown
from ftrain.core.files import read_text
from ftrain.trainer.spec import BATCH_SIZES, RUN_LENGTHS, Section, Spec

Table = dict[str, Any]

_LIMIT = 1 << 20
_KEYWORDS = {
    "train": ("builtin", "random"),
    "valid": ("builtin", "random"),
    "tokenizer": ("bytes",),
    "weights": (),
}
_PATH_KEYS = {"out", "model.weights", "data.train", "data.valid", "data.tokenizer"}


def load_spec(file: Path, overrides: Sequence[str] = ()) -> Spec:
    layers = [*_read(file, ()), *(_anchored(_override(text), Path.cwd()) for text in overrides)]
    table = reduce(_merge, layers, {"out": f"runs/{file.stem}", "model": {}, "data": {}, "train": {}})
    try:
        spec = Spec.model_validate(table)
    except ValidationError as error:
        raise _explained(error, table) from None
    if spec.model.name is None and spec.model.weights is None:
        raise UserError('The spec names no model. Set model.name (such as "llama") or model.weights.')
    for group in (RUN_LENGTHS, BATCH_SIZES):
        if len(given := [f"train.{key}" for key in group if getattr(spec.train, key)]) > 1:
            raise UserError(f"The spec sets {' and '.join(given)}. Keep one of them.")
    if not any(getattr(spec.train, key) for key in RUN_LENGTHS):
        raise UserError("The spec has no run length. Set train.steps, train.tokens or train.epochs.")
    return spec if "://" in spec.out else spec.model_copy(update={"out": os.path.abspath(Path(spec.out).expanduser())})


def dump_spec(spec: Spec) -> str:
    return tomli_w.dumps(spec.model_dump(exclude_none=True))


def _read(file: Path, extending: tuple[Path, ...]) -> list[Table]:
    if file.resolve() in extending:
        raise UserError(f"{file} extends itself. Remove one `extends` from the circle.")
    try:
        table = tomllib.loads(read_text(file, _LIMIT))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Write a Windows path with / or in 'single quotes'." if re.search("scape|hex", str(error)) else ""
        raise UserError(f"{file} is not valid TOML: {error}.{hint}") from None
    base = table.pop("extends", None)
    if not isinstance(base, str | None):
        raise UserError(f"`extends` in {file} must be the path of one spec, in quotes.")
    bases = _read(file.parent / base, (*extending, file.resolve())) if base else []
    return [*bases, _anchored(table, file.parent)]


def _override(text: str) -> Table:
    key, equals, value = text.partition("=")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        parsed = value
    # A file may well be named 2027 or 2027-01-01.
    if key in _PATH_KEYS and not isinstance(parsed, str | list) and not (key == "data.valid" and type(parsed) is float):
        parsed = value
    # What follows sharding.tensors is one glob, dots and all.
    names = [name.strip(" '\"") for name in key.split(".", 2)]
    if not equals or not all(names):
        raise UserError(f"The override {text!r} is not key=value. Write it like train.steps=100, with no spaces.")
    return reduce(lambda inner, name: {name: inner}, reversed(names), parsed)


def _anchored(table: Table, folder: Path) -> Table:
    """Makes paths absolute. A name that is no path at `folder` may be on the hub, and stays as it is."""
    for section, key in (("data", "train"), ("data", "valid"), ("data", "tokenizer"), ("model", "weights")):
        name = table[section].get(key) if isinstance(table.get(section), dict) else None
        if not isinstance(name, str) or not name or name in _KEYWORDS[key] or "://" in name:
            continue
        name = os.path.expanduser(name)
        path = os.path.abspath(folder / name)
        if key in ("train", "valid") and not os.path.exists(path):
            path = os.path.normpath(os.path.join(glob.escape(os.path.abspath(folder)), name))
        is_hub_name = key in ("tokenizer", "weights") and not os.path.exists(path) and not os.path.exists(name)
        table[section][key] = name if is_hub_name and not name.startswith(".") else path
    return table


def _merge(base: Table, layer: Table) -> Table:
    merged = dict(base)
    # A later way of stating the run's length, or the batch's size, replaces an earlier one.
    for group in (RUN_LENGTHS, BATCH_SIZES):
        if any(key in layer for key in group):
            merged = {key: value for key, value in merged.items() if key not in group}
    for key, value in layer.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def _keys(section: type[Section], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += _keys(kind, f"{prefix}{name}.")
    return keys


def _explained(error: ValidationError, table: Table) -> UserError:
    known, problems = _keys(Spec), error.errors()
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            key = ".".join(map(str, problem["loc"]))
            elsewhere = [each for each in known if each.split(".")[-1] == str(problem["loc"][-1]).lower()]
            if elsewhere and key.lower() not in known:
                return UserError(f"Unknown key {key!r}. Did you mean {' or '.join(map(repr, elsewhere))}?")
            return unknown("key", key, known)

    def key_of(problem: Any) -> str:
        names = list(map(str, problem["loc"]))
        return next(key for n in range(len(names), 0, -1) if (key := ".".join(names[:n])) in known)

    key = key_of(problems[0])
    if problems[0]["type"] == "missing":
        return UserError(f"The spec lacks {key}. Add it, or give {key}=... on the command line.")
    wishes = dict.fromkeys(
        "be a table" if each["type"] == "model_type" else re.sub(r"^\w+ should ", "", each["msg"])
        for each in problems
        if key_of(each) == key
    )
    found = reduce(lambda inner, name: inner[name], key.split("."), table)
    return UserError(f"{key} is {found!r:.200}, but it should {', or '.join(wishes)}.")
