"""Each kind of GPU gets a precision and kernels that work on it, and an estimate of the memory that those take."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ftrain as ft
from ftrain.backends import row_head
from ftrain.backends.checking.comparing import relative_error, with_gradients
from ftrain.backends.checking.verdicts import checks_for
from ftrain.backends.collectives import Group
from ftrain.backends.cuda import Cuda, toolchain
from ftrain.backends.fast_kernel import NOT_NVIDIA
from ftrain.backends.head import HEAD_OPERATORS, HeadCall, HeadTask
from ftrain.backends.operators import WORK
from ftrain.commands.inspect import inspect
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import TraceContext
from ftrain.compiler.pieces import trace_pieces
from ftrain.plan.plan import make_plan
from ftrain.runtime.graph_cache import choose_compiler
from ftrain.spec.loading import load_spec
from tests.support.parity import Case
from tests.support.runs import ROOT

V100, T4, A100, RTX_30, RTX_40, H100, B200, RTX_50 = (7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)
ROCM = NOT_NVIDIA
KERNELS = {kernel.name: kernel for kernel in Cuda.kernels}


def on_host(capability, **settings):
    return Cuda.of(capability, device="cpu", **settings)


def traced_nodes(model, backend, precision="auto", rows=2, length=16, microbatches=2):
    ids = Value((rows, length), (rows, length), torch.int64)
    batch = {"tokens": ids, "targets": ids, "documents": ids}
    plan = make_plan(model, backend=backend, precision=precision)
    nodes = []
    for piece in trace_pieces(plan, TraceContext(), batch, microbatches, train=True):
        for graph in (piece.prepare, piece.forward, piece.backward):
            nodes += graph.nodes.nodes if graph else []
    return nodes


@pytest.mark.parametrize(
    ("capability", "precision", "kernels"),
    [
        (V100, "fp16", ""),
        (T4, "fp16", ""),
        (ROCM, "bf16", ""),
        (A100, "bf16", "flash cuDNN"),
        (RTX_30, "bf16", "flash cuDNN"),
        (RTX_40, "bf16", "flash cuDNN fp8"),
        (RTX_50, "bf16", "flash cuDNN fp8"),
        (H100, "bf16", "flash cuDNN fp8 grouped"),
        (B200, "bf16", "flash cuDNN fp8 grouped"),
    ],
)
def test_a_gpu_gets_the_precision_and_the_kernels_that_torch_has_for_it(capability, precision, kernels):
    backend = Cuda.of(capability)
    of_torch = {
        "flash": "flash varlen attention",
        "cuDNN": "cuDNN attention",
        "fp8": "fp8 scaled matmul",
        "grouped": "grouped GEMM",
    }
    assert {word for word, name in of_torch.items() if backend.can_use(KERNELS[name])} == set(kernels.split())
    assert backend.can_use(KERNELS["Triton softmax head"])
    assert backend.precision == precision
    assert backend.muon_dtype == (torch.bfloat16 if precision == "bf16" else torch.float32)


def test_a_trace_shows_which_kernels_it_needs_and_has_none_once_they_are_refused():
    model = Case(settings={"layers": 1, "ffn": 48, "experts": 4, "experts_per_token": 2}).model()
    backend = on_host(H100)
    checks = {check.kernel: check.variant for check in checks_for(Cuda.kernels, traced_nodes(model, backend))}
    assert checks["flash varlen attention"] == {"dtype": torch.bfloat16, "head_size": 8}
    assert checks["Triton softmax head"] == {"dtype": torch.bfloat16, "vocab": 101, "cap": 0.0}
    assert "fp8 scaled matmul" not in checks
    for precision in ("bf16", "fp8"):
        nodes = traced_nodes(model, replace(backend, refused=frozenset(KERNELS)), precision)
        assert not checks_for(Cuda.kernels, nodes)


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "has_mask", "may_be_cudnn"),
    [
        (H100, torch.bfloat16, 64, False, True),
        (H100, torch.bfloat16, 64, True, False),
        (H100, torch.float32, 64, False, False),
        (H100, torch.bfloat16, 264, False, False),
        (RTX_40, torch.bfloat16, 200, False, False),
        (ROCM, torch.bfloat16, 64, False, False),
        (T4, torch.float16, 64, False, False),
        (T4, torch.float16, 20, True, False),
        (T4, torch.bfloat16, 64, False, False),
    ],
)
def test_attention_gets_operands_that_a_fused_kernel_takes(capability, dtype, head_size, has_mask, may_be_cudnn):
    torch.manual_seed(0)
    q, dy = torch.randn(2, 1, 4, 9, head_size).to(dtype)
    k, v = torch.randn(2, 1, 2, 9, head_size).to(dtype)
    options = {"attn_mask": torch.ones(9, 9, dtype=torch.bool).tril()} if has_mask else {"is_causal": True}
    calls = []

    def noting(q, k, v, *rest, sdpa=F.scaled_dot_product_attention, **options):
        calls.append((q, k, torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(q, k, v, *rest, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", noting):
        actual = with_gradients(lambda *x: on_host(capability).sdpa(*x, enable_gqa=True, **options), dy, q, k, v)
    ((given_q, given_k, is_cudnn_allowed),) = calls
    assert is_cudnn_allowed == may_be_cudnn
    # The memory-efficient kernel, which is the only other, has no grouped queries, and no bf16 before Ampere.
    assert given_k.shape[1] == (2 if may_be_cudnn else 4)
    assert given_q.shape[3] % 8 == 0
    assert given_q.dtype == (torch.float32 if (capability, dtype) == (T4, torch.bfloat16) else dtype)
    wide = [x.double() for x in (dy, q, k, v)]
    expected = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, **options), *wide)
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours.double(), theirs) < 0.03


def test_a_models_own_call_of_sdpa_goes_by_the_same_rules():
    def piece(p, x, batch, key):
        q = p["q"].expand(len(batch["tokens"]), -1, -1, -1)
        y = F.scaled_dot_product_attention(q, q[:, :2], q[:, :2], enable_gqa=True)
        return y.sum(), batch["tokens"].ge(0).sum()

    model = ft.Model({"q": ft.Param(heads=4, seq=16, head_dim=8)}, [ft.Piece(piece)])
    (call,) = [node for node in traced_nodes(model, on_host(T4)) if str(node.target).endswith("for_cpu.default")]
    assert call.args[1].meta["val"].shape[1] == 4


def test_decoding_and_all_else_in_a_step_is_kept_from_cudnns_attention():
    with Cuda().computing():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("missing", "advice"), [("compiler", "Install gcc"), ("headers", "python3-dev"), ("triton", "not installed")]
)
def test_a_gpu_on_which_triton_cannot_build_says_so_and_runs_eagerly(monkeypatch, caplog, tmp_path, missing, advice):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: H100)
    monkeypatch.setattr(toolchain, "find_spec", lambda name: None if missing == "triton" else name)
    monkeypatch.setenv("CC", str(tmp_path / "gcc") if missing == "compiler" else sys.executable)
    monkeypatch.setattr(toolchain, "_has_python_headers", lambda: missing != "headers")
    backend = Cuda.here()
    assert choose_compiler(True, make_plan(Case().model(), backend=backend)) is None
    assert advice in caplog.text
    assert not any(backend.can_use(kernel) for kernel in Cuda.kernels if kernel.needs_triton)


def test_bf16_on_a_t4_runs_eagerly_on_plain_kernels_and_advises_fp16(caplog):
    model = Case(settings={"layers": 1}).model()
    assert choose_compiler(True, make_plan(model, backend=on_host(T4))) == "inductor"
    assert choose_compiler(True, make_plan(model, backend=on_host(T4), precision="bf16")) is None
    assert "which is fp16 here" in caplog.text
    checks = checks_for(Cuda.kernels, traced_nodes(model, on_host(T4), "bf16"))
    assert {check.kernel for check in checks} <= {"summed matmuls"}


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@pytest.mark.parametrize(("vocab", "cap"), [(2048, 0.0), (2001, 5.0)])
def test_the_plain_head_takes_the_memory_that_is_predicted(monkeypatch, vocab, cap):
    monkeypatch.setattr(row_head, "_PLAIN_LOGITS", 32 * vocab)
    model = Case(settings={"layers": 1, "vocab": vocab}).model()
    nodes = traced_nodes(model, on_host(ROCM, has_triton=False), rows=4, length=128)
    (node,) = [node for node in nodes if node.target in HEAD_OPERATORS]
    call = HeadCall.of(node)
    x = torch.randn(call.x.shape).bfloat16()
    head = torch.randn(call.head.shape).bfloat16()
    targets = torch.randint(vocab, (len(x),))
    scales = torch.ones(len(x))
    task = HeadTask(
        x, head, targets, targets >= 0, None, call.rows, vocab, Group("", 1), cap, scales, scales, head.float()
    )
    measured = peak_bytes(lambda: call.kernel.run(task))
    assert measured == pytest.approx(WORK[node.target](node).workspace, rel=0.1)
    assert measured < 3 * len(x) * vocab


def test_the_plain_softmax_in_blocks_equals_autograd(monkeypatch):
    monkeypatch.setattr(row_head, "_PLAIN_LOGITS", 3 * 50)
    torch.manual_seed(0)
    logits = (4 * torch.randn(8, 128)).requires_grad_()
    targets = torch.randint(50, (8,))
    scales, z_scales = torch.rand(2, 8)
    capped = 5 * torch.tanh(logits[:, :50] / 5)
    losses = F.cross_entropy(capped, targets, reduction="none")
    (expected,) = torch.autograd.grad((scales * losses + z_scales * capped.logsumexp(1) ** 2).sum(), logits)
    actual = logits.detach().clone()
    sums = torch.empty(8, 2)
    row_head.plain_softmax(actual, 50, targets, sums, True, scales, z_scales, 5.0)
    torch.testing.assert_close((sums[:, 0] - sums[:, 1], actual), (losses.detach(), expected))


def test_hardware_plans_with_that_gpus_precision_and_figures():
    spec = load_spec(ROOT / "specs/tiny.toml", ["model.layers=1"])
    report = inspect(spec, hardware="t4")
    assert (report["precision"], report["assumed"]["tflops"]) == ("fp16", 65)
