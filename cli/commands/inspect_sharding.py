"""`ftrain inspect-sharding`."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import groupby
from typing import Annotated, Any

import typer
from ftrain_cli.options import AsJson, Hardware, Overrides, SpecFile
from ftrain_cli.pictures import tiling, timeline
from ftrain_cli.printing import assumptions, table, timing
from rich.filesize import decimal
from rich.table import Table

from ftrain.trainer.report.console import plain_console, printable


def command(
    spec: SpecFile,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(min=1, help="Plan for this many; fsdp takes the rest.")] = None,
    hardware: Hardware = "local",
    tensors: Annotated[str | None, typer.Option(metavar="GLOB", help="List only the paths that match.")] = None,
    tile: Annotated[str | None, typer.Option(metavar="PATH", help="Draw how this tensor lies on the ranks.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show placements, stages, collectives and memory, with no ranks and no GPU."""
    from ftrain.spec.loading import load_spec

    checked = load_spec(spec, overrides or ())

    from ftrain.commands.inspect import inspect

    with redirect_stdout(sys.stderr):
        found = inspect(checked, devices, hardware, tensors, tile)
    print(json.dumps(found, indent=2)) if as_json else print_sharding(found)


def print_sharding(found: dict[str, Any]) -> None:
    console = plain_console()
    sections: list[Any] = [_heading(found), [_tensors(found)], "tiles" in found and tiling(found["tiles"])]
    sections += [
        len(found["stages"]) > 1 and _stages(found),
        found["collectives"] and _collectives(found),
        _memory(found),
        [*timing(found), *assumptions(found["assumed"])],
    ]
    for number, section in enumerate(filter(None, sections)):
        for part in [*[""] * bool(number), *section]:
            console.print(printable(part) if isinstance(part, str) else part, soft_wrap=False)


def _heading(found: dict[str, Any]) -> Iterator[str]:
    from ftrain.plan.mesh import Mesh

    trained = found["trainable_parameters"]
    some = f" ({trained:,} train)" if trained < found["parameters"] else ""
    yield f"{found['parameters']:,} parameters{some} on {Mesh(**found['mesh'])}"
    yield (
        f"{found['microbatches']:,} microbatches of {found['microbatch']:,} rows on each rank, in {found['precision']}"
    )
    if found["device"] == "cpu":
        yield "The figures are for this CPU. For a GPU's, add --hardware h100."


def _tensors(found: dict[str, Any]) -> Table:
    shown = table("tensor", "axes and shape", "placements", "local shape", "bytes", whole=("tensor", "bytes"))
    for name, tensor in _folded(found["tensors"]):
        shown.add_row(
            printable(name),
            " ".join(f"{axis}={size}" for axis, size in zip(tensor["axes"], tensor["shape"], strict=True)),
            " ".join(f"{axis}={placement}" for axis, placement in tensor["placements"].items()) or "whole",
            "x".join(map(str, tensor["local_shape"])),
            decimal(tensor["bytes"]),
        )
    return shown


def _stages(found: dict[str, Any]) -> Iterator[str]:
    for number, stage in enumerate(found["stages"]):
        pieces = ", ".join(f"{len(list(same))} x {name}" for name, same in groupby(stage["pieces"]))
        place = f"pp {stage['pp']}"
        yield f"stage {number} at {'every pp, by vocabulary' if stage['shared'] else place}: {pieces}"
    drawn = 1 + max(span["microbatch"] for span in found["timeline"])
    part = f", for {drawn} of the microbatches" if drawn < found["microbatches"] else ""
    weights = ", and capitals to the weights" * any(span["weights"] for span in found["timeline"])
    yield f"\n{found['schedule']}{part}. Digits go forward, letters backward{weights}."
    yield from timeline(found["timeline"], found["stages"])


def _collectives(found: dict[str, Any]) -> Iterator[str | Table]:
    """Yields a table of the collectives at the fullest pp coordinate only, so that it stays short for any pipeline."""
    pp = found["fullest_pp"]
    totals: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
    for each in found["collectives"]:
        totals[each["op"], each["axis"], each["cause"]] += [each] * (each["pp"] == pp)
    shown = table("collective", "axis", "count", "bytes", "cause", whole=("collective", "count", "bytes"))
    sizes = {
        kind: sum(each["whole_bytes"] * each["count"] for each in calls) for kind, calls in totals.items() if calls
    }
    for op, axis, cause in sorted(sizes, key=lambda kind: -sizes[kind]):
        count = sum(each["count"] for each in totals[op, axis, cause])
        shown.add_row(op, axis, f"{count:,}", decimal(sizes[op, axis, cause]), printable(cause))
    yield "One rank's collectives in a step, by the size of the whole tensors" + (
        f", at pp {pp}:" if found["mesh"]["pp"] > 1 else ":"
    )
    yield shown


def _memory(found: dict[str, Any]) -> Iterator[str]:
    need, usable = found["memory_gib"], found["usable_gib"]
    verdict = f", which {'fits' if need <= usable else 'does not fit'} in {usable:,.3g} ({found['hardware']})"
    yield f"The fullest rank peaks at {need:,.3g} GiB{verdict * (usable > 0)}:"
    for kind, size in found["memory"].items():
        yield f"  {kind:12}{size:9.3f} {'#' * round(40 * size / found['memory_gib'])}".rstrip()


def _folded(tensors: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Returns a name and a tensor for each table row. Tensors that differ only in their layer's number share one."""
    alike = defaultdict(list)
    for tensor in tensors:
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", tensor["path"])
        alike[pattern, repr(tensor["placements"]), *tensor["shape"]].append(tensor)
    patterns = [key[0] for key in alike]
    return [
        (pattern if patterns.count(pattern) == 1 else f"{same[0]['path']} ({len(same)} alike)", same[0])
        for pattern, same in zip(patterns, alike.values(), strict=True)
    ]
