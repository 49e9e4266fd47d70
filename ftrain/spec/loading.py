"""Loads and validates a Spec from a TOML file, the files that it extends, and command-line overrides."""

import glob
import os
import re
import tomllib
from collections.abc import Sequence
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError

from ftrain.core.errors import UserError, unknown
from ftrain.core.redaction import redacted
from ftrain.files.hub import is_hub_dataset
from ftrain.files.named_code import anchored_code, names_code
from ftrain.files.run_names import BEST
from ftrain.files.text import read_text
from ftrain.spec.moving import Table, at_home, movable
from ftrain.spec.schema import (
    BATCH_SIZES,
    MAX_ROWS,
    RUN_LENGTHS,
    ModelSpec,
    ObjectiveSpec,
    OptimizerSpec,
    Section,
    Spec,
    WeightedSource,
)

_LIMIT = 1 << 20
_PATHS = {
    "data.train": ("builtin", "random"),
    "data.valid": ("builtin", "random"),
    "data.tokenizer": ("bytes",),
    "data.template": (),
    "model.weights": (),
    "model.base": (),
    "lora.weights": (),
    "checkpoint.start": (),
}
"""The spec keys that hold paths, each with the special values that are not paths."""
_CODE = (
    ("model", "name"),
    ("optimizer", "name"),
    ("objective", "name"),
    ("hooks", "step"),
    ("hooks", "eval"),
    ("hooks", "checkpoint"),
)


def load_spec(file: str | Path, overrides: Sequence[str] = ()) -> Spec:
    defaults = {"out": f"runs/{Path(file).stem}", "model": {}, "data": {}, "train": {}}
    return spec_from(reduce(_merge, _read(Path(file), ()), defaults), overrides)


def spec_from(table: Table, overrides: Sequence[str]) -> Spec:
    """Applies key=value `overrides` to a parsed spec, validates it, and makes its `out` absolute."""
    layers = [_anchored(_override(text), Path.cwd()) for text in overrides]
    table = reduce(_merge, layers, table)
    for name, section in (("model", ModelSpec), ("optimizer", OptimizerSpec), ("objective", ObjectiveSpec)):
        if isinstance(keys := table.get(name), dict) and names_code(keys.get("name")):
            own = {key: keys.pop(key) for key in list(keys) if key not in section.model_fields}
            keys["settings"] = _merge({"all": keys.get("settings", {})}, {"all": own})["all"]
    try:
        spec = Spec.model_validate(table)
    except ValidationError as error:
        raise _explained(error, table) from None
    if spec.model.name is None and spec.model.weights is None and not (spec.lora and spec.lora.weights):
        raise UserError('The spec names no model. Set model.name (such as "llama") or model.weights.')
    for group in (RUN_LENGTHS, BATCH_SIZES):
        if len(given := [f"train.{key}" for key in group if getattr(spec.train, key)]) > 1:
            raise UserError(f"The spec sets {' and '.join(given)}. Keep one of them.")
    if not any(getattr(spec.train, key) for key in RUN_LENGTHS):
        raise UserError("The spec has no run length. Set train.steps, train.tokens or train.epochs.")
    spec.checkpoint._keep_was_given = any("keep" in each.get("checkpoint", ()) for each in layers)
    return spec if "://" in spec.out else spec.model_copy(update={"out": os.path.abspath(Path(spec.out).expanduser())})


def dump_spec(spec: Spec) -> str:
    """Returns the text of a run's spec.toml, with secrets redacted and paths into the run's folder made relative."""
    return tomli_w.dumps(movable(redacted(spec.model_dump(exclude_none=True))))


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
    meant, folder = at_home(file, table)
    return [*bases, _anchored(meant, folder)]


def _override(text: str) -> Table:
    key, equals, value = text.partition("=")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        parsed = value
    # A path stays a string even if TOML reads it as a number or a date, such as 2027 or 2027-01-01.
    if (
        key in (*_PATHS, "out")
        and not isinstance(parsed, str | list)
        and not (key == "data.valid" and type(parsed) is float)
    ):
        parsed = value
    # A glob may contain dots: sharding.tensors is followed by one, and optimizer.groups by one and a key.
    names = key.split(".", 2)
    if names[:2] == ["optimizer", "groups"] and not isinstance(parsed, dict):
        names[2:] = names[2].rsplit(".", 1) if names[2:] else []
    names = [name.strip(" '\"") for name in names]
    if not equals or not all(names):
        raise UserError(f"The override {text!r} is not key=value. Write it like train.steps=100, with no spaces.")
    return reduce(lambda inner, name: {name: inner}, reversed(names), parsed)


def _anchored(table: Table, folder: Path) -> Table:
    """Makes the spec's paths absolute, relative to `folder`. A name that may be on the hub stays as it is."""

    def anchored(name: Any, key: str) -> Any:
        if isinstance(name, list):
            return [anchored(each, key) for each in name]
        if isinstance(name, dict) and "path" in name:
            return name | {"path": anchored(name["path"], key)}
        if not isinstance(name, str) or not name or name in _PATHS[key] or "://" in name:
            return name
        if key == "data.template" and "{" in name:
            return name
        name = os.path.expanduser(name)
        path = os.path.abspath(folder / name)
        is_best = os.path.basename(path) == BEST and Path(path).with_name("checkpoints").is_dir()
        if os.path.exists(path) or is_best or key == "checkpoint.start":
            return path
        if key not in ("data.train", "data.valid"):
            return path if os.path.exists(name) or name.startswith(".") else name
        if is_hub_dataset(name) and not (folder / name).parent.exists():
            return name
        return os.path.normpath(os.path.join(glob.escape(os.path.abspath(folder)), name))

    for key in _PATHS:
        section, name = key.split(".")
        if isinstance(table.get(section), dict) and name in table[section]:
            table[section][name] = anchored(table[section][name], key)
    for section, name in _CODE:
        if isinstance(table.get(section), dict) and names_code(table[section].get(name)):
            table[section][name] = anchored_code(table[section][name], folder)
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
            key = ".".join(str(name) for name in problem["loc"] if name != "MeshSpec")
            if any(isinstance(each, int) for each in problem["loc"]):
                return unknown("key of a source", str(problem["loc"][-1]), WeightedSource.model_fields)
            elsewhere = [each for each in known if each.split(".")[-1] == str(problem["loc"][-1]).lower()]
            beside = [each for each in known if each.rpartition(".")[0] == key.rpartition(".")[0]]
            if elsewhere and key.lower() not in known and not get_close_matches(key, beside, cutoff=0.92):
                return UserError(f"Unknown key {key!r}. Did you mean {' or '.join(map(repr, elsewhere))}?")
            return unknown("key", key, beside or known)

    def key_of(problem: Any) -> str:
        names = [str(name) for name in problem["loc"] if name != "MeshSpec"]
        return next(key for n in range(len(names), 0, -1) if (key := ".".join(names[:n])) in known)

    key = key_of(problems[0])
    if problems[0]["type"] == "missing" and len(problems[0]["loc"]) < 3:
        return UserError(f"The spec lacks {key}. Add it, or give {key}=... on the command line.")
    wishes = dict.fromkeys(
        "be a table" if each["type"] == "model_type" else re.sub(r"^\w+ should ", "", each["msg"])
        for each in problems
        if key_of(each) == key
    )
    if key.startswith("hooks.") or key == "objective.name":
        wishes = {'name a function, as "my_module:my_function" does': None}
    if key == "train.batch":
        wishes = {f"be from 1 to {MAX_ROWS:,} rows, or a ramp of steps and rows such as [[0, 64], [1000, 256]]": None}
    found = reduce(lambda inner, name: inner[name], key.split("."), table)
    return UserError(f"{key} is {found!r:.200}, but it should {', or '.join(wishes)}.")
