import json

import pytest
import torch

import ftrain as ft
from ftrain.launch.environment import first_host
from ftrain.spec.loading import load_spec
from ftrain.spec.resolving import resolve
from ftrain.spec.schema import DataSpec, ModelSpec, OptimizerSpec
from tests.support.runs import ROOT, SPEC, curve, run


def test_paths_start_at_their_own_spec_and_overrides_at_the_current_folder(spec, tmp_path, monkeypatch):
    child = tmp_path / "inner [1]" / "child.toml"
    child.parent.mkdir()
    child.write_text('extends = "../spec.toml"\n[train]\nepochs = 2\n[data]\nvalid = "*.txt"')
    (child.parent / "v.txt").write_text("some text")
    monkeypatch.chdir(child.parent)
    found = load_spec(child, ["optimizer.betas=[0.8,0.9]", 'sharding.tensors.blocks.*.mlp.up=["",""]'])
    assert (found.data.train, found.out) == (str(tmp_path / "text.txt"), str(child.parent / "runs" / "child"))
    assert (found.optimizer.betas, found.sharding.tensors) == ([0.8, 0.9], {"blocks.*.mlp.up": ["", ""]})
    assert (resolve(found).steps, resolve(found).data.valid.count) == (8, 1)
    assert load_spec(spec, ["data.train=v.txt"]).data.train == str(child.parent / "v.txt")


def test_a_spec_as_windows_saves_it_is_the_same_spec(spec):
    clean = load_spec(spec)
    spec.write_bytes(("\ufeff" + SPEC.replace("\n", "\r\n")).encode())
    assert load_spec(spec) == clean


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=1", "Did you mean 'train.steps'"),
        ("train.lr=1", "Did you mean 'optimizer.lr'"),
        ("Train.steps=1", "Did you mean 'train'"),
        ("train.steps", "not key=value"),
        ("train.steps=many", "train.steps is 'many'.*integer"),
        ("train.steps=true", "integer"),
        ("train=3", "be a table"),
        ("optimizer.lr=nan", "finite"),
        ("train.precision=fp64", "'bf16'"),
        ("train={steps=1,epochs=1}", "Keep one"),
        ("model.name=lama", "Did you mean 'llama'"),
        ("model.name=gpt2 model.kv_heads=2", "Unknown Gpt2 setting 'kv_heads'"),
        ("model.name=gpt2 model.context=4", "4 positions"),
        ("optimizer.name=sgd optimizer.eps=0.1", "no setting of sgd"),
        ("optimizer.momentum=0.5", "no setting of adamw"),
        ("model.vocab=100", "token id 104"),
        ("data.train=missing.txt", "No file matches"),
        ("data.seq_len=1000", "too few"),
        ("data.valid=0.001", "too few"),
        ("data.tokenizer=./nowhere", "no folder"),
        ("model.weights=./nowhere", "no folder"),
        ("data.pack=false", "stream of text"),
        ("data.classify=true", "looks for: .*text and label"),
        ("data.columns.txet=body", "Did you mean 'text'"),
        ("data.train=[{path='builtin',wieght=2}]", "Did you mean 'weight'"),
        ("lora.targets=['nothing']", "matches no matrix"),
        ("optimizer.name=moun", "Did you mean 'muon'"),
        ("optimizer.groups.blocks.9.*.lr=1", "'blocks.9.*' matches no parameter"),
        ("mesh.pt=2", "Did you mean 'mesh."),
        ("mesh=automatic", "'auto'"),
        ("mesh.dp=5", "does not divide"),
        ("mesh.cp=3", "multiple of 6"),
        ("mesh.tp=8", "work for it"),
        ("train.batch_tokens=100", "whole number of rows"),
        ("train.device=tpu", "no 'tpu' device"),
        ("train.compile=fast", "backend"),
        ("train.trainable=['nothing']", "matches no parameter"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(spec, overrides, message):
    with pytest.raises(ft.UserError, match=message):
        resolve(load_spec(spec, overrides.split()))


def test_a_spec_that_extends_itself_is_refused(spec):
    spec.write_text('extends = "spec.toml"')
    with pytest.raises(ft.UserError, match="extends itself"):
        load_spec(spec)


CHANGES = {
    "model": {
        **{
            "name": "gpt2",
            "layers": 1,
            "width": 8,
            "heads": 2,
            "kv_heads": 2,
            "head_dim": 6,
            "ffn": 8,
            "vocab": 300,
        },
        **{
            "tie": "true",
            "dropout": 0.5,
            "norm_eps": 0.1,
            "rope_base": 2,
            "rope_scaling": "{context=4}",
            "window": 2,
        },
        **{"qkv_bias": "true", "qk_norm": "true", "embed_std": 0.5, "zero_init": "true", "experts": 4},
    },
    "data": {"train": "random", "valid": 0.3, "seq_len": 4, "shuffle": "false"},
    "optimizer": {
        **{
            "name": "sgd",
            "lr": 0.1,
            "betas": [0.5, 0.5],
            "eps": 0.1,
            "weight_decay": 0.9,
            "no_decay": [],
            "clip": 0.001,
        },
        **{"schedule": "linear", "warmup": 1, "floor": 0.5, "groups": "{head={lr=0}}"},
    },
    "train": {"overfit": "true", "batch_tokens": 48, "trainable": ["head"], "precision": "bf16"},
}


@pytest.mark.parametrize(("section", "key"), [(section, key) for section in CHANGES for key in CHANGES[section]])
def test_no_setting_is_parsed_and_ignored(spec, straight, section, key):
    assert curve(run(spec, "run", f"{section}.{key}={CHANGES[section][key]}")) != curve(straight)


WITH_EXPERTS = {
    **{"experts_per_token": 1, "expert_ffn": 8, "shared_experts": 1, "dense_layers": (0,), "router": "sigmoid"},
    **{"expert_groups": 2, "groups_per_token": 1, "normalize_gates": False, "gate_scale": 2.0, "balance": 1.0},
    **{"bias_rate": 0.1, "global_layers": (0,)},
}


@pytest.mark.parametrize("key", WITH_EXPERTS)
def test_no_setting_of_experts_or_layers_is_parsed_and_ignored(spec, key):
    def results(*more):
        keys = "model.experts=8", "model.window=2", "model.expert_groups=4", "model.groups_per_token=2", *more
        model = ft.from_spec(spec, *keys).model
        rows = torch.arange(18).view(2, 9)
        return model.params, model.apply(model.init(), {"tokens": rows[:, :-1], "targets": rows[:, 1:]})[0].item()

    plain, changed = results(), results(f"model.{key}={json.dumps(WITH_EXPERTS[key])}")
    assert plain[1] != changed[1] or ft.tree.flatten(plain[0]).keys() != ft.tree.flatten(changed[0]).keys()


def test_the_settings_above_are_all_that_there_are():
    tested_elsewhere = {
        "model": {"weights", "base", "context", "classes", "settings", *WITH_EXPERTS},
        "data": {"tokenizer", "pack", "classify", "columns", "ignore", "template", "template_arguments", "bos"},
        "optimizer": {"momentum", "delta", "settings", "cooldown"},
    }
    for section, kind in (("model", ModelSpec), ("data", DataSpec), ("optimizer", OptimizerSpec)):
        assert CHANGES[section].keys() | tested_elsewhere[section] == kind.model_fields.keys()


@pytest.mark.parametrize("name", ["tiny", "tiny_muon", "gpt2_124m", "llama_124m_muon", "llama_7b", "qwen3_30b_a3b"])
def test_shipped_specs_are_ready_to_run_on_the_builtin_text(name):
    job = resolve(load_spec(ROOT / "specs" / f"{name}.toml", ["mesh.ep=1"]))
    assert job.data.train.count > 500 and job.train_batch(0)["tokens"].shape == (
        job.pace.batch_at(0),
        job.spec.data.seq_len,
    )


@pytest.mark.parametrize(
    ("nodes", "host"), [("gpu[03-05,09],login", "gpu03"), ("a,b", "a"), ("r[1-2]n[07,09]", "r1n07")]
)
def test_the_first_of_slurms_nodes_is_found(nodes, host):
    assert first_host(nodes) == host
