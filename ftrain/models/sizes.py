"""The published sizes of Llama's relatives, by the names of their presets."""

from typing import Any

from ftrain.nn import RopeScaling

Presets = dict[str, dict[str, Any]]

# fmt: off
LLAMAS: Presets = {
    "llama-micro": dict(layers=5, width=192, heads=4, ffn=512, vocab=256),
    "llama2-7b": dict(layers=32, width=4096, heads=32, ffn=11008, vocab=32000),
    "llama2-13b": dict(layers=40, width=5120, heads=40, ffn=13824, vocab=32000),
    "llama2-70b": dict(layers=80, width=8192, heads=64, kv_heads=8, ffn=28672, vocab=32000),
    "llama3-8b": dict(layers=32, width=4096, heads=32, kv_heads=8, ffn=14336, vocab=128256, rope_base=5e5),
    "mixtral-8x7b": dict(
        layers=32, width=4096, heads=32, kv_heads=8, ffn=14336, vocab=32000, rope_base=1e6, experts=8, balance=0.04,
    ),
    "qwen3-30b-a3b": dict(
        layers=48, width=2048, heads=32, kv_heads=4, head_dim=128, ffn=6144, vocab=151936, rope_base=1e6, qk_norm=True,
        norm_eps=1e-6, experts=128, experts_per_token=8, expert_ffn=768, balance=0.008,
    ),
}
DEEPSEEKS: Presets = {
    "deepseek-v3": dict(
        layers=61, width=7168, heads=128, ffn=18432, vocab=129280, q_latent=1536, kv_latent=512, head_dim=128,
        rope_dim=64, experts=256, experts_per_token=8, expert_ffn=2048, shared_experts=1, dense_layers=(0, 1, 2),
        router="sigmoid", expert_groups=8, groups_per_token=4, gate_scale=2.5, balance=1e-4, bias_rate=1e-3,
        rope_scaling=RopeScaling(40, context=4096, kind="yarn", amplitude=1.0), yarn_sharpening=1.0,
    ),
}
GEMMAS: Presets = {
    "gemma3-1b": dict(
        layers=26, width=1152, heads=4, kv_heads=1, head_dim=256, ffn=6912, vocab=262144, window=512,
        global_layers=(5, 11, 17, 23),
    ),
}
# fmt: on
