"""`ftrain init`."""

import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from ftrain.core.errors import UserError, unknown


def command(name: Annotated[str, typer.Argument(help="Such as tiny, llama_7b or instructions_lora.")]) -> None:
    """Write a shipped spec into the current folder."""

    file = copy_spec(name)
    print(f"Wrote {file}. To train: ftrain run {file}")


def copy_spec(name: str) -> Path:
    """Copies a shipped spec, and the specs and samples that it names, into the current folder, and returns its path."""
    shipped = files("ftrain_specs")
    known = [each.name.removesuffix(".toml") for each in shipped.iterdir() if each.name.endswith(".toml")]
    if (name := name.removesuffix(".toml")) not in known:
        raise unknown("spec", name, known)

    def needs(file: str) -> Iterator[tuple[Path, bytes]]:
        yield Path(file), (content := shipped.joinpath(file).read_bytes())
        for other in re.findall(r'"(samples/[\w.]+|\w+\.toml)"', content.decode()) if file.endswith(".toml") else ():
            yield from needs(other)

    wanted = dict(needs(f"{name}.toml"))
    for path, content in wanted.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(
                f"{path} is already here, and differs from the shipped one. Move it, or use another folder."
            )
    for path, content in wanted.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return next(iter(wanted))
