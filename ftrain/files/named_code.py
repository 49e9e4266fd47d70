"""Objects that a spec names as "module:name" or "path/to/file.py:name"."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from ftrain.core.errors import UserError, unknown

_NAME = re.compile(r"(.+\.py|[\w.]+):(\w+)")


def names_code(name: object) -> bool:
    """Returns whether `name` is a string of the form "module:name" or "file.py:name"."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def anchored_code(name: str, folder: Path) -> str:
    """Returns `name` with the absolute path of its file if the module is a file in `folder`, and else unchanged."""
    module, _, attribute = name.rpartition(":")
    file = folder / (module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
    is_loose = "." not in module and file.is_file()
    if module.endswith(".py") or is_loose or (file.is_file() and not (file.parent / "__init__.py").exists()):
        return f"{file.absolute()}:{attribute}"
    return name


def short_name(name: str) -> str:
    """Returns "module:name" without the file's folder, so that it stays the same wherever the file is."""
    module, _, attribute = name.rpartition(":")
    return f"{Path(module).stem if module.endswith('.py') else module}:{attribute}"


def load_object(name: str) -> Any:
    """Imports and returns the object that `name` refers to.

    A file's folder is added to `sys.path`, so that it can import its neighbours. For a module the current folder is
    added, since its package may be there.
    """
    module, _, attribute = name.rpartition(":")
    file = Path(module) if module.endswith(".py") else None
    if file and not file.is_file():
        raise UserError(f"There is no file {file}, which {short_name(name)} is in. Check the path.")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0 if file else len(sys.path), folder)
    try:
        loaded = import_module(file.stem if file else module)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name}: {error}. Put the module beside the spec, or install it.") from error
    if file and not file.samefile(loaded.__file__ or "."):
        raise UserError(f"{file} has the name of a module that is already in use. Rename it.")
    if not hasattr(loaded, attribute):
        raise unknown(f"name in {module}", attribute, (each for each in vars(loaded) if not each.startswith("_")))
    return getattr(loaded, attribute)


def call_with(name: str, section: str, settings: Mapping[str, Any], offered: Mapping[str, Any], kind: type) -> Any:
    """Returns an instance of `kind` from the object that `name` refers to, calling that unless it already is one.

    The call gets all of `settings`, and those of `offered` that it has parameters for. Errors name the spec's
    `section`.
    """
    found: Callable[..., Any] = load_object(name)
    if isinstance(found, kind) or not callable(found):
        made, taken = found, {}
    else:
        taken = dict(inspect.signature(found).parameters)
    takes_any = any(each.kind == each.VAR_KEYWORD for each in taken.values())
    for key in sorted(settings.keys() - taken.keys()) if not takes_any else ():
        raise UserError(
            f"{section}.{key} is no setting of {short_name(name)}, which takes: {', '.join(taken) or 'none'}."
        )
    arguments = {key: x for key, x in offered.items() if key in taken} | dict(settings)
    for key, each in taken.items():
        if (
            key not in arguments
            and each.default is each.empty
            and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ):
            raise UserError(f"{short_name(name)} needs {key}. Set {section}.{key}.")
    if callable(found) and not isinstance(found, kind):
        made = found(**arguments)
    if not isinstance(made, kind):
        raise UserError(f"{short_name(name)} gave a {type(made).__name__}, and {section}.name needs a {kind.__name__}.")
    return made
