"""What a model may do beyond returning a loss, on any layout."""

import doctest
import runpy
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import ftrain as ft
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import TraceContext
from ftrain.compiler.pieces import trace_pieces
from ftrain.core.nodes import value
from ftrain.costs.ledger import piece_costs
from ftrain.plan.plan import make_plan
from tests.support import contract, library
from tests.support.gpu import GpuOnCpu
from tests.support.kernels import attention_by_definition
from tests.support.outside import our_logits, random_transformers_model
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT

NANOCHAT = runpy.run_path(str(ROOT / "examples/nanochat.py"))


@pytest.mark.parametrize(
    ("settings", "mesh", "options", "in_halves"),
    [
        (["z"], {}, {"microbatch": 2, "donate": True}, False),
        (["z"], {"tp": 2, "cp": 2}, {}, True),
        (["squared"], {"fsdp": 2, "pp": 2}, {"remat": "full"}, False),
        (["squared", ["blocks.[01]*"]], {"tp": 2}, {"device": GpuOnCpu(has_triton=False)}, False),
    ],
    ids=range(4),
)
def test_added_losses_sums_and_update_rules_equal_plain_autograd(settings, mesh, options, in_halves):
    params, metrics = contract.by_autograd(*settings)
    found = on_ranks(ft.Mesh(**mesh).size, contract.by_step, settings, mesh, options, in_halves)[-1]
    assert {"peak/blocks.2", "size", "features"} <= metrics.keys() and np.abs(params["blocks.1.mean"]).max() > 0.01
    for expected, own in ((params, found[0]), (metrics, found[1])):
        for path in expected:
            np.testing.assert_allclose(own[path], expected[path], rtol=1e-4, atol=2e-5, err_msg=path)
    model, batch = contract.model(), contract.batch(0)
    hidden = model.apply(params := model.init(), batch, stop=4)["x"]
    np.testing.assert_allclose(found[2]["logits"], 3 * torch.tanh(hidden @ params["head"].T / 2), atol=1e-4)
    assert (found[2]["row"] == batch["style"].numpy()).all() and not any("statistics" in name for name in found[1])


def test_attention_with_a_scale_and_a_cap_equals_its_definition():
    q, k, v = torch.randn(3, 2, 9, 4, 8, generator=torch.Generator().manual_seed(0))
    for options in (
        ft.nn.AttentionOptions(scale=2.0, cap=1.5, window=4),
        ft.nn.AttentionOptions(cap=1.0, causal=False),
    ):
        expected = attention_by_definition(q, k[:, :, :2], v[:, :, :2], [range(9)], options)
        torch.testing.assert_close(ft.nn.attention(q, k[:, :, :2], v[:, :, :2], options), expected)


@pytest.mark.parametrize(
    ("objective", "trainable", "products"), [("z", ["*"], 3), ("squared", ["*"], 4), ("squared", ["embed"], 2)]
)
def test_the_head_takes_no_more_products_than_it_must(objective, trainable, products):
    batch = ft.tree.map(lambda x: Value(x.shape, x.shape, x.dtype), contract.batch(0))
    plan = make_plan(contract.model(objective, trainable))
    pieces = trace_pieces(plan, TraceContext(), batch, 1, train=True)
    assert piece_costs(plan, pieces, {}, fused=True)[-1].backward.flops == products * 2 * 32 * 8 * 21
    assert pieces[1] is pieces[3] is not pieces[2] or trainable != ["*"]


def test_the_nanochat_example_trains_resumes_and_generates_on_fsdp_tp_and_pp(tmp_path):
    *losses, ids = library.example_losses("nanochat", {}, 12, tmp_path / "alone")
    assert losses[-1] < losses[0] / 2 and ids == list(range(6, 14))
    *sharded, own_ids = on_ranks(8, library.example_losses, "nanochat", {"fsdp": 2, "tp": 2, "pp": 2}, 12, tmp_path)[0]
    assert sharded == pytest.approx(losses, abs=1e-3) and own_ids == ids
    assert len((ROOT / "examples/nanochat.py").read_text().splitlines()) < 100


def test_a_capped_head_with_a_z_loss_never_holds_all_logits():
    ids = Value((8, 1024), (8, 1024), torch.int64)
    plan = make_plan(NANOCHAT["nanochat"](vocab=50_000, layers=1))
    head = trace_pieces(plan, TraceContext(compiled=True), {"tokens": ids, "targets": ids}, 1, train=True)[-1]
    assert piece_costs(plan, [head], {}, fused=True)[0].backward.peak < 8 * 1024 * 50_000 * 4 / 10
    assert max(x.numel() for node in head.backward.nodes.nodes if torch.is_tensor(x := value(node))) == 50_000 * 64


def test_a_model_that_mixes_positions_by_itself_still_generates_rightly():
    model, texts = contract.rereading_model(), [[1, 5, 2], [9]]
    init, step = ft.compile(model, compile=False, device="cpu")
    found, params = ft.sample(step, init(), texts, 6, 0.0), model.init()
    for text, completion in zip(texts, found, strict=True):
        for _ in range(6):
            hidden = model.apply(params, {"tokens": torch.tensor([text])}, stop=2)
            text.append(int((hidden[0, -1] @ params["head"].T).argmax()))
        assert completion.ids == text[-6:]


def test_another_objective_replaces_a_models_own_loss_also_under_lora():
    def total(outputs, batch):
        return ft.objectives.score(outputs, batch["tokens"]).log_probs.sum(), 1

    base, tokens = ft.models.llama(layers=1, width=16, vocab=16), torch.arange(8)[None]
    adapted = replace(ft.models.lora(base, targets=["head", "q"]), objective=total)
    params = adapted.init()
    params["lora"]["head"]["b"].normal_()
    merged = params | {"head": params["head"] + 2 * params["lora"]["head"]["b"] @ params["lora"]["head"]["a"]}
    expected = our_logits(base, merged, tokens).log_softmax(-1)[0, range(8), range(8)].sum()
    torch.testing.assert_close(adapted.apply(params, {"tokens": tokens})[0], expected)


def test_muon_and_lora_follow_declared_axes():
    stack = ft.Param(d_model=6, experts=3, heads=2, size=4).maps("heads size -> d_model")
    model = ft.Model.from_loss({"w": stack}, lambda p, batch: (p["w"].sum(), 1))
    optimizer, params = ft.optim.muon(model, 1.0, 0.0, 0.0, scale="original", matrices=["w"]), model.init()
    found = optimizer.update(params, optimizer.init(params), params)[0]["w"]
    for expert in range(3):
        weight = torch.zeros(6, 8, requires_grad=True)
        weight.grad = params["w"][:, expert].flatten(1)
        torch.optim.Muon([weight], 1.0, 0.0, 0.0).step()
        torch.testing.assert_close(found[:, expert].flatten(1), weight.detach(), atol=0.03, rtol=0)
    factors = ft.models.lora(model, rank=5, targets=["w"]).params["lora"]["w"]
    assert (factors["a"].shape, factors["b"].shape) == ((3, 5, 2, 4), (3, 6, 5))
    with pytest.raises(ft.UserError, match=r"cannot tell.*maps"):
        ft.models.lora(replace(model, params={"w": ft.Param(d_model=6, heads=2, size=4)}), targets=["w"])


def test_the_order_of_no_decay_does_not_matter():
    def decayed(globs):
        optimizer, params = ft.optim.sgd(1.0, weight_decay=0.5, no_decay=globs), {"gain": torch.ones(2)}
        return bool(optimizer.update({"gain": torch.zeros(2)}, optimizer.init(params), params)[0]["gain"].any())

    assert [decayed(each) for each in (["*norm*", "*bias"], ["*bias", "*norm*"], ft.optim.NO_DECAY)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda w, loss: ft.Result(loss, sums={"loss": w.sum()}), "already taken"),
        (lambda w, loss: ft.Result(loss, losses={"each": w}), r"shape \[2\]. Give its sum"),
        (lambda w, loss: ft.Result(loss, statistics={w: w}), "updated_by"),
        (lambda w, loss: loss, "mean has an update rule, and no statistics"),
        (lambda w, loss: w, "give the Model an objective"),
    ],
    ids=range(5),
)
def test_a_mistake_in_a_result_is_told_in_its_terms(returned, message):
    params = {"w": ft.Param(embed=2), "mean": ft.Param(0.0).updated_by(torch.add)}
    model = ft.Model.from_loss(params, lambda p, x: returned(p["w"], ((x @ p["w"]).sum(), len(x))))
    init, step = ft.compile(model, ft.optim.sgd(0.1), compile=False, device="cpu")
    with pytest.raises(ft.UserError, match=message):
        step(init(), torch.ones(3, 2))


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_a_loop_of_ones_own_loads_trains_and_exports(tmp_path, format):
    random_transformers_model("llama3").save_pretrained(tmp_path / "base")
    mesh = {"fsdp": 2} if format == "hf" else {"pp": 2}
    (before, after), _ = on_ranks(2, library.tuned_and_exported, tmp_path, mesh, format)
    for folder, logits in (("base", before), ("tuned", after)):
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path / folder)(torch.arange(12).view(2, 6)).logits
        np.testing.assert_allclose(logits, theirs.detach(), atol=1e-4)
    assert np.abs(after - before).max() > 0.01
    assert "already exists" in on_ranks(2, library.refused, library.tuned_and_exported, tmp_path, mesh, format)[1]


def test_the_examples_in_docstrings_run():
    files = [file.relative_to(ROOT) for file in (ROOT / "ftrain").rglob("*.py") if ">>> " in file.read_text()]
    modules = [import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__")) for file in files]
    results = [doctest.testmod(each, extraglobs={"ft": ft, "torch": torch}) for each in modules]
    assert sum(each.attempted for each in results) > 15 and not any(each.failed for each in results)
