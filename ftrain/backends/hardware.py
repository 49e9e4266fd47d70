"""The figures of a device that predictions rest on."""

import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path

import torch

from ftrain.core.errors import UserError, unknown
from ftrain.core.precision import Precision
from ftrain.files.text import read_text

LOCAL = "local"
_NOT_FIGURES = ("name", "device", "is_guess")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The memory and speeds of one device.

    Rates are the maker's, for dense products. `*_gbps` are gigabytes a second, in one direction. The
    defaults of the efficiencies and of `call` are fitted to the runs in benchmarks/predictions.py.
    """

    name: str
    memory_gib: float
    tflops: float
    fp32_tflops: float
    fp8_tflops: float = 0.0
    memory_gbps: float
    link_gbps: float
    network_gbps: float = 25.0
    node: int = 8
    """The number of devices in one machine."""
    efficiency: float = 0.71
    """The share of the peak that large products reach."""
    attention_efficiency: float = 0.33
    """The same for attention."""
    memory_efficiency: float = 0.5
    """The share of the memory's rate at which other work moves its inputs and results."""
    cluster_efficiency: float = 0.79
    """The share of its speed alone that a device keeps among others, with stragglers and collectives beside it."""
    reserved_gib: float = 3.0
    """The memory set aside for the runtime, the collectives' buffers and fragmentation."""
    latency: float = 2e-5
    """The seconds that a collective takes with no data."""
    call: float = 4e-6
    """The seconds that each operator takes beside its work."""
    device: str = "cuda"
    is_guess: bool = False
    """Whether the speeds are another device's, since this one's are unknown."""

    def peak(self, precision: Precision) -> float:
        """Returns the peak FLOPs a second of products in this precision."""
        narrow = self.fp8_tflops if precision.fp8_products and self.fp8_tflops else self.tflops
        return 1e12 * (self.fp32_tflops if precision.compute == torch.float32 else narrow)

    @property
    def memory_rate(self) -> float:
        return 1e9 * self.memory_efficiency * self.memory_gbps

    @property
    def usable_gib(self) -> float:
        return self.memory_gib - self.reserved_gib


_H100 = Hardware(
    name="h100",
    memory_gib=79.2,
    tflops=989,
    fp32_tflops=67,
    fp8_tflops=1979,
    memory_gbps=3350,
    link_gbps=450,
    network_gbps=50,
)
KNOWN = {
    "a100": Hardware(
        name="a100",
        memory_gib=79.2,
        tflops=312,
        fp32_tflops=19.5,
        memory_gbps=2039,
        link_gbps=300,
        efficiency=0.78,
        attention_efficiency=0.55,
    ),
    "h100": _H100,
    "h200": replace(_H100, name="h200", memory_gib=139.7, memory_gbps=4800),
}


def hardware_named(name: str) -> Hardware:
    """Returns the figures of a known device, such as "h100", or those in the TOML file at the path `name`."""
    if name.lower() in KNOWN:
        return KNOWN[name.lower()]
    if not Path(name).is_file():
        raise unknown("hardware", name, [*KNOWN, LOCAL])
    try:
        figures = tomllib.loads(read_text(Path(name)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{name} is not valid TOML: {error}.") from error
    like, known = figures.pop("like", "h100"), [f.name for f in fields(Hardware) if f.name not in _NOT_FIGURES]
    if str(like) not in KNOWN:
        raise unknown(f"`like` in {name}", str(like), KNOWN)
    for key, figure in figures.items():
        if key not in known:
            raise unknown(f"key in {name}", key, known)
        if (
            type(figure) not in (int, float)
            or not 0 <= figure < 1e9
            or (not figure and key not in ("fp8_tflops", "reserved_gib"))
        ):
            raise UserError(f"{key} in {name} is {figure!r}. Give a number above 0.")
    return replace(KNOWN[like], name=Path(name).stem, **figures)
