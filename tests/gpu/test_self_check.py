"""The self-check on a real GPU: the same cases that a run and `ftrain doctor` use."""

import time

import pytest
import torch

from ftrain.backends import backend_for
from ftrain.backends.checking.checker import Checker
from ftrain.backends.checking.verdicts import Check, Status
from ftrain.backends.cuda import Cuda
from ftrain.commands.doctor import examine
from tests.support.gpu import ON_A_CARD

pytestmark = ON_A_CARD


def test_every_kernel_that_this_gpu_has_passes():
    started = time.perf_counter()
    report = examine(backend_for("cuda"))
    print(f"All checks took {time.perf_counter() - started:.1f} s.", *report["kernels"], sep="\n")
    assert report["versions"]["driver"]
    assert report["compiles"], report["obstacle_to_compiling"]
    assert not [kernel for kernel in report["kernels"] if kernel["status"] not in ("passed", "unavailable")]


def test_other_variants_pass():
    variants = {
        "flash varlen attention": [{"head_size": 8}, {"head_size": 72}, {"head_size": 256}],
        "cuDNN attention": [{"head_size": 64, "grouped": False}, {"head_size": 64, "causal": False}],
        "Triton softmax head": [{"vocab": 50257, "cap": 30.0}, {"vocab": 7, "dtype": torch.float32}],
    }
    backend = backend_for("cuda")
    checks = []
    for kernel in filter(backend.can_use, Cuda.kernels):
        for variant in variants.get(kernel.name, []):
            checks.append(Check.of(kernel.name, {"dtype": torch.float16} | kernel.typical | variant))
    verdicts = Checker(backend, None).run(checks)
    assert not {check: verdict for check, verdict in verdicts.items() if verdict.status != Status.PASSED}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("head_size", [20, 64])
def test_grouped_queries_never_hold_all_scores(dtype, head_size):
    length = 4096
    q = torch.randn(1, 8, length, head_size, device="cuda", dtype=dtype)
    for mask in (None, torch.ones(1, length, dtype=torch.bool, device="cuda")):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        backend_for("cuda").sdpa(q, q[:, :2], q[:, :2], mask, enable_gqa=True)
        assert torch.cuda.max_memory_allocated() - before < 8 * length * length
