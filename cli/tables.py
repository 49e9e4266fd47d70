"""How `inspect-sharding` looks on a terminal."""

import re
from collections import defaultdict
from itertools import groupby
from typing import Any

from rich.filesize import decimal
from rich.table import Column, Table

from ftrain.compiler.mesh import Mesh
from ftrain.trainer.report import plain_console


def print_sharding(found: dict[str, Any]) -> None:
    console = plain_console()
    console.print(f"{found['parameters']:,} parameters on {Mesh(**found['mesh'])}")
    console.print(f"{found['weights_gib']:.3g} GiB of weights on the fullest rank\n")
    headings = ("tensor", "axes and shape", "placements", "local shape", "bytes")
    columns = (Column(heading, overflow="fold", no_wrap=heading in ("tensor", "bytes")) for heading in headings)
    table = Table(*columns, box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for name, tensor in _folded(found["tensors"]):
        table.add_row(
            name,
            " ".join(f"{axis}={size}" for axis, size in zip(tensor["axes"], tensor["shape"], strict=True)),
            " ".join(f"{axis}={placement}" for axis, placement in tensor["placements"].items()) or "whole",
            "x".join(map(str, tensor["local_shape"])),
            decimal(tensor["bytes"]),
        )
    console.print(table, soft_wrap=False)
    if len(found["stages"]) > 1:
        console.print()
        for number, stage in enumerate(found["stages"]):
            pieces = ", ".join(f"{len(list(same))} x {name}" for name, same in groupby(stage["pieces"]))
            console.print(f"stage {number} at pp {stage['pp']}: {pieces}")


def _folded(tensors: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Tensors that differ only in their layer's number share a row."""
    alike = defaultdict(list)
    for tensor in tensors:
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", tensor["path"])
        alike[pattern, repr(tensor["placements"]), *tensor["shape"]].append(tensor)
    patterns = [key[0] for key in alike]
    return [
        (pattern if patterns.count(pattern) == 1 else f"{same[0]['path']} ({len(same)} alike)", same[0])
        for pattern, same in zip(patterns, alike.values(), strict=True)
    ]
