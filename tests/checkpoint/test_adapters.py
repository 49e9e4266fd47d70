"""LoRA runs beside PEFT, and the frozen weights under them."""

import json
import shutil

import peft
import pytest
import torch

import ftrain as ft
from ftrain.interop.exporting import export
from ftrain.spec.loading import load_spec
from ftrain.spec.resolving import resolve
from tests.support.outside import assert_same_logits, imported, load_transformers, random_transformers_model
from tests.support.runs import assert_same_run, lines, run, saved

SPEC = """
model.weights = "base"
data = {train = "random", seq_len = 8}
train = {steps = 3, batch = 4, compile = false, device = "cpu"}
optimizer = {lr = 0.05, weight_decay = 0, clip = 0, schedule = "constant", eps = 1e-4}
"""


def spec_on(folder, family):
    random_transformers_model(family).save_pretrained(folder / "base")
    (folder / "spec.toml").write_text(SPEC)
    return folder / "spec.toml"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", ["lora.rank=1", "mesh.fsdp=4"]),
        ("llama3", ["lora.rank=16", "lora.targets=['all-linear']", "mesh.fsdp=4", "train.trainable=['norm']"]),
        ("gpt2", ["lora.targets=['q','v','mlp.c_proj']"]),
        ("gpt2", ["lora.targets=['c_attn']", "lora.alpha=3"]),
        ("llama3", ["lora.targets=['q','lm_head']"]),
    ],
    ids=["rank 1", "rank 16 and a norm", "part of a fused module, and another", "a fused module", "a tied head"],
)
def test_the_trainer_peft_and_the_merged_model_agree(tmp_path, family, settings):
    out = run(spec_on(tmp_path, family), "run", *settings)
    assert not any(path.startswith(("params.embed", "params.blocks")) for path in saved(out))
    export(str(out), tmp_path / "adapter", "peft")
    export(str(out), tmp_path / "merged")
    ours = imported(out, merged=False)
    assert_same_logits(*ours, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").eval())
    assert_same_logits(*ours, load_transformers(tmp_path / "merged"))
    assert_same_logits(*imported(tmp_path / "adapter"), load_transformers(tmp_path / "merged"))
    if "norm" in settings[-1]:
        export(str(run(tmp_path / "spec.toml", "on", f"lora.weights={tmp_path}/adapter")), tmp_path / "again", "peft")
        assert_same_logits(
            *imported(tmp_path / "on"), peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again").eval()
        )
    with pytest.raises(AssertionError):
        assert_same_logits(*ours, load_transformers(tmp_path / "base"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"target_modules": ["k_proj", "o_proj"], "use_rslora": True, "layers_to_transform": [1]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_training_on_from_a_peft_adapter_gives_pefts_losses(tmp_path, family, options):
    spec = spec_on(tmp_path, family)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    theirs = peft.get_peft_model(load_transformers(tmp_path / "base"), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(*imported(tmp_path / "adapter"), theirs)
    out, job = run(spec, "run", f"lora.weights={tmp_path}/adapter"), resolve(load_spec(spec))
    optimizer = torch.optim.AdamW([p for p in theirs.parameters() if p.requires_grad], 0.05, (0.9, 0.95), 1e-4, 0)
    for number, line in enumerate(lines(out)):
        batch = job.train_batch(number)
        loss = torch.nn.functional.cross_entropy(theirs(batch["tokens"]).logits.mT, batch["targets"])
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(ft.UserError, match=r"lora\.rank differs"):
        run(spec, "other", f"model.weights={tmp_path}/adapter", "lora.rank=4")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    with pytest.raises(ft.UserError, match="use_dora"):
        imported(tmp_path / "adapter")


def test_text_is_not_fed_as_bytes_to_weights_that_bring_no_tokenizer(tmp_path):
    spec, base = spec_on(tmp_path, "llama2"), load_transformers(tmp_path / "base")
    base.resize_token_embeddings(300, mean_resizing=False)
    base.save_pretrained(tmp_path / "base")
    with pytest.raises(ft.UserError, match="bring no tokenizer"):
        run(spec, "run", "data.train=builtin")


def test_a_base_may_move_but_not_change(tmp_path):
    spec = spec_on(tmp_path, "llama2")
    straight, out = run(spec, "straight", "lora={}"), run(spec, "run", "lora={}", "train.stop_at=1")
    shutil.move(tmp_path / "base", moved := tmp_path / "moved")
    with pytest.raises(ft.UserError, match="--base"):
        export(str(out), tmp_path / "hf")
    export(str(out), tmp_path / "hf", base=str(moved))
    with pytest.raises(ft.UserError, match="not those on which"):
        run(spec, "run", "lora={}", f"model.weights={tmp_path}/hf")
    assert_same_run(run(spec, "run", "lora={}", f"model.weights={moved}"), straight)


def test_frozen_weights_outlive_the_run_that_they_came_from(tmp_path):
    spec = spec_on(tmp_path, "llama3")
    first = run(spec, "first")
    embed = saved(first)["params.embed"].float()
    out = run(spec, "run", f"model.weights={first}", "train.trainable=['head*']", "checkpoint.every=1")
    shutil.rmtree(first)
    run(spec, "run", f"model.weights={first}", "train.trainable=['head*']", "train.steps=4")
    assert [path for path in saved(out) if path.startswith("params.")] == ["params.head"]
    model, params = imported(out)
    assert torch.equal(params["embed"], embed) and 0 < (params["head"] - embed).abs().max() < 0.3
    export(str(out), tmp_path / "hf")
    assert_same_logits(model, params, load_transformers(tmp_path / "hf"))
