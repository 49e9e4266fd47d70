"""Triton builds the kernels down to binaries that fit each GPU, with none of those GPUs here."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from benchmarks.posing.gpus import GPUS  # noqa: E402
from tests.support import building  # noqa: E402

NVIDIA = [name for name, gpu in GPUS.items() if gpu.target.backend == "cuda"]


@pytest.fixture(scope="module")
def without_interpreter(tmp_path_factory):
    """Gives a function that runs another in a new process, since Triton chooses to interpret when it is imported."""
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(os.getpid).result()
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("precision", ["auto", pytest.param("fp16", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("gpu", GPUS)
def test_ftrains_own_kernels_build_as_the_self_check_launches_them(without_interpreter, gpu, precision):
    built = without_interpreter(building.build_own_kernels, gpu, precision)
    assert built
    for kernel, launches in built.items():
        assert {target for _, target in launches} == {GPUS[gpu].target}, kernel


@pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build")
@pytest.mark.parametrize(
    ("gpu", "precision"),
    [
        *[(gpu, "auto") for gpu in NVIDIA],
        ("sm80", "fp8"),
        *[pytest.param(gpu, "fp8", marks=pytest.mark.thorough) for gpu in ("sm90", "sm100", "sm120")],
    ],
)
def test_a_steps_generated_kernels_build(without_interpreter, gpu, precision):
    assert len(without_interpreter(building.build_step, gpu, precision)) >= 10


def test_a_kernel_is_refused_only_where_it_needs_too_much_shared_memory(without_interpreter):
    without_interpreter(building.build_matmul_of_128_kib, "sm90")
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        without_interpreter(building.build_matmul_of_128_kib, "sm120")
