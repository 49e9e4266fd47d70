"""The tables and sentences that several commands print."""

from collections.abc import Container, Iterator
from typing import Any

from rich.table import Column, Table


def table(*headings: str, whole: Container[str] = ()) -> Table:
    """Returns an empty table without borders. The columns named in `whole` are never wrapped."""
    columns = (Column(heading, overflow="fold", no_wrap=heading in whole) for heading in headings)
    return Table(*columns, box=None, padding=(0, 1, 0, 0), pad_edge=False)


def timing(found: dict[str, Any]) -> Iterator[str]:
    """Yields a layout's predicted time in words."""
    seconds, days = found["step_seconds"], found["days"]
    yield (
        f"A step takes {seconds:.3g} s: {found['compute_seconds'] / seconds:.0%} compute, "
        f"{found['traffic_seconds'] / seconds:.0%} exposed traffic and a bubble of {found['bubble']:.1%}."
    )
    whole = f", and {days:,.3g} days for the run" if days else ""
    yield f"That is {found['tokens_per_second_per_device']:,.0f} tokens/s a device, MFU {found['mfu']:.0%}{whole}."


def assumptions(assumed: dict[str, Any]) -> Iterator[str]:
    """Yields the figures of the hardware that a prediction rests on."""
    if assumed["is_guess"]:
        yield "This device's speeds are unknown, so these times are another's. Give its own with --hardware FILE."
    among = f" ({assumed['cluster_efficiency']:.0%} of that among others)" * (assumed["cluster_efficiency"] < 1)
    yield (
        f"Assumed: products at {assumed['efficiency']:.0%} of {assumed['tflops']:,.4g} TFLOP/s{among}, and GB/s of "
        f"{assumed['memory_gbps']:,.0f} to memory, {assumed['link_gbps']:.3g} within a machine of {assumed['node']:g}, "
        f"and {assumed['network_gbps']:.3g} a device between machines."
    )
