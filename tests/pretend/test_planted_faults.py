"""Each kind of fault that the pretend GPU is there to find, planted in ftrain's runtime."""

from unittest import mock

import pytest

from ftrain.runtime.executor import Executor
from ftrain.runtime.replay import Replayer
from ftrain.runtime.world import World
from tests.support.parity import Case, assert_close_updates
from tests.support.pretend import on_pretend_gpu
from tests.support.pretend.checks import no_waits_in_warm_steps, no_warnings
from tests.support.pretend.driver import PRETEND, PretendCuda
from tests.support.pretend.stream import stream


def train_and_check():
    options = {"device": PRETEND, "cuda_graphs": True, "donate": True, "precision": "fp16"}
    with no_warnings(), no_waits_in_warm_steps():
        assert_close_updates(Case(settings={"layers": 1}, options=options, rows=2, steps=4, mask=lambda x: x))


@on_pretend_gpu
def test_a_batch_that_is_left_on_the_host_fails():
    real = World.uploaded

    def downloaded(world, tensors):
        if not isinstance(tensors, dict):
            return real(world, tensors)
        return tensors | {"batch": [x.cpu() for x in tensors["batch"]]}

    with mock.patch.object(World, "uploaded", downloaded), pytest.raises(RuntimeError, match="same device"):
        train_and_check()


@on_pretend_gpu
def test_reading_a_value_in_a_warm_step_fails():
    real = Executor._own_totals

    def reading(executor):
        totals = real(executor)
        totals[0].item()
        return totals

    with mock.patch.object(Executor, "_own_totals", reading), pytest.raises(AssertionError, match="waits in step 2"):
        train_and_check()


@on_pretend_gpu
def test_an_upload_from_unpinned_memory_in_a_warm_step_fails():
    with mock.patch.object(PretendCuda, "pinned", lambda _, x: x), pytest.raises(AssertionError, match="an upload"):
        train_and_check()


@on_pretend_gpu
def test_a_graph_whose_input_buffers_are_freed_fails():
    real = Replayer._fixed

    def forgetful(replayer, track, feed, counts):
        track.buffers = None
        return real(replayer, track, feed, counts)

    with mock.patch.object(Replayer, "_fixed", forgetful), pytest.raises(RuntimeError, match="has been freed"):
        train_and_check()
    assert stream.replays == 1, "The first replay still has its buffers."
