"""Saving, loading and export, small and large, beside torch, transformers and plain file access; and their memory."""

import argparse
import os
import shutil
import tempfile
import time
import warnings
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp

import ftrain as ft
from benchmarks.isolated import isolated, resident_growth
from benchmarks.turns import median_seconds
from ftrain.checkpoint.loading import load_into, state_tensors
from ftrain.checkpoint.reading import fill
from ftrain.checkpoint.saving import Saver
from ftrain.checkpoint.storage import locate
from ftrain.interop.exporting import export
from ftrain.interop.importing import open_weights
from ftrain.interop.pretrained import describe


def uncache(folder):
    for file in folder.iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_write(tensors, folder):
    folder.mkdir()
    with (folder / "all").open("wb", buffering=0) as file:
        for x in tensors:
            file.write(x.numpy().data)
        os.fsync(file.fileno())


def plain_read(tensors, folder):
    with (folder / "all").open("rb", buffering=0) as file:
        for x in tensors:
            file.readinto(x.numpy().data)


def speed(scratch, side, rounds):
    state = ft.State({str(n): torch.rand(side, side) for n in range(128)}, {}, 1, {}, 0)
    tensors, saver, seconds = state_tensors(state), Saver(), defaultdict(list)
    plain, ours, theirs = (scratch / name for name in ("plain", "ours", "theirs"))

    def timed(name, work, *args, **options):
        started = time.perf_counter()
        result = work(*args, **options)
        seconds[name].append(time.perf_counter() - started)
        return result

    for _ in range(rounds):
        timed("plain synced write", plain_write, tensors.values(), plain)
        uncache(plain)
        timed("plain uncached read", plain_read, tensors.values(), plain)
        shutil.rmtree(plain)
        timed(
            "whole save, in the background",
            lambda: (timed("pause", saver.save, state, locate(ours), background=True), saver.wait()),
        )
        uncache(ours)
        timed("load, uncached", load_into, locate(ours), state)
        shutil.rmtree(ours)
        with warnings.catch_warnings(action="ignore"):
            timed("async_save's pause", dcp.async_save, tensors, checkpoint_id=theirs, no_dist=True).result()
            uncache(theirs)
            timed("torch's load, uncached", dcp.load, tensors, checkpoint_id=theirs, no_dist=True)
            shutil.rmtree(theirs)
            timed("torch's save", dcp.save, tensors, checkpoint_id=theirs, no_dist=True)
        shutil.rmtree(theirs)
    for name, each in seconds.items():
        print(f"{side**2 / 2048:.0f} MiB, {name}: median {median(each):.3f} s, {min(each):.3f} to {max(each):.3f}")


def model(layers=16, width=1024):
    return ft.models.llama(layers=layers, width=width, heads=16, vocab=32000)


def write_run(folder, *sizes):
    init, _ = ft.compile(model(*sizes), ft.optim.sgd(0.1), compile=False)
    Saver().save(init(), locate(folder), {"model": describe(model(*sizes).config), "tokenizer": None, "hints": {}})


def export_speed(scratch, sizes, rounds):
    """The peers read weights and write them again, as a conversion does."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        run, source, targets = Path(folder, "run"), Path(folder, "hf"), (Path(folder, str(n)) for n in count())
        write_run(run, *sizes)
        export(str(run), source)
        contenders = {
            "export": lambda: export(str(run), next(targets)),
            "transformers": lambda: AutoModelForCausalLM.from_pretrained(source).save_pretrained(next(targets)),
            "a plain copy": lambda: shutil.copytree(source, next(targets)),
        }
        size = (source / "model.safetensors").stat().st_size / 2**20
        for name, seconds in median_seconds(contenders, rounds).items():
            print(f"{size:.0f} MiB, {name}: {seconds:.3f} s")


def exporting(scratch):
    return resident_growth(lambda: export(str(scratch / "run"), scratch / "hf"))


def importing(scratch):
    _, step = ft.compile(model(), ft.optim.sgd(0.1), mesh=ft.mesh(fsdp=2), compile=False)
    return resident_growth(
        lambda: fill(ft.tree.flatten(step.parameters.blank()), open_weights(str(scratch / "hf")).tensors())
    )


def memory(scratch):
    sizes = [4 * param.numel / 2**20 for param in ft.tree.leaves(model().params)]
    isolated(write_run, scratch / "run")
    bound = sum(sizes) / 2 + 2 * max(sizes)
    print(f"A model of {sum(sizes):.0f} MiB; half of it and two of its largest tensor: {bound:.0f} MiB")
    print(f"export: {isolated(exporting, scratch)[0]:.0f} MiB")
    print(f"import on fsdp 2: {max(isolated(importing, scratch, ranks=2)):.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for side, sizes in ((256, (4, 128)), (2048, ())):
            speed(Path(folder), side, options.rounds)
            export_speed(Path(folder), sizes, min(options.rounds, 3))
        memory(Path(folder))
