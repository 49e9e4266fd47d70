"""The usual layouts, and random ones with awkward sizes, each a function of its seed."""

import itertools
import math
import random
from dataclasses import replace

import ftrain as ft
from tests.support.parity import Case

AXES = ("dp", "fsdp", "tp", "cp", "pp")
ZERO1, NO_SP = {"sharding": ft.Sharding(zero1=True)}, {"sharding": ft.Sharding(sequence_parallel=False)}
LAYOUTS = {
    "one process": ({}, {}),
    "accumulation": ({}, {"microbatch": 2}),
    "dp": ({"dp": 2}, {"microbatch": 1}),
    "zero1": ({"dp": 2}, ZERO1),
    "fsdp": ({"fsdp": 2}, {}),
    "fsdp, resharding": ({"fsdp": 2}, {"microbatch": 2, "sharding": ft.Sharding(reshard=True)}),
    "dp x fsdp": ({"dp": 2, "fsdp": 2}, {}),
    "zero1 x fsdp": ({"dp": 2, "fsdp": 2}, ZERO1),
    "tp": ({"tp": 2}, {}),
    "tp without sp": ({"tp": 2}, NO_SP),
    "tp past the kv heads": ({"tp": 4}, {}),
    "zero1 x tp": ({"dp": 2, "tp": 2}, ZERO1),
    "fsdp x tp without sp": ({"fsdp": 2, "tp": 2}, NO_SP),
    "dp x fsdp x tp": ({"dp": 2, "fsdp": 2, "tp": 2}, {}),
    "cp": ({"cp": 2}, {}),
    "pp": ({"pp": 2}, {}),
}


def draw(seed, ranks=(2, 3, 4, 6, 8), compile=False):
    r = random.Random(seed)
    count = r.choice(ranks)
    shapes = [sizes for sizes in itertools.product((1, 2, 3, 4), repeat=5) if math.prod(sizes) == count]
    mesh = dict(zip(AXES, r.choice(shapes), strict=True))
    schedule, chunks = r.choice([("1f1b", 1), ("gpipe", 1), ("interleaved", 2)])
    heads = r.choice({1: [1, 3, 4], 2: [2, 3, 5, 6], 3: [3, 5, 6], 4: [4, 7, 8]}[mesh["tp"]])
    family = r.choice(["llama", "gpt2"])
    settings = {
        "layers": max(1, mesh["pp"] * chunks - 2) + r.randrange(3),
        "heads": heads,
        # LayerNorm over two features is a step function, whose gradient one bit of rounding moves by 1e-3.
        "width": max(heads * r.choice([2, 6]), 4),
        "ffn": r.choice([19, 32, 43]),
        "vocab": r.choice([31, 64, 101]),
        "tie": r.random() < 0.5,
        "dropout": r.choice([0.0, 0.0, 0.3]),
    }
    if family == "llama":
        settings["kv_heads"] = r.choice([n for n in range(1, heads + 1) if heads % n == 0])
        settings |= r.choice([{}, {}, {"window": 5}, {"qkv_bias": True}, {"qk_norm": True}])
    sharding = ft.Sharding(
        zero1=r.random() < 0.5, sequence_parallel=r.random() < 0.6, reshard=r.choice([None, True, False])
    )
    options = {
        "sharding": sharding,
        "pipeline": ft.Pipeline(schedule, chunks),
        "microbatch": r.choice([None, 1, 2]),
        "remat": r.choice(["none", "selective", "full"]),
        "donate": r.random() < 0.5,
        "compile": compile,
    }
    optimizer, clip = r.choice([("sgd", 0.0), ("sgd", 0.0), ("sgd", 0.05), ("adamw", 0.05)])
    return Case(
        family,
        settings,
        mesh,
        options,
        optimizer,
        clip,
        rows=mesh["dp"] * mesh["fsdp"] * r.choice([1, 2, 3, 5]),
        length=2 * mesh["cp"] * r.choice([1, 3, 5]) + (r.randrange(2) if mesh["cp"] == 1 else 0),
        documents=r.random() < 0.3,
    )


def draw_with_experts(seed, ranks=(2, 4, 4, 6, 8, 8), **options):
    r, case = random.Random(f"experts {seed}"), draw(seed, ranks)
    # Without this, few meshes would have room for ep.
    mesh = case.mesh | {"dp": 1, "fsdp": case.mesh["dp"] * case.mesh["fsdp"]} if r.random() < 0.7 else case.mesh
    ep = r.choice([n for n in range(min(2, mesh["fsdp"]), mesh["fsdp"] + 1) if mesh["fsdp"] % n == 0] * 4 + [1])
    groups = r.choice([1, 1, 2])
    experts = ep * groups * r.choice([1, 2, 3])
    shared = {key: case.settings[key] for key in ("layers", "heads", "width", "ffn", "vocab", "tie", "dropout")}
    family, own = r.choice(
        [("llama", {"kv_heads": 1}), ("deepseek", {"q_latent": r.choice([None, 7]), "value_dim": 3})]
    )
    settings = {
        "experts": experts,
        "experts_per_token": r.randint(1, min(3, experts // groups)),
        "expert_ffn": r.choice([8, 19]),
        "shared_experts": r.choice([0, 1]),
        "dense_layers": r.choice([(), (1,)[: shared["layers"] - 1]]),
        "router": r.choice(["softmax", "sigmoid"]),
        "expert_groups": groups,
        "normalize_gates": r.random() < 0.5,
        "balance": 0.1,
        "bias_rate": r.choice([None, 0.01]),
    }
    lora = {"rank": 3, "targets": ["all"]} if r.random() < 0.2 else None
    return replace(
        case,
        family=family,
        settings=shared | own | settings,
        mesh=mesh | {"ep": ep},
        options=case.options | options,
        lora=lora,
    )


def draw_pipeline(seed, ranks=(2, 3, 4, 4, 6, 8)):
    """A pipeline that is zero-bubble, or has a head that outweighs a stage, or both."""
    r, make = random.Random(f"pipeline {seed}"), draw_with_experts if seed % 4 == 3 else draw
    case = next(each for n in itertools.count(1000 * seed) if (each := make(n, ranks)).mesh["pp"] > 1)
    is_heavy = case.mesh["tp"] == 1 and r.random() < 0.6
    pipeline = case.options["pipeline"] if is_heavy and r.random() < 0.5 else ft.Pipeline("zero-bubble")
    settings = {"layers": 2 * case.mesh["pp"] - 1 + r.randrange(2)} | (
        {"vocab": 2999, "tie": False} if is_heavy else {}
    )
    return replace(case, settings=case.settings | settings, options=case.options | {"pipeline": pipeline})
