"""A backend whose matmuls go to fast kernels with planted faults, for the self-check to catch."""

import ctypes
import os
import signal
import time
from dataclasses import dataclass, replace
from itertools import cycle
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from ftrain.backends.checking import checker
from ftrain.backends.cpu import Cpu
from ftrain.backends.fast_kernel import Case, FastKernel
from ftrain.backends.operators import operator
from tests.support.parity import train


def _sound(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _wrong(a: Tensor, b: Tensor) -> Tensor:
    return 1.01 * (a @ b)


def _wrong_on_one_machine(a: Tensor, b: Tensor) -> Tensor:
    return _wrong(a, b) if os.environ.get("PLANTED_MACHINE") == "1" else a @ b


def _crashing(a: Tensor, b: Tensor) -> Tensor:
    ctypes.string_at(0)


def _raising(a: Tensor, b: Tensor) -> Tensor:
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def _hanging(a: Tensor, b: Tensor) -> Tensor:
    time.sleep(1000)


def _out_of_memory(a: Tensor, b: Tensor) -> Tensor:
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def _killed(a: Tensor, b: Tensor) -> Tensor:
    os.kill(os.getpid(), signal.SIGKILL)


def _planted(function):
    name = function.__name__.lstrip("_")
    matmul = operator(function, lambda a, b: a.new_empty(len(a), b.shape[1]), name=f"planted_{name}")

    def cases(dtype):
        yield Case(matmul, (torch.randn(5, 7, dtype=dtype), torch.randn(7, 3, dtype=dtype)))

    return FastKernel(name=name, definitions={matmul: torch.mm}, cases=cases)


@dataclass(frozen=True, kw_only=True)
class Planted(Cpu):
    self_checks: bool = True
    uses: tuple = ()
    """The names of the kernels that take turns at a graph's matmuls."""

    kernels = tuple(
        map(_planted, (_sound, _wrong, _wrong_on_one_machine, _crashing, _raising, _hanging, _out_of_memory, _killed))
    )

    def versions(self):
        return {"driver": os.environ.get("PLANTED_MACHINE")}

    def rewrite_piece(self, graph):
        operators = []
        for kernel in self.kernels:
            if kernel.name in self.uses and self.can_use(kernel):
                operators += kernel.definitions
        matmuls = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
        for node, target in zip(list(matmuls), cycle(operators)):
            node.target = target


def train_on_two_machines(case, cache):
    """Returns a rank's results, and how many children it started. Each half of the ranks has a driver of its own."""
    machine = str(2 * dist.get_rank() // dist.get_world_size())
    case = replace(case, options={"device": Planted(uses=("sound", "wrong_on_one_machine"))})
    with (
        mock.patch.dict(os.environ, PLANTED_MACHINE=machine, FTRAIN_CACHE=cache),
        mock.patch.object(checker, "run_in_child", wraps=checker.run_in_child) as run_in_child,
    ):
        results = train(case)
        _, step = case.compile()
        block = step.passes.trace(case.batch(0), train=True)[1]
    operators = {str(node.target) for node in block.forward.nodes.nodes if "planted" in str(node.target)}
    return results, run_in_child.call_count, operators
