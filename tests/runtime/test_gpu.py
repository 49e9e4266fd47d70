import pytest
import torch

from tests.support.parity import Case, assert_parity

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

SIZES = {"width": 128, "ffn": 256, "vocab": 1001}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("documents", [False, True])
def test_fp32_on_a_gpu_equals_a_cpu(family, documents):
    options = {"device": "cuda", "microbatch": 4}
    assert_parity(Case(family, SIZES | {"dropout": 0.1}, options=options, documents=documents), tolerance=2e-4)


def test_packed_rows_through_flex_attention_equal_a_cpu():
    case = Case(settings=SIZES, options={"device": "cuda", "compile": True}, documents=True, length=256)
    assert_parity(case, tolerance=2e-4)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16", 0.03), ("bf16-pure", 0.03), ("fp16", 0.005), ("fp8", 0.2)]
)
def test_narrow_formats_on_a_gpu_follow_fp32(precision, tolerance):
    options = {"device": "cuda", "precision": precision, "compile": precision == "bf16"}
    assert_parity(Case(settings=SIZES, options=options, optimizer="adamw"), tolerance=tolerance)
