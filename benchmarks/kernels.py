"""Compiles every graph of a step for the H100, with no GPU, and counts its launches and the bytes that it moves.

The step is the real one, on tensors without memory. Bytes are those of every tensor that a kernel reads or writes,
other than attention or a matmul, though the result of a thin matmul counts. A matmul that adds to a gradient's fp32
total also reads and writes that, which has a column of its own. The peer is benchmarks.gpu.plain, compiled whole,
with fused AdamW.
"""

import argparse
import logging
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import ftrain as ft
from benchmarks.gpu import plain
from benchmarks.gpu.jobs import JOBS, SHIPPED
from benchmarks.posing import inductor
from benchmarks.posing.driver import building_launches
from benchmarks.posing.gpus import H100
from ftrain.backends.cuda import Cuda
from ftrain.backends.cuda.kernels.softmax import LONGEST_BLOCK
from ftrain.runtime.graph_cache import GraphCache

aten = torch.ops.aten

_FREE = re.compile(r"empty|unsafe_view|lift_fresh")
_MATMUL = re.compile(r"mm\b|mm_|matmul")
# A matmul with no more than this inner size, such as LoRA's B, takes as long as its result takes to write.
_THIN = 64


def _triton_operators():
    operators = set()
    for kernel in Cuda.kernels:
        if kernel.needs_triton:
            operators.update(kernel.definitions)
    return operators


def kernels_in(name):
    if "attention" in name and "backward" in name:
        return 3
    # Padding is a fill and a copy.
    return 2 if "pad" in name else 1


@dataclass(frozen=True, kw_only=True)
class WithoutMemory(Cuda):
    device: str = "meta"

    def take_device(self, local_rank):
        return torch.device("meta")

    def pinned(self, x):
        return x


class Tally(TorchDispatchMode):
    """Counts the operators that run, and takes a compiled graph's kernels from Inductor's code."""

    def __init__(self, builds):
        super().__init__()
        self.builds = builds
        self._triton_operators = _triton_operators()
        self._generated = {}
        self._is_compiled = False
        self.reset()

    def reset(self):
        self.launches = Counter()
        self.moved = 0
        self.accumulated = 0

    def count(self, name, moved=0):
        self.launches[re.sub(r"^triton_(poi|red|per|for|unk).*", r"triton_\1", name)] += kernels_in(name)
        self.moved += moved

    def add(self, generated):
        for name in generated.launches:
            self.count(name)
        self.moved += generated.moved

    def compiled(self, module, options=None):
        generated = inductor.generate(module, _stays_on_host, options)
        if self.builds:
            inductor.build(generated)
        return generated

    def run(self, runner, graph, environment, options=None):
        if graph.signature not in self._generated:
            with _disable_current_modes():
                self._generated[graph.signature] = self.compiled(graph.module, options)
        self.add(self._generated[graph.signature])
        with mock.patch.object(self, "_is_compiled", True):
            return runner.eagerly(graph, environment)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in self._triton_operators:
            if self.builds:
                with building_launches(H100):
                    _call_implementation(func, args, kwargs)
            results = func(*args, **kwargs)
            self._count_call(func, args, _tensors(args, results))
            return results
        if func.namespace == "ftrain":
            with mock.patch.object(self, "_is_compiled", False), self:
                return _call_implementation(func, args, kwargs)
        results = kwargs["out"] if "out" in kwargs else func(*args, **kwargs)
        tensors = _tensors(args, kwargs, results)
        is_view = func.is_view and torch._C._is_alias_of(pytree.tree_leaves(results)[0], args[0])
        if not self._is_compiled and tensors and not is_view and not _FREE.search(str(func)):
            self._count_call(func, args, tensors)
        return results

    def _count_call(self, func, args, tensors):
        name = str(func)
        self.count(name, _bytes_outside_matmuls(name, args, tensors))
        if _MATMUL.search(name) and "add" in name and args[0].dtype == torch.float32:
            self.accumulated += 2 * args[0].nbytes


def _stays_on_host(placeholder):
    return placeholder.name.startswith(("counts", "is_first"))


def _call_implementation(operator, args, kwargs):
    """Runs one of our operators' own code, where tensors without memory would get only its results' shapes."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def _tensors(*values):
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_meta]


def _bytes_outside_matmuls(name, args, tensors):
    if "attention" in name:
        return 0
    if _MATMUL.search(name):
        is_thin = name.startswith(("aten.mm", "aten.matmul")) and args[0].shape[-1] <= _THIN
        return tensors[-1].nbytes if is_thin else 0
    if "softmax_rows" in name:
        logits, _, _, _, finds, scales, *_ = args
        if scales is None:
            return logits.nbytes
        # A row that does not fit in registers is read for its sums, and again for its gradient.
        return logits.nbytes * (3 if finds and logits.shape[1] > LONGEST_BLOCK else 2)
    if "index" in name:
        # It touches only as much of the larger tensor as the smaller one holds.
        return 3 * min(x.nbytes for x in tensors if x.is_floating_point() or x is tensors[-1])
    return sum(x.nbytes for x in {id(x): x for x in tensors}.values())


def _cudnn_attention(q, k, v, attn_mask=None, is_causal=False, enable_gqa=False):
    """What torch chooses on the GPU."""
    return aten._scaled_dot_product_cudnn_attention(q, k, v, attn_mask, True, 0.0, is_causal)[0]


def ours(job, builds):
    tally = Tally(builds)
    options = job.options | {"device": WithoutMemory(), "cuda_graphs": False, "donate": True}
    init, step = ft.compile(job.model(), job.optimizer(), **options)
    state, batch = init(), job.batch(0)
    with (
        mock.patch.object(GraphCache, "__call__", lambda *call: tally.run(*call)),
        mock.patch("ftrain.runtime.forward_backward.check_splittable"),
    ):
        step.evaluate(state, batch)
        state = step(state, batch)
        tally.reset()
        with tally:
            step(state, batch)
    return tally


def peer(job):
    """Clipping reads the gradients and rescales them; AdamW reads four tensors and writes three."""
    tally = Tally(False)

    def note(module, examples):
        with _disable_current_modes():
            tally.add(tally.compiled(module))
        return module

    def backend(module, examples):
        partition, table = min_cut_rematerialization_partition, select_decomp_table()
        return aot_module_simplified(module, examples, note, note, partition_fn=partition, decompositions=table)

    with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cpu", torch.bfloat16):
        model, ids = plain.Model(job), torch.zeros(job.rows, job.length, dtype=torch.int64)
        torch.compile(model, backend=backend, fullgraph=True)(ids, ids.clone()).backward()
    tally.moved += (1 + 2 + 7) * sum(x.nbytes for x in model.parameters())
    return tally


def main():
    every = {name: job for name, job in JOBS.items() if job.task == "train"} | SHIPPED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(every), help=f"of: {', '.join(every)}")
    parser.add_argument("--list", action="store_true", help="show the launches by kind")
    parser.add_argument("--source-only", action="store_true", help="stop at Triton's source, which is quicker")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.nn.functional.scaled_dot_product_attention = _cudnn_attention
    print("| Job | Launches | GB outside matmuls and attention | GB of fp32 totals in matmuls |\n|---|---|---|---|")
    for name in options.jobs:
        found = {name: ours(every[name], not options.source_only)}
        if name == "gpt2":
            found["gpt2, the peer without its optimizer's launches"] = peer(every[name])
        for title, tally in found.items():
            gigabytes = f"{tally.moved / 1e9:,.2f} | {tally.accumulated / 1e9:,.2f}"
            print(f"| {title} | {tally.launches.total():,} | {gigabytes} |", flush=True)
            for kind, count in tally.launches.most_common() if options.list else ():
                print(f"{count:8} {kind}")


if __name__ == "__main__":
    main()
