"""What tests on the pretend GPU watch for."""

import logging
from contextlib import contextmanager
from unittest import mock

from ftrain.runtime.step import Step
from tests.support.pretend.stream import stream


@contextmanager
def no_waits_in_warm_steps(allowed=()):
    """Fails if the host waits for the GPU in any training step but the first, outside the `allowed` modules."""
    real = Step.__call__

    def checked(step, state, batch):
        before = len(stream.waits)
        following = real(step, state, batch)
        waits = [wait for wait in stream.waits[before:] if not any(module in wait for module in allowed)]
        assert following.step == 1 or not waits, f"The host waits in step {following.step}: {waits}"
        return following

    with mock.patch.object(Step, "__call__", checked):
        yield


@contextmanager
def logged_warnings():
    """Yields a list that gets ftrain's warnings, such as that of a failed capture."""
    messages = []
    with mock.patch.object(logging.getLogger("ftrain"), "warning", messages.append):
        yield messages


@contextmanager
def no_warnings():
    with logged_warnings() as messages:
        yield
    assert not messages, messages
