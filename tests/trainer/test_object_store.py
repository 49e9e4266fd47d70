"""Against a real S3 server, which the test starts on the loopback."""

import time
from unittest import mock

import fsspec
import pytest
import s3fs
import torch
from botocore.exceptions import EndpointConnectionError
from moto.server import ThreadedMotoServer

import ftrain as ft
from ftrain.checkpoint.storage import locate
from ftrain.files import locks
from ftrain.interop.exporting import export
from ftrain.trainer import lock
from tests.support.runs import assert_same_run, checkpoints, command, run


@pytest.fixture(scope="module", autouse=True)
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        fsspec.filesystem("s3").mkdir("bucket")
        yield
    server.stop()


def test_save_retention_damage_resume_and_export(spec, straight, tmp_path):
    settings = "checkpoint.every=1", "checkpoint.keep=2"
    out = run(spec, "s3://bucket/run", *settings, "train.stop_at=4")
    assert checkpoints(out) == ["step-00000003", "step-00000004"]
    next((out / "checkpoints" / "step-00000004").glob("*.safetensors")).write_bytes(b"cut short")
    assert_same_run(run(spec, "s3://bucket/run", *settings), straight)
    assert checkpoints(out) == ["step-00000004.damaged", "step-00000005", "step-00000006"]
    assert export("s3://bucket/run", tmp_path / "hf") == 6


def test_ranks_resume_from_a_store(spec, straight):
    out = run(spec, "s3://bucket/sharded", "train.stop_at=3")
    done = command("run", spec, "out=s3://bucket/sharded", "mesh.fsdp=2")
    assert done.returncode == 0, done.stderr
    assert_same_run(out, straight, tolerance=2e-4)


def test_a_live_runs_lease_is_respected_and_a_dead_ones_is_not(monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.2)
    folder = locate("s3://bucket/leased")
    (folder / ".lock").write_text("a killed run")
    with lock.hold(folder), pytest.raises(ft.UserError, match="Another run"), lock.hold(folder):
        pass
    assert not (folder / ".lock").exists()


def test_a_lease_outlives_an_outage(monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    with lock.hold(folder := locate("s3://bucket/outage")) as held:
        with mock.patch.object(locks.Lease, "_read", side_effect=EndpointConnectionError(endpoint_url="s3")) as read:
            while read.call_count < 2:
                time.sleep(0.02)
        with pytest.raises(ft.UserError, match="Another run"), lock.hold(folder):
            pass
        held.check()


def test_a_load_fetches_little_more_than_it_needs():
    state = ft.State({str(n): torch.randn(64, 1024) for n in range(16)}, {}, 1, {}, 0)
    ft.save(state, "s3://bucket/exact")
    fetched, fetch = [], s3fs.core._fetch_range
    with mock.patch.object(s3fs.core, "_fetch_range", lambda *a, **k: fetched.append(fetch(*a, **k)) or fetched[-1]):
        torch.testing.assert_close(ft.load("s3://bucket/exact", like=state).params, state.params, rtol=0, atol=0)
    assert 1 <= sum(map(len, fetched)) / (4 << 20) < 1.2
