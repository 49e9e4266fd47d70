"""Families and published sizes, by name."""

from ftrain.models.bert import Bert
from ftrain.models.gpt2 import Gpt2
from ftrain.models.llama import Llama
from ftrain.models.transformer import Transformer

FAMILIES: dict[str, type[Transformer]] = {"llama": Llama, "gpt2": Gpt2, "bert": Bert}

_GPT2 = {"gpt2": (12, 12), "gpt2-medium": (24, 16), "gpt2-large": (36, 20), "gpt2-xl": (48, 25)}

PRESETS: dict[str, Transformer] = {
    "llama-micro": Llama(layers=5, width=192, heads=4, ffn=512, vocab=256),
    "llama2-7b": Llama(layers=32, width=4096, heads=32, ffn=11008, vocab=32000),
    "llama2-13b": Llama(layers=40, width=5120, heads=40, ffn=13824, vocab=32000),
    "llama2-70b": Llama(layers=80, width=8192, heads=64, kv_heads=8, ffn=28672, vocab=32000),
    "llama3-8b": Llama(layers=32, width=4096, heads=32, kv_heads=8, ffn=14336, vocab=128256, rope_base=5e5),
    "bert-base": Bert(layers=12, width=768, heads=12, vocab=30522, dropout=0.1),
    "roberta-base": Bert(
        layers=12, width=768, heads=12, vocab=50265, dropout=0.1, norm_eps=1e-5, token_types=1, roberta=True
    ),
    **{
        name: Gpt2(layers=layers, heads=heads, width=64 * heads, vocab=50257)
        for size, (layers, heads) in _GPT2.items()
        for name in (size, f"d{layers}")
    },
}
