"""The software between ftrain and a GPU: its versions, and whether Triton can build kernels with it."""

import ctypes
import os
import platform
import shutil
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from ftrain.backends.fast_kernel import NOT_NVIDIA, Capability


def c_compiler() -> str | None:
    """Returns the path of the compiler with which Triton would build its launchers, or None."""
    if "CC" in os.environ:
        return shutil.which(os.environ["CC"])
    return shutil.which("gcc") or shutil.which("clang")


def obstacle_to_triton(capability: Capability) -> str | None:
    """Returns why Triton cannot build kernels here and how to fix that, or None if it can."""
    slower = "so ftrain runs eagerly and without its Triton kernels, which is slower."
    if capability != NOT_NVIDIA and capability < (7, 0):
        return f"Triton needs a GPU of capability 7.0 or more, {slower}"
    if find_spec("triton") is None:
        return f"Triton is not installed, {slower} Install the version that this torch requires."
    if c_compiler() is None:
        return f"No C compiler was found for Triton, {slower} Install gcc, or name a compiler in CC."
    if not _has_python_headers():
        return f"Triton needs Python.h, which is missing, {slower} Install Python's headers, such as python3-dev."
    return None


def versions() -> dict[str, str | None]:
    """Returns the version of each layer that a kernel's results depend on, besides torch."""
    runtime = {"rocm": torch.version.hip} if torch.version.hip else {"cuda": torch.version.cuda}
    triton = import_module("triton").__version__ if find_spec("triton") else None
    return {"driver": _driver_version(), **runtime, "cudnn": _cudnn_version(), "triton": triton}


def _has_python_headers() -> bool:
    # Debian's own scheme points into /usr/local, and Triton passes it over too.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_path("include", scheme)]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    return any(Path(folder, "Python.h").exists() for folder in folders if folder)


def _cudnn_version() -> str | None:
    try:
        version = torch.backends.cudnn.version()
    except RuntimeError:
        # torch raises if the library that it finds is older than the one that it was built with.
        return None
    return str(version) if version else None


def _driver_version() -> str | None:
    if torch.version.hip:
        module = Path("/sys/module/amdgpu/version")
        # The driver that comes with Linux has no version of its own.
        return module.read_text().strip() if module.exists() else platform.release()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    version = ctypes.create_string_buffer(96)
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return version.value.decode() or None
