"""Fine-tunes SmolLM2 in a loop of one's own, and exports it. `torchrun --nproc-per-node 2 examples/own_loop.py`"""

import torch

import ftrain as ft

base = ft.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
init, step = ft.compile(base.model, ft.optim.adamw(1e-4), mesh=ft.mesh(fsdp=-1), donate=True)
state = init(weights=base)
rows = torch.tensor(base.tokenizer.encode("Change the mesh, keep the run. " * 40)[:256]).view(4, 64)
for _ in range(5):
    state = step(state, {"tokens": rows[:, :-1], "targets": rows[:, 1:]})
    print(float(state.metrics["loss"]))
ft.export(step, state, "my-model", like=base)
