"""Decoding from CUDA graphs, which last from one call of `ft.sample` to the next."""

import gc
from unittest import mock

import pytest
import torch

import ftrain as ft
from tests.support.parity import Case
from tests.support.pretend import on_pretend_gpu, on_pretend_ranks
from tests.support.pretend.checks import no_warnings
from tests.support.pretend.memory import allocator
from tests.support.pretend.stream import stream
from tests.support.replaying import assert_decoding_follows_a_plain_pass, sample_between_steps


@pytest.mark.parametrize(
    ("family", "donate", "calls"),
    [("llama", True, 20), ("gemma", False, 3)],
    ids=["twenty calls", "prepared weights and no donation"],
)
@on_pretend_gpu
def test_calls_between_steps_capture_once_and_follow_the_weights(family, donate, calls):
    case = Case(family, {"layers": 1}, options={"device": "auto", "donate": donate, "precision": "fp16"}, rows=2)
    with no_warnings():
        sample_between_steps(case, calls)
    assert stream.captures == 1 and stream.replays >= 2 * calls - 2, (stream.captures, stream.replays)


def _sample_and_count_captures(case):
    before = stream.captures
    sample_between_steps(case, calls=3, trains=False)
    return stream.captures - before


def test_ranks_keep_their_graphs_together():
    options = {"device": "auto", "cuda_graphs": True, "donate": True, "precision": "fp16"}
    case = Case(settings={"layers": 1}, mesh={"fsdp": 2}, options=options, rows=2)
    assert on_pretend_ranks(2, _sample_and_count_captures, case) == [1, 1]


@on_pretend_gpu
def test_replayed_decoding_has_the_log_probabilities_of_a_plain_pass():
    with no_warnings():
        assert_decoding_follows_a_plain_pass(device="auto", compile=False)
    assert stream.captures == 2 and stream.replays > 15, (stream.captures, stream.replays)


def _compiled(precision="fp16"):
    case = Case(settings={"layers": 1}, options={"device": "auto", "donate": True, "precision": precision}, rows=2)
    init, step = case.compile()
    return case, step, init()


def _sample(step, state, prompts=((1, 2),)):
    return ft.sample(step, state, prompts, max_tokens=5, temperature=0.0)


@on_pretend_gpu
def test_a_kept_decoder_serves_another_state_and_two_texts_at_once():
    _, step, state = _compiled("fp32")
    other = step.init(seed=5)
    expected = _sample(step, state)
    # In fp32 the graph reads the weights where they are. These also leave the cache full of NaN.
    for weight in ft.tree.leaves(other.params):
        weight.fill_(torch.nan)
    # The sampler would refuse such outputs, and drop its decoder.
    with mock.patch("math.isnan", return_value=False):
        _sample(step, other, [[1] * 9])
    assert _sample(step, state) == expected

    in_turns = zip(ft.generate(step, state, [1, 2], 5), ft.generate(step, state, [3], 5), strict=True)
    first, second = zip(*in_turns, strict=True)
    assert list(first) == expected[0].ids and list(second) == _sample(step, state, [[3]])[0].ids


@on_pretend_gpu
def test_a_kept_decoder_gives_way_to_training():
    case, step, state = _compiled()
    at_rest = allocator.allocated()
    prompts = [[1, 2]] * 8
    _sample(step, state, prompts)
    kept = allocator.allocated() - at_rest
    assert kept > 100_000

    # Nobody knows yet what training needs, and the decoder is a large share of what is left.
    allocator.capacity = allocator.reserved() + 10 * kept
    state = step(state, case.batch(0))
    trained = allocator.allocated()
    assert trained - at_rest < kept / 2, (at_rest, trained, kept)

    # Now that is known. With room for both it is kept, and without it is not.
    _sample(step, state, prompts)
    state = step(state, case.batch(1))
    assert allocator.allocated() - trained > kept / 2
    allocator.capacity = allocator.peak + kept // 2
    _sample(step, state, prompts)
    assert allocator.allocated() - trained < kept / 10


@on_pretend_gpu
def test_a_kept_decoder_ends_with_its_step():
    before = allocator.allocated()
    _, step, state = _compiled()
    _sample(step, state)
    del step, state
    gc.collect()
    assert allocator.allocated() - before < 100
