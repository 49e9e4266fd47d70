"""Each of the GPU's fast kernels passes its own check on CPU tensors, and that check would notice a fault."""

from dataclasses import replace

import pytest
import torch
from torch.utils import _pytree as pytree

from ftrain.backends.checking.comparing import compare
from ftrain.backends.cuda import Cuda
from tests.support.gpu import INTERPRETS, GpuOnCpu
from tests.support.parity import Case, assert_close_updates

each_kernel = pytest.mark.parametrize("kernel", Cuda.kernels, ids=lambda kernel: kernel.name)


def typical_variant(kernel):
    return {"dtype": torch.bfloat16} | kernel.typical


@each_kernel
def test_a_kernel_passes_its_check(kernel):
    if kernel.needs_triton and not INTERPRETS:
        pytest.skip("needs Triton's interpreter")
    assert compare(kernel, typical_variant(kernel), "cpu").severity <= 1


def test_a_run_that_is_refused_every_fast_kernel_has_the_right_updates():
    backend = GpuOnCpu(refused=frozenset(kernel.name for kernel in Cuda.kernels))
    options = {"device": backend, "precision": "fp16", "microbatch": 4}
    assert_close_updates(Case(settings={"layers": 1}, options=options, documents=True, steps=2))


class Spoiled:
    """A plain definition, of whose results and changed arguments the one at `index` has a row that is 20% off."""

    def __init__(self, plain, index):
        self.plain = plain
        self.index = index
        self.outputs = 0

    def __call__(self, *arguments):
        operands = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        originals = [x.clone() for x in operands]
        results = self.plain(*arguments)
        outputs = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]
        for operand, original in zip(operands, originals, strict=True):
            if not torch.equal(operand.float().nan_to_num(), original.float().nan_to_num()):
                outputs.append(operand)
        self.outputs = len(outputs)
        output = torch.atleast_2d(outputs[self.index])
        norms = output.float().norm(dim=-1)
        row = torch.unravel_index(norms.argmax(), norms.shape)
        output[row] = (0.8 * output[row].float()).to(output.dtype)
        return results


@each_kernel
def test_a_check_fails_if_one_row_of_any_result_or_gradient_is_off(kernel):
    torch.manual_seed(0)
    for case in kernel.cases(**typical_variant(kernel)):
        plain = case.plain or kernel.definitions[case.function]
        spoiled = Spoiled(plain, 0)
        while spoiled.index < max(1, spoiled.outputs):
            cases = [replace(case, function=spoiled, plain=plain)]
            assert compare(replace(kernel, cases=cases.copy), {}, "cpu").severity > 2, (case.function, spoiled.index)
            spoiled.index += 1
