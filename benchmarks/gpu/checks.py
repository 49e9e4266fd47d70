"""The GPU tests, each in a process of its own, so that one bad access fails one test."""

import subprocess
import sys
from fnmatch import fnmatch

import torch

_USUAL_GIB = 2
_LARGE_GIB = {"*ranks*": 6, "*llama_7b*": 77, "*is_charged*": 77, "*_124m*": 26, "*qwen3_30b*": 22}
# The kernels come first, since all else rests on them. The whole 7B model needs the GPU to itself.
_ORDER = ("*self_check.py*", "*test_steps.py*", "*")
_LAST = "*llama_7b*"


def names():
    if not torch.cuda.is_available():
        sys.exit("The GPU tests need a GPU, and torch finds none.")
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-m", "gpu", "tests/gpu", "tests/backends"]
    listed = subprocess.run(command, capture_output=True, text=True)
    if listed.returncode:
        sys.exit(listed.stdout + listed.stderr)
    tests = [line for line in listed.stdout.splitlines() if "::" in line]
    return sorted(tests, key=_rank)


def _rank(name):
    if fnmatch(name, _LAST):
        return len(_ORDER)
    return [fnmatch(name, glob) for glob in _ORDER].index(True)


async def run(gpu, name):
    """Returns "passed", or None if the test fails or is skipped."""
    gib = _USUAL_GIB
    for glob, needed in _LARGE_GIB.items():
        if fnmatch(name, glob):
            gib = needed
    async with gpu.process(name, gib, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", name) as child:
        await child.wait()
    if child.returncode == 0 and b" passed" in gpu.log(name).read_bytes():
        return "passed"
    return None


def summarize(results):
    """Each result has been printed as it arrived."""
