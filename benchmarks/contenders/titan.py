"""torchtitan 0.3.0's Llama or Qwen3-MoE, its parallelization and its chunked loss, without its CUDA-only trainer."""

from types import SimpleNamespace

import torch
from torchtitan.tools import utils

from benchmarks.contenders.recipe import accumulating, microbatches, updater


def build(cell, variant):
    utils.device_type, utils.device_module = "cpu", torch.cpu
    from torch.distributed.fsdp import FSDPModule
    from torchtitan.components.loss import ChunkedLossWrapper
    from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.utils import set_spmd_backend
    from torchtitan.models import llama3, qwen3

    parallelism = ParallelismConfig(
        data_parallel_replicate_degree=cell.mesh.get("dp", 1),
        data_parallel_shard_degree=cell.mesh.get("fsdp", 1),
        tensor_parallel_degree=cell.mesh.get("tp", 1),
        expert_parallel_degree=cell.mesh.get("ep", 1),
        fsdp_reshard_after_forward="never",
        spmd_backend="partial_dtensor",
    )
    set_spmd_backend("partial_dtensor")
    config = _experts_config(cell, qwen3) if cell.experts else _model_config(cell, llama3)
    config.update_from_config(config=SimpleNamespace(parallelism=parallelism))
    with torch.device("meta"):
        model = config.build()
    compiling = CompileConfig(enable=variant == "compiled")
    (qwen3.parallelize_qwen3 if cell.experts else llama3.parallelize_llama)(
        model,
        parallel_dims=ParallelDims.from_config(parallelism, cell.ranks),
        training=TrainingConfig(mixed_precision_param="float32"),
        parallelism=parallelism,
        compile_config=compiling,
        ac_config=None,
        dump_folder="",
    )
    model.to_empty(device="cpu")
    with torch.no_grad():
        model.init_weights()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
    # Its default of 8 chunks only costs time where the logits are few.
    chunks = (
        min(8, max(1, cell.rows // cell.data_ranks // cell.microbatches * cell.length // 256))
        if cell.vocab > 4096
        else 1
    )
    chunked = ChunkedLossWrapper(ChunkedLossWrapper.Config(num_chunks=chunks), compile_config=compiling)
    chunked.set_lm_head(model.lm_head)
    model._skip_lm_head = True
    update, count = updater(model), torch.tensor(float(cell.rows * cell.length))

    def train(tokens, targets):
        for inputs, wanted, is_last in microbatches(cell, tokens, targets):
            with accumulating(model, is_last):
                loss, _ = chunked(model(inputs), wanted, count)
                loss.backward()
        update()
        return loss * cell.data_ranks

    return train


def _model_config(cell, llama3):
    from torchtitan.models.common import ComplexRoPE

    rope = ComplexRoPE.Config(dim=cell.width // cell.heads, max_seq_len=cell.length)
    layers = llama3._build_llama3_layers(
        n_layers=cell.layers,
        dim=cell.width,
        n_heads=cell.heads,
        n_kv_heads=cell.kv_heads,
        hidden_dim=cell.ffn,
        rope=rope,
        attn_backend="flex",
    )
    return _decoder_config(llama3.Llama3Model, cell, layers)


def _experts_config(cell, qwen3):
    from torchtitan.models.common import CosSinRoPE

    # It always casts experts to bf16, which is other work than the rest do, and far slower on most CPUs.
    torch.Tensor.bfloat16 = torch.Tensor.float
    layers = qwen3._build_qwen3_moe_layers(
        n_layers=cell.layers,
        dim=cell.width,
        n_heads=cell.heads,
        n_kv_heads=cell.heads,
        head_dim=cell.width // cell.heads,
        moe_hidden_dim=cell.ffn,
        num_experts=cell.experts,
        top_k=8,
        rope=CosSinRoPE.Config(dim=cell.width // cell.heads, max_seq_len=cell.length),
        attn_backend="flex",
        moe_comm_backend="standard",
    )
    return _decoder_config(qwen3.Qwen3Model, cell, layers)


def _decoder_config(family, cell, layers):
    from torchtitan.models.common import Embedding, Linear, RMSNorm
    from torchtitan.models.common.attention import ScaledDotProductAttention

    for layer in layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    small = {"weight": lambda weight: torch.nn.init.normal_(weight, std=0.02)}
    return family.Config(
        dim=cell.width,
        vocab_size=cell.vocab,
        tok_embeddings=Embedding.Config(num_embeddings=cell.vocab, embedding_dim=cell.width, param_init=small),
        norm=RMSNorm.Config(normalized_shape=cell.width, param_init={"weight": torch.nn.init.ones_}),
        lm_head=Linear.Config(in_features=cell.width, out_features=cell.vocab, param_init=small),
        layers=layers,
        enable_weight_tying=cell.tie,
    )
