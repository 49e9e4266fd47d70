"""Loss curves as a plot in plain characters."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

_ROWS, _COLUMNS = 8, 52
OVERLAP = "#"


def plot(curves: Mapping[str, Sequence[tuple[int, float]]], unit: str, rows: int = _ROWS) -> Iterator[str]:
    """Yields the lines of one plot of (place, loss) points, by each curve's mark. A column shows its points' mean."""
    places = {place for curve in curves.values() for place, _ in curve}
    if len(places) < 2:
        return
    first, last, width = min(places), max(places), min(len(places), _COLUMNS)
    columns: dict[tuple[str, int], list[float]] = defaultdict(list)
    for mark, curve in curves.items():
        for place, loss in curve:
            columns[mark, round((place - first) * (width - 1) / (last - first))].append(loss)
    means = {key: fmean(losses) for key, losses in columns.items()}
    low = min(means.values())
    rise, grid = (max(means.values()) - low) / (rows - 1) or 1, [[" "] * width for _ in range(rows)]
    for (mark, column), mean in means.items():
        row = grid[round((mean - low) / rise)]
        row[column] = mark if row[column] == " " else OVERLAP
    for number in reversed(range(rows)):
        yield f"{low + number * rise:9.4g} |{''.join(grid[number])}".rstrip()
    yield f"{'loss':>9} +{'-' * width} {last:,} {unit}"
