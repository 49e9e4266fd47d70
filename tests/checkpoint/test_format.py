import errno
import json
import os
import shutil
import threading
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ftrain as ft
from ftrain.checkpoint import saving
from ftrain.checkpoint.loading import state_tensors
from ftrain.checkpoint.snapshot import slabs
from ftrain.checkpoint.storage import locate
from ftrain.core.errors import RunError
from ftrain.interop.exporting import export
from tests.support import on_each_rank
from tests.support.parity import Case
from tests.support.ranks import on_ranks
from tests.support.runs import checkpoints, curve, run, saved

ADAM = {"optimizer": "adamw", "settings": {"tie": True}}


@pytest.fixture(scope="module")
def state():
    return on_each_rank.trained(Case(**ADAM))


def assert_same(found, expected):
    torch.testing.assert_close(ft.tree.flatten(found), ft.tree.flatten(expected), rtol=0, atol=0)


def test_a_state_comes_back_whole_and_leaves_like_alone(state, tmp_path):
    ft.save(state, tmp_path / "c")
    like = Case(**ADAM).compile()[0](seed=5)
    before = like.params["embed"].clone()
    assert_same(ft.load(tmp_path / "c", like=like), state)
    assert torch.equal(like.params["embed"], before)


def test_shards_are_plain_safetensors(state, tmp_path):
    ft.save(state, tmp_path)
    (shard,) = tmp_path.glob("*.safetensors")
    assert_same(load_file(shard), state_tensors(state))
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 1


def test_any_mesh_reloads_any_other_to_the_bit_and_writes_each_replica_once(tmp_path):
    zero1 = {"sharding": ft.Sharding(zero1=True)}
    on_ranks(
        8,
        on_each_rank.save_trained,
        Case(mesh={"dp": 2, "tp": 2, "pp": 2}, options=zero1, **ADAM),
        tmp_path / "0",
    )
    meshes = [{"fsdp": 3}, {"fsdp": 2, "cp": 2}, {}]
    for number, case in enumerate(Case(mesh=mesh, **ADAM) for mesh in meshes):
        on_ranks(case.ranks, on_each_rank.load_and_save, case, tmp_path / str(number), tmp_path / str(number + 1))
    expected = saved(tmp_path / "0")
    for folder in tmp_path.iterdir():
        assert_same(saved(folder), expected)
        written = sum(x.numel() for shard in folder.glob("*.safetensors") for x in load_file(shard).values())
        assert written == sum(x.numel() for x in expected.values())


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["*.safetensors", "manifest.json"])
@pytest.mark.parametrize(
    "harm",
    [
        os.remove,
        lambda p: os.truncate(p, p.stat().st_size - 1),
        lambda p: flip(p, 30),
        lambda p: flip(p, -2000),
    ],
    ids=["deleted", "truncated", "flipped near the start", "flipped near the end"],
)
def test_damage_is_never_loaded(state, tmp_path, pattern, harm):
    ft.save(state, tmp_path)
    harm(next(tmp_path.glob(pattern)))
    with pytest.raises(ft.UserError, match="is damaged"):
        ft.load(tmp_path, like=state)


def test_a_later_format_and_another_model_are_named_as_such(state, tmp_path, monkeypatch):
    ft.save(state, tmp_path / "other")
    with pytest.raises(ft.UserError, match=r"shape \[42, 32\] at params.blocks.0.mlp.gate"):
        ft.load(tmp_path / "other", like=Case(optimizer="adamw", settings={"tie": True, "ffn": 8}).compile()[0]())
    with monkeypatch.context() as later:
        later.setattr("ftrain.checkpoint.manifest.FORMAT_VERSION", 2)
        ft.save(state, tmp_path / "later")
    with pytest.raises(ft.UserError, match="Upgrade ftrain"):
        ft.load(tmp_path / "later", like=state)


def test_saving_again_replaces_the_checkpoint_unless_the_disk_is_full(state, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    other = on_each_rank.trained(Case(steps=1, **ADAM))
    ft.save(other, tmp_path)
    ft.save(state, tmp_path)
    files = sorted(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        ft.save(other, tmp_path)
    assert sorted(tmp_path.iterdir()) == files and len(files) == 2
    assert_same(ft.load(tmp_path, like=state), state)


def test_a_background_save_on_a_slow_disk_holds_its_own_step(tmp_path, monkeypatch):
    case, disk, write = Case(options={"donate": True}, **ADAM), threading.Event(), saving._write_file
    init, step = case.compile()
    state = step(init(), case.batch(0))
    ft.save(state, tmp_path / "foreground")
    monkeypatch.setattr(saving, "_write_file", lambda *args: disk.wait() and write(*args))
    saver = saving.Saver()
    saver.save(state, locate(tmp_path / "background"), background=True)
    step(state, case.batch(1))
    disk.set()
    saver.wait()
    assert_same(saved(tmp_path / "background"), saved(tmp_path / "foreground"))


def test_a_run_stored_by_the_first_release_resumes_and_ends_as_it_did(tmp_path):
    stored = Path(__file__).with_name("version_1")
    shutil.copytree(stored / "stored", tmp_path / "run")
    out = run(stored / "spec.toml", str(tmp_path / "run"))
    np.testing.assert_allclose(curve(out), curve(stored / "stored"), atol=1e-5)
    assert checkpoints(out) == ["step-00000002", "step-00000004"]
    assert export(str(out / "checkpoints/step-00000002"), tmp_path / "hf") == 2


def test_a_scalar_parameter_comes_back_under_pp(tmp_path):
    ((saved, loaded), other) = on_ranks(2, on_each_rank.scalar_saved_and_loaded, tmp_path)
    assert saved == loaded != 1 and other == [saved, loaded]


def test_buffers_for_a_snapshot_are_powers_of_two_with_little_to_spare():
    sizes = [4 * param.numel // 8 for param in ft.tree.leaves(ft.models.named("llama2-7b").build().params)] * 3
    packed = slabs(sizes)
    assert sorted(number for _, members in packed for number, _ in members) == list(range(len(sizes)))
    for size, members in packed:
        assert size.bit_count() == 1
        assert all(start + sizes[n] <= end for (n, start), (_, end) in pairwise([*members, (None, size)]))
    assert sum(size for size, _ in packed) < 1.02 * sum(sizes)
