"""transformers' Llama, Qwen3-MoE or GPT-2 under torch's own FSDP2, DDP, tensor parallelism or pipelining.

The variant "compiled" compiles each block, and the head with its loss. Experts are grouped, as by default, and under ep
are sharded by FSDP2 like any other weights.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, parallel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from benchmarks.contenders.recipe import accumulating, microbatches, updater


def head_loss(head, hidden, targets):
    return F.cross_entropy(head(hidden).float().flatten(0, 1), targets.flatten())


class Trained(nn.Module):
    def __init__(self, whole, loss):
        super().__init__()
        self.whole, self.loss = whole, loss

    def forward(self, tokens, targets):
        return self.loss(self.whole.lm_head, self.whole.base_model(tokens).last_hidden_state, targets)


def _gpt2(cell):
    none = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {
        "n_embd": cell.width,
        "n_layer": cell.layers,
        "n_head": cell.heads,
        "activation_function": "gelu_pytorch_tanh",
    }
    whole = GPT2LMHeadModel(GPT2Config(vocab_size=cell.vocab, use_cache=False, **sizes, **none))
    return whole, whole.transformer.h


def _llama(cell):
    experts = {"num_experts": cell.experts, "moe_intermediate_size": cell.ffn, "norm_topk_prob": True}
    config = AutoConfig.for_model(
        "qwen3_moe" if cell.experts else "llama",
        **experts if cell.experts else {},
        vocab_size=cell.vocab,
        hidden_size=cell.width,
        intermediate_size=cell.ffn,
        num_hidden_layers=cell.layers,
        num_attention_heads=cell.heads,
        num_key_value_heads=cell.kv_heads or cell.heads,
        max_position_embeddings=cell.length,
        tie_word_embeddings=cell.tie,
        use_cache=False,
    )
    whole = AutoModelForCausalLM.from_config(config)
    return whole, whole.model.layers


def model_and_loss(cell, variant, mesh=None):
    torch.manual_seed(0)
    whole, blocks = (_gpt2 if cell.family == "gpt2" else _llama)(cell)
    if "tp" in cell.mesh:
        (_split_gpt2 if cell.family == "gpt2" else _split_tensors)(whole, mesh)
    if variant == "compiled":
        for block in blocks:
            block.compile()
    return whole, blocks, torch.compile(head_loss) if variant == "compiled" else head_loss


def build(cell, variant):
    mesh = init_device_mesh("cpu", (cell.ranks,)) if cell.ranks > 1 else None
    whole, blocks, loss = model_and_loss(cell, variant, mesh)
    if "pp" in cell.mesh:
        return _pipelined(cell, whole, loss)
    model = Trained(whole, loss)
    if "fsdp" in cell.mesh:
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
    if "dp" in cell.mesh:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    update = updater(model)

    def train(tokens, targets):
        for inputs, wanted, is_last in microbatches(cell, tokens, targets):
            with parallel.loss_parallel() if "tp" in cell.mesh else accumulating(model, is_last):
                loss = model(inputs, wanted)
                (loss / cell.microbatches).backward()
        update()
        return loss

    return train


def _split_tensors(llama, mesh):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles = {f"model.layers.*.{name}": parallel.ColwiseParallel() for name in columns}
    styles |= {f"model.layers.*.{name}": parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    styles["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    styles["lm_head"] = parallel.ColwiseParallel(use_local_output=False)
    parallel.parallelize_module(llama, mesh, styles)


def _split_gpt2(whole, mesh):
    """Its Conv1D cannot be split, so it gets equal Linears. The weights are random, so any third may be the keys."""
    styles = {"transformer.wte": parallel.RowwiseParallel(input_layouts=Replicate())}
    styles["lm_head"] = parallel.ColwiseParallel(use_local_output=False)
    for name, module in list(whole.named_modules()):
        if ".c_" in name:
            whole.set_submodule(name, nn.Linear(*module.weight.shape))
            styles[name] = parallel.RowwiseParallel() if name.endswith("c_proj") else parallel.ColwiseParallel()
        elif name.endswith(".attn"):
            module.split_size //= mesh.size()
    parallel.parallelize_module(whole, mesh, styles)
    whole.lm_head.weight = whole.transformer.wte.weight


class Body(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


class Head(nn.Module):
    """Its product is made inside the loss, where the two can be compiled together."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, hidden):
        return hidden.clone()


def _pipelined(cell, llama, loss):
    """Two stages, cut before the head: the balanced cut where the head outweighs the blocks, as here."""
    rank = dist.get_rank()
    module = Head(llama.lm_head) if rank else Body(llama.model)
    stage = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"))
    microbatches = cell.rows // cell.microbatch
    schedule = pipelining.Schedule1F1B(stage, microbatches, lambda x, targets: loss(module.head, x, targets))
    update = updater(module, stages=True)

    def train(tokens, targets):
        losses = []
        schedule.step(*([] if rank else [tokens]), target=targets, losses=losses, return_outputs=False)
        update()
        return sum(losses, torch.zeros(())) / microbatches

    return train
