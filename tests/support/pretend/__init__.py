"""A pretend GPU, which computes true values in host memory and keeps CUDA's rules.

It refuses host and device tensors in one operator, notes each wait of the host, counts memory, and has CUDA graphs
that ftrain's own `cuda/graphs.py` captures. It cannot see streams, time, NCCL, cuBLAS, cuDNN, Triton or Inductor.

torch cannot forget a device, and would choose it wherever a test asks for "auto". It therefore exists only in
processes of its own, which call `driver.install`. Importing these modules changes nothing.
"""

import inspect
from functools import wraps
from importlib import import_module

from tests.support.pretend import driver
from tests.support.ranks import in_pool


def on_pretend_gpu(test):
    """Makes a test's body run in a process that has the pretend GPU: an H100, unless its `gpu` names another."""

    @wraps(test)
    def elsewhere(**arguments):
        (result,) = in_pool(1, driver.install, _run_test, test.__module__, test.__name__, arguments)
        return result

    return elsewhere


def on_pretend_ranks(size, function, *arguments):
    """Returns what `function` returns on each of `size` ranks, which each have a pretend H100."""
    return in_pool(size, driver.install, function, *arguments)


def _run_test(module, name, arguments):
    test = inspect.unwrap(getattr(import_module(module), name))
    driver.plug_in(arguments.get("gpu", "H100"))
    return test(**arguments)
