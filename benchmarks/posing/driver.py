"""A driver for Triton with no GPU behind it: a launch builds its kernel, checks that it fits, and runs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import triton

from benchmarks.posing.gpus import Gpu


@contextmanager
def building_launches(gpu: Gpu) -> Iterator[list]:
    """Turns every Triton launch into a build for `gpu`, and gives the list of each launch's metadata.

    A launch is specialized on its arguments as on the GPU. Its tensors may be on any device, "meta" too, and are not
    written. A kernel that needs more shared memory, tensor memory or threads than `gpu` has raises `OutOfResources`.

        with building_launches(GPUS["sm75"]) as launches:
            softmax(logits, ...)
        print(launches[0].name, launches[0].shared)
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Triton cannot build in a process that interprets. Start one without TRITON_INTERPRET=1.")
    driver = _Driver(gpu)
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield driver.launches


class _Driver:
    """What Triton asks of its active driver, and of that driver's `utils`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.utils = self
        self.launches: list = []

    def get_current_device(self) -> Gpu:
        # Triton keeps its binaries and limits by device, so each GPU must be a device of its own.
        return self.gpu

    def get_current_stream(self, device: Gpu) -> int:
        return 0

    def get_current_target(self):
        return self.gpu.target

    def get_device_properties(self, device: Gpu) -> dict[str, int]:
        return {
            "max_shared_mem": self.gpu.shared_memory_per_block_optin,
            "multiprocessor_count": self.gpu.multi_processor_count,
            "warpSize": self.gpu.warp_size,
        }

    def get_benchmarker(self):
        return _time_once

    def load_binary(self, name: str, binary: bytes, shared: int, device: Gpu) -> tuple:
        """Returns the module, the function, the registers that are used and spilled, and the most threads."""
        assert binary, f"{name} has no binary"
        return None, None, 0, 0, self.gpu.max_threads_per_block

    def launcher_cls(self, source, metadata):
        # Triton keeps a launcher for longer than this driver is active.
        return lambda *arguments: triton.runtime.driver.active.launches.append(metadata)


def _time_once(launch, quantiles) -> list[float]:
    """Lets an autotuner build each of its configurations, and finds them all equally fast."""
    launch()
    return [1.0] * len(quantiles)
