import itertools
import math
import random

import pytest

import ftrain as ft
from ftrain.backends import imagined_backend
from ftrain.backends.hardware import KNOWN
from ftrain.plan import stages
from ftrain.plan.plan import make_plan
from ftrain.plan.program import Gather, Reduce, program
from tests.support.parity import Case


def test_a_plan_for_thousands_of_ranks_needs_none():
    plan = make_plan(ft.models.preset("llama2-70b"), ft.Mesh(pp=4, fsdp=128, tp=8))
    assert plan.tensors["blocks.0.mlp.down"].storage == (("fsdp",), ("tp",))
    assert plan.tensors["blocks.0.mlp.down"].compute == ((), ("tp",))
    assert plan.tensors["head"].owners == (3,)


def test_rules_and_tensor_overrides_move_a_tensor():
    sharding = ft.Sharding(rules={"mlp": "", "head_dim": "fsdp"}, tensors={"embed*": ["fsdp", ""]})
    tensors = make_plan(Case().model(), ft.Mesh(fsdp=2, tp=2), sharding=sharding).tensors
    assert tensors["embed"].storage == (("fsdp",), ())
    assert tensors["blocks.0.mlp.up"].storage == ((), ("fsdp",))
    assert tensors["blocks.0.attn.q"].storage == (("tp",), ("fsdp",), ())


def test_a_large_head_gets_a_stage_with_fewer_blocks():
    plan = make_plan(ft.models.llama(layers=8, vocab=12000), ft.Mesh(pp=2))
    assert plan.stages == (range(7), range(7, 10))


@pytest.mark.parametrize("seed", range(20))
def test_the_slowest_stage_is_near_the_best_possible(seed):
    r = random.Random(seed)
    costs, count = [0, *[1] * r.randint(3, 10), r.uniform(0.1, 6)], r.randint(2, 5)
    cuts = stages.cut(costs, count)
    assert [piece for stage in cuts for piece in stage] == list(range(len(costs))) and all(cuts)
    options = (
        itertools.pairwise([0, *at, len(costs)]) for at in itertools.combinations(range(1, len(costs)), count - 1)
    )
    best = min(max(sum(costs[a:b]) for a, b in option) for option in options)
    assert max(sum(costs[s.start : s.stop]) for s in cuts) <= 1.05 * best


@pytest.mark.parametrize("mesh", [ft.Mesh(dp=2), ft.Mesh(fsdp=2), ft.Mesh(fsdp=2, pp=2)], ids=str)
def test_microbatches_repeat_no_gather_and_no_reduction(mesh):
    plan = make_plan(ft.models.preset("llama2-7b" if mesh.pp > 1 else "gpt2"), mesh)
    transfers = [each for each in program(plan, 0, 8, train=True) if isinstance(each, Gather | Reduce)]
    assert transfers and len(transfers) == len(set(transfers))


def test_a_large_model_holds_few_gathered_blocks_and_reduces_replicas_once():
    plan = make_plan(ft.models.preset("llama2-7b"), ft.Mesh(dp=2, fsdp=8))
    instructions = program(plan, 0, 4, train=True)
    changes = ({"Gather": 1, "Release": -1}.get(type(each).__name__, 0) for each in instructions)
    assert max(itertools.accumulate(changes)) <= 3
    assert sum(isinstance(each, Reduce) and each.final for each in instructions) == len(plan.buckets)


def test_every_cp_rank_has_the_same_causal_work():
    plan = make_plan(Case().model(), ft.Mesh(cp=4))
    positions = [[p for span in plan.spans(64, index) for p in span] for index in range(4)]
    assert sorted(itertools.chain(*positions)) == list(range(64))
    assert len(set(map(sum, positions))) == 1


def test_heads_that_tp_does_not_divide_are_split_unevenly():
    plan = make_plan(ft.models.preset("gpt2-xl"), ft.Mesh(tp=2))
    q = plan.tensors["blocks.0.attn.q"]
    assert [plan.mesh.box(q.shape, q.storage, plan.mesh.coordinates(rank)).sizes[0] for rank in (0, 1)] == [
        13,
        12,
    ]


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        ({"tp": 3}, {}, r"blocks.0.attn.q's 4 heads.*1, 2, 4"),
        ({"pp": 5}, {}, "4 or below"),
        ({}, {"sharding": ft.Sharding(rules={"mpl": "tp"})}, "Did you mean 'mlp'"),
        ({}, {"sharding": ft.Sharding(rules={"mlp": "pp"})}, "mesh axis"),
        ({}, {"sharding": ft.Sharding(tensors={"nothing": [""]})}, "matches no parameter"),
        ({}, {"sharding": ft.Sharding(tensors={"embed": ["tp"]})}, "for each"),
        ({"dp": 0}, {}, "positive"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(mesh, options, message):
    with pytest.raises(ft.UserError, match=message):
        make_plan(Case().model(), ft.Mesh(**mesh), **options)


def test_auto_precision_is_the_fastest_that_the_device_computes_in():
    assert make_plan(Case().model()).precision.name == "fp32"
    for name, hardware in KNOWN.items():
        plan = make_plan(Case().model(), backend=imagined_backend(hardware))
        assert plan.precision.name == ("fp16" if name == "t4" else "bf16")


@pytest.mark.parametrize(("microbatch", "expected"), [(None, (1, 6)), (4, (2, 3)), (1, (6, 1)), (99, (1, 6))])
def test_a_rank_never_holds_more_rows_than_microbatch(microbatch, expected):
    split = make_plan(Case().model(), ft.Mesh(dp=2), microbatch=microbatch).split(12)
    assert split == expected and math.prod(split) == 6
