"""The figures of a device that predictions rest on."""

import os
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path

import psutil
import torch

from ftrain.compiler.precision import Precision
from ftrain.core.errors import UserError, unknown
from ftrain.core.files import read_text

LOCAL = "local"


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Of one device. Rates are the maker's, dense; `*_gbps` are gigabytes a second, in one direction."""

    name: str
    memory_gib: float
    tflops: float
    fp32_tflops: float
    fp8_tflops: float = 0.0
    memory_gbps: float
    link_gbps: float
    network_gbps: float = 25.0
    node: int = 8
    efficiency: float = 0.68
    """The share of the peak that large products reach."""
    reserved_gib: float = 3.0
    """For the runtime, the collectives' buffers and fragmentation."""
    latency: float = 2e-5
    """Seconds for a collective of nothing."""
    call: float = 8e-6
    """The host's seconds for one operator."""
    device: str = "cuda"

    def peak(self, precision: Precision) -> float:
        """Operations a second."""
        narrow = self.fp8_tflops if precision.fp8_products and self.fp8_tflops else self.tflops
        return 1e12 * (self.fp32_tflops if precision.compute == torch.float32 else narrow)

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
        name="a100", memory_gib=79.2, tflops=312, fp32_tflops=19.5, memory_gbps=2039, link_gbps=300, efficiency=0.78
    ),
    "h100": _H100,
    "h200": replace(_H100, name="h200", memory_gib=139.7, memory_gbps=4800, efficiency=0.7),
}


def hardware_named(name: str, ranks: int, device: str) -> Hardware:
    """A known one, "local", or a TOML file. Of a CPU, each of `ranks` has its share."""
    if name.lower() in KNOWN:
        return KNOWN[name.lower()]
    if name == LOCAL:
        return _local_cpu(ranks) if device == "cpu" else _local_accelerator(device)
    if not Path(name).is_file():
        raise unknown("hardware", name, [*KNOWN, LOCAL])
    try:
        figures = tomllib.loads(read_text(Path(name)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{name} is not valid TOML: {error}.") from error
    like, known = figures.pop("like", "h100"), [f.name for f in fields(Hardware) if f.name not in ("name", "device")]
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


def known_accelerator(device: str) -> Hardware | None:
    model = torch.cuda.get_device_name().lower() if device == "cuda" else ""
    return next((each for name, each in KNOWN.items() if name in model and "pcie" not in model), None)


def host_memory() -> int:
    """The machine's bytes, or the container's if they are fewer."""
    files = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min([psutil.virtual_memory().total, *limits])


def _local_accelerator(device: str) -> Hardware:
    memory = torch.get_device_module(device).get_device_properties(0).total_memory / 2**30
    like = known_accelerator(device) or KNOWN["a100"]
    return replace(like, name=LOCAL, device=device, memory_gib=memory, node=torch.accelerator.device_count())


def _local_cpu(ranks: int) -> Hardware:
    """Typical figures and no stopwatch, so that every rank of a run comes to the same choice."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    tflops = (0.15 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 0.06) * cores / ranks
    return Hardware(
        name=LOCAL,
        device="cpu",
        memory_gib=host_memory() / 2**30 / ranks,
        tflops=tflops,
        fp32_tflops=tflops,
        memory_gbps=20 * min(cores, 6) / ranks,
        link_gbps=2.5 * min(1, cores / ranks),
        node=ranks,
        efficiency=1.0,
        reserved_gib=0.4,
        latency=8e-5 * max(1, ranks / cores),
        call=4e-6 * max(1, ranks / cores),
    )
