"""The figures of a device that predictions rest on."""

import tomllib
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import torch

from ftrain.backends.fast_kernel import NOT_NVIDIA, Capability
from ftrain.core.errors import UserError, unknown
from ftrain.core.precision import Precision
from ftrain.files.text import read_text

LOCAL = "local"
_NOT_FIGURES = ("name", "device", "capability", "is_guess")


def has_bf16(capability: Capability) -> bool:
    """Returns whether a device computes in bf16 itself. NVIDIA's GPUs before Ampere only emulate it."""
    return capability == NOT_NVIDIA or capability >= (8, 0)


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
    capability: Capability = NOT_NVIDIA
    """It decides the precision and the kernels that a prediction assumes."""
    is_guess: bool = False
    """Whether the speeds are another device's, since this one's are unknown."""

    def peak(self, precision: Precision) -> float:
        """Returns the peak FLOPs a second of products in this precision."""
        is_emulated = precision.compute == torch.bfloat16 and not has_bf16(self.capability)
        if precision.compute == torch.float32 or is_emulated:
            return 1e12 * self.fp32_tflops
        return 1e12 * (self.fp8_tflops if precision.fp8_products and self.fp8_tflops else self.tflops)

    @property
    def memory_rate(self) -> float:
        return 1e9 * self.memory_efficiency * self.memory_gbps

    @property
    def usable_gib(self) -> float:
        return self.memory_gib - self.reserved_gib


_H100 = Hardware(
    name="h100",
    capability=(9, 0),
    memory_gib=79.2,
    tflops=989,
    fp32_tflops=67,
    fp8_tflops=1979,
    memory_gbps=3350,
    link_gbps=450,
    network_gbps=50,
)
# These GPUs talk over PCIe. Their rates are for sums in fp32, which on a GeForce are half of those for sums in fp16.
# No run on them has been timed. Their efficiencies are estimates: low power limits hold the data-centre GPUs back.
_on_pcie = partial(Hardware, link_gbps=32, network_gbps=3, node=4, reserved_gib=1.5)
_geforce = partial(_on_pcie, efficiency=0.9, attention_efficiency=0.7)
KNOWN = {
    "t4": _on_pcie(
        name="t4",
        capability=(7, 5),
        memory_gib=14.6,
        tflops=65,
        fp32_tflops=8.1,
        memory_gbps=320,
        link_gbps=16,
        efficiency=0.4,
        attention_efficiency=0.2,
    ),
    "l4": _on_pcie(
        name="l4",
        capability=(8, 9),
        memory_gib=22.0,
        tflops=121,
        fp32_tflops=30.3,
        fp8_tflops=242,
        memory_gbps=300,
        efficiency=0.5,
    ),
    "l40s": _on_pcie(
        name="l40s",
        capability=(8, 9),
        memory_gib=44.4,
        tflops=362,
        fp32_tflops=91.6,
        fp8_tflops=733,
        memory_gbps=864,
        efficiency=0.6,
    ),
    "rtx3090": _geforce(
        name="rtx3090", capability=(8, 6), memory_gib=23.6, tflops=71, fp32_tflops=35.6, memory_gbps=936
    ),
    "rtx4090": _geforce(
        name="rtx4090",
        capability=(8, 9),
        memory_gib=23.5,
        tflops=165.2,
        fp32_tflops=82.6,
        fp8_tflops=330.3,
        memory_gbps=1008,
    ),
    "rtx5090": _geforce(
        name="rtx5090",
        capability=(12, 0),
        memory_gib=31.3,
        tflops=209.5,
        fp32_tflops=104.8,
        fp8_tflops=419,
        memory_gbps=1792,
        link_gbps=64,
    ),
    "a100": Hardware(
        name="a100",
        capability=(8, 0),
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
    "b200": Hardware(
        name="b200",
        capability=(10, 0),
        memory_gib=178.3,
        tflops=2250,
        fp32_tflops=75,
        fp8_tflops=4500,
        memory_gbps=7700,
        link_gbps=900,
        network_gbps=50,
        efficiency=0.6,
    ),
}


def guessed_hardware(memory_gib: float, capability: Capability) -> Hardware:
    """Returns figures for a device that is not known: those of a known one of its generation and about its size."""
    if not has_bf16(capability):
        like = KNOWN["t4"]
    elif memory_gib < 32:
        like = KNOWN["rtx3090"]
    else:
        like = KNOWN["a100"]
    return replace(like, memory_gib=memory_gib, capability=capability, is_guess=True)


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
    if str(like).lower() not in KNOWN:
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
    return replace(KNOWN[like.lower()], name=Path(name).stem, **figures)
