"""The peers' training loops. Each is a function that takes a batch, makes a step and returns the loss."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu import plain

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def plain_peer(job, way):
    """By blocks, which is quick to compile; whole; or whole and as CUDA graphs."""
    with torch.device(DEVICE):
        model = plain.Model(job)
    if way == "plain":
        for part in (*model.blocks, model.head):
            part.compile()
    else:
        model.compile(mode="reduce-overhead" if way == "plain-graphs" else None)
    return adamw_loop(job, model.parameters(), model)


def transformers_model(job):
    """The job's model with random weights; under LoRA, as PEFT wraps it."""
    import transformers

    c = job.config
    sizes = {"hidden_size": c.width, "intermediate_size": c.ffn_size, "num_hidden_layers": c.layers}
    heads = {"num_attention_heads": c.heads, "num_key_value_heads": c.kv_head_count}
    if c.experts:
        sizes |= {"num_experts": c.experts, "moe_intermediate_size": c.expert_size, "norm_topk_prob": True}
    family, heads["head_dim"] = transformers.Qwen3MoeConfig if c.experts else transformers.LlamaConfig, c.head_size
    config = family(vocab_size=c.vocab, tie_word_embeddings=c.tie, use_cache=False, **sizes, **heads)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    if not job.lora_rank:
        return model.bfloat16() if job.options.get("precision") == "bf16-pure" else model
    import peft

    adapter = peft.LoraConfig(r=job.lora_rank, lora_alpha=job.lora_rank, target_modules="all-linear")
    return peft.get_peft_model(model.bfloat16(), adapter)


def transformers_peer(job, way):
    """With Liger's kernels, or with compiled blocks and loss. Its rows attend across examples."""
    if way == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = transformers_model(job)
    model = model.get_base_model() if job.lora_rank else model
    if way == "liger":
        return adamw_loop(job, model.parameters(), lambda tokens, targets: model(tokens, labels=targets).loss)
    head = plain.Head(torch.nn.Identity(), model.lm_head.weight)
    for part in (*model.model.layers, head):
        part.compile()
    return adamw_loop(job, model.parameters(), lambda tokens, targets: head(model.model(tokens)[0], targets))


def adamw_loop(job, parameters, loss_of):
    trained = [each for each in parameters if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    kernels = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def train(batch):
        torch.compiler.cudagraph_mark_step_begin()
        on_device = (batch[name].to(DEVICE, non_blocking=True) for name in ("tokens", "targets"))
        for tokens, targets in zip(*(x.split(job.microbatch) for x in on_device), strict=True):
            with torch.autocast(DEVICE, torch.bfloat16), sdpa_kernel(kernels, set_priority=True):
                loss = loss_of(tokens, targets)
            (loss * (job.microbatch / job.rows)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train
