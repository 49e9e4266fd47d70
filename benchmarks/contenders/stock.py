"""transformers' Llama under torch's own FSDP2, DDP, tensor parallelism or pipelining.

The variant "compiled" compiles each block, and the head with its loss.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, parallel
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.contenders.recipe import own_rows, updater


def head_loss(head, hidden, targets):
    return F.cross_entropy(head(hidden).float().flatten(0, 1), targets.flatten())


class Trained(nn.Module):
    def __init__(self, llama, loss):
        super().__init__()
        self.llama, self.loss = llama, loss

    def forward(self, tokens, targets):
        return self.loss(self.llama.lm_head, self.llama.model(tokens).last_hidden_state, targets)


def build(cell, variant, device):
    config = LlamaConfig(
        vocab_size=cell.vocab,
        hidden_size=cell.width,
        intermediate_size=cell.ffn,
        num_hidden_layers=cell.layers,
        num_attention_heads=cell.heads,
        max_position_embeddings=cell.length,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        llama = LlamaForCausalLM(config)
    blocks, mesh = llama.model.layers, init_device_mesh(device, (cell.ranks,)) if cell.ranks > 1 else None
    if "tp" in cell.mesh:
        _split_tensors(llama, mesh)
    if variant == "compiled":
        for block in blocks:
            block.compile()
    loss = torch.compile(head_loss) if variant == "compiled" else head_loss
    if "pp" in cell.mesh:
        return _pipelined(cell, llama, loss)
    model = Trained(llama, loss)
    if "fsdp" in cell.mesh:
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
    if "dp" in cell.mesh:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    update = updater(model)

    def train(tokens, targets):
        with parallel.loss_parallel() if "tp" in cell.mesh else torch.enable_grad():
            with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
                loss = model(own_rows(cell, tokens, device), own_rows(cell, targets, device))
            loss.backward()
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
