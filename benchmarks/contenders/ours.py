"""ftrain, through its library."""

import ftrain as ft


def compiled(cell, compile=True):
    sizes = {name: getattr(cell, name) for name in ("layers", "width", "heads", "ffn", "vocab", "tie")}
    if cell.experts:
        sizes |= {"experts": cell.experts, "experts_per_token": 8, "qk_norm": True}
    model = ft.models.preset(cell.family, **sizes, **({"kv_heads": cell.kv_heads} if cell.kv_heads else {}))
    optimizer = ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.adamw(3e-4))
    options = {"microbatch": cell.microbatch, "remat": cell.remat, "device": "cpu", "donate": True}
    return ft.compile(model, optimizer, mesh=ft.mesh(**cell.mesh), compile=compile, **options)


def build(cell, variant):
    init, step = compiled(cell)
    state = init(seed=0)

    def train(tokens, targets):
        nonlocal state
        state = step(state, {"tokens": tokens, "targets": targets})
        return state.metrics["loss"]

    return train
