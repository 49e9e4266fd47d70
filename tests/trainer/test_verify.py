import re
from contextlib import nullcontext

import pytest

from ftrain.core.errors import RunError
from ftrain.spec.layout import stated_mesh
from ftrain.spec.loading import load_spec
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.runs import invoke
from tests.support.sources import write_records


def verdict(file, overrides, fault=nullcontext, **options):
    spec = load_spec(file, overrides.split())
    (found,) = set(on_ranks(stated_mesh(spec).over(1).size, faults.verdict, spec, fault, **options))
    return found


@pytest.mark.parametrize(
    "overrides",
    [
        "mesh.tp=2 mesh.cp=2 model.dropout=0.2",
        "model.name=gpt2 mesh.dp=2 mesh.pp=2 sharding.zero1=true",
        "train.precision=bf16-pure lora.rank=2",
        "train.precision=fp16 optimizer.name=muon",
    ],
)
def test_the_shipped_models_pass(spec, overrides):
    assert verdict(spec, overrides) is None


def test_a_classifier_passes(spec):
    file = write_records(spec.parent / "a.jsonl", [{"text": "abc"[:n], "label": n} for n in (1, 2, 3)])
    assert verdict(spec, f"model.name=bert data.train={file}") is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.badly_gathered_weight, "difference at step 1, layer blocks.1: the activation"),
        (faults.gradient_counted_twice, "difference at step 1, layer blocks.0: the gradient of blocks.0.attn.v"),
        (faults.dropped_microbatch, "difference at step 1, layer blocks.0: the gradient of blocks.0.mlp.down"),
        (faults.stale_update, "difference at step 1, layer blocks.1: the update of blocks.1.mlp_norm"),
        (faults.overflow, "not finite at step 1, layer blocks.0: the activation"),
    ],
)
def test_a_planted_fault_is_found_at_its_layer(spec, fault, message):
    assert message in verdict(spec, "train.microbatch=4", fault, steps=1)


@pytest.mark.parametrize("tensors", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_two_runs_files_compare_by_hash_sketch_or_value(spec, tensors):
    runs = {"one": nullcontext, "again": nullcontext, "faulty": faults.gradient_counted_twice}
    for name, fault in runs.items():
        verdict(spec, "model.layers=1 model.name=gpt2", fault, save=spec.parent / name, tensors=tensors, steps=1)
    one, again, faulty = (spec.parent / name for name in runs)
    assert (one / "tensors.safetensors").exists() == tensors
    assert "to the bit" in invoke("verify", again, "--against", one, "--tolerance", 0)
    assert re.search(
        "Verified: all .* within",
        invoke(
            "verify", spec, "model.layers=1", "model.name=gpt2", "train.microbatch=3", "--steps", 1, "--against", one
        ),
    )
    with pytest.raises(RunError, match=r"gradient of blocks\.0\.attn\.v"):
        invoke("verify", faulty, "--against", one)
