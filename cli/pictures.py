"""A tensor's tiles and a pipeline's timeline, in plain characters."""

from collections.abc import Iterator, Sequence
from typing import Any

_MOST_CELLS = 5


def tiling(tiles: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yields the lines of a grid over a tensor's first two sharded dimensions.

    Each cell names the ranks that hold it.
    """
    axes, first = tiles[0]["axes"], tiles[0]
    split = [dim for dim in range(len(axes)) if len({tile["offsets"][dim] for tile in tiles}) > 1]
    down, across = [*split, None, None][:2]

    def span(tile: dict[str, Any], dim: int | None) -> tuple[int, int]:
        return (0, 0) if dim is None else (tile["offsets"][dim], tile["offsets"][dim] + tile["sizes"][dim])

    cells: dict[tuple[tuple[int, int], tuple[int, int]], list[int]] = {}
    for tile in tiles:
        cells.setdefault((span(tile, down), span(tile, across)), []).extend(tile["ranks"])
    rows, columns = (_some(sorted({cell[side] for cell in cells})) for side in (0, 1))
    ways = ", ".join(f"{axes[dim]} {way}" for dim, way in ((down, "down"), (across, "across")) if dim is not None)
    yield f"{first['path']}: the ranks that hold each tile{f' ({ways})' if ways else ''}"
    rule = " " * 14 + "+" + ("-" * 12 + "+") * len(columns)
    yield (" " * 15 + " ".join(f"{_label(column):^12}" for column in columns)).rstrip()
    yield rule
    for row in rows:
        held = (_ranks(cells.get((row, column), [])) if row and column else "..." for column in columns)
        yield f"{_label(row):>13} |" + "|".join(f"{each:^12}" for each in held) + "|"
        yield rule


def timeline(spans: Sequence[dict[str, Any]], stages: Sequence[dict[str, Any]], width: int = 72) -> Iterator[str]:
    """Yields a line of text for each pipeline rank.

    A microbatch's forward pass is its digit, its backward pass its letter, and that for the weights its capital.
    Idle time is a dot.
    """
    end = max(span["end"] for span in spans) or 1
    for rank in range(1 + max(stage["pp"] for stage in stages)):
        line = ["."] * width
        for span in (span for span in spans if (at := stages[span["stage"]])["shared"] or at["pp"] == rank):
            start, stop = (round(span[edge] / end * width) for edge in ("start", "end"))
            marks = ("0123456789", "abcdefghij", "ABCDEFGHIJ")[span["backward"] + span["weights"]]
            line[start:stop] = marks[span["microbatch"] % 10] * (stop - start)
        yield f"pp {rank:<3} {''.join(line)}"


def _some(spans: list[tuple[int, int]]) -> list[tuple[int, int] | None]:
    return [*spans] if len(spans) <= _MOST_CELLS else [*spans[: _MOST_CELLS - 2], None, spans[-1]]


def _label(span: tuple[int, int] | None) -> str:
    return "..." if span is None else f"{span[0]}:{span[1]}" if span[1] else ""


def _ranks(ranks: list[int]) -> str:
    listed = ",".join(map(str, sorted(ranks)))
    return listed if len(listed) <= 12 else f"{min(ranks)} +{len(ranks) - 1}"
