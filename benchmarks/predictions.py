"""`inspect-sharding`'s step times beside those measured on one H200, and beside other trainers' published runs."""

from statistics import geometric_mean

from ftrain.commands.inspect import inspect
from ftrain.spec.loading import spec_from

_BLOCKS = "model.name=llama2-7b model.layers=4 data.seq_len=4096"
_SMOLLM2 = "model={name='llama',layers=30,width=576,heads=9,kv_heads=3,ffn=1536,vocab=49152,tie=true}"

# Each is a name, its keys, and the milliseconds that docs/performance.md gives.
MEASURED = [
    ("tiny, as a graph", "model={name='llama',width=128} data.seq_len=128 train.batch=16", 1.34),
    ("SmolLM2, the prototype", f"{_SMOLLM2} data.seq_len=512 train.batch=8", 14.3),
    ("GPT-2, the prototype", "model.name=gpt2 data.seq_len=1024 train.batch=32", 66.4),
    ("7B's blocks, 2 rows", f"{_BLOCKS} train.batch=2", 94.4),
    ("7B's blocks, the prototype", f"{_BLOCKS} train.batch=8 train.microbatch=1", 365),
    ("7B", "model.name=llama2-7b data.seq_len=4096 train.batch=4 train.microbatch=1 train.precision=bf16-pure", 1350),
]


def _mpt(layers, width, heads, length):
    return f"model={{name='gpt2',layers={layers},width={width},heads={heads},vocab=50368,context={length}}}"


# Each is a name, its keys, the H100s, the tokens in a row, a GPU's rows and its microbatch, and its tokens a second.
# These are from the benchmarks of MosaicML's llm-foundry. `cluster_efficiency` is fitted to them.
FITTED = [
    ("MPT 1B", _mpt(24, 2048, 16, 2048), 64, 2048, 20, 20, 44402),
    ("MPT 3B", _mpt(32, 2560, 20, 4096), 8, 4096, 30, 5, 20964),
    ("MPT 7B", _mpt(32, 4096, 32, 2048), 8, 2048, 6, 6, 10643),
    ("MPT 13B", _mpt(40, 5120, 40, 2048), 64, 2048, 2, 2, 4800),
]
HELD_OUT = [
    ("Llama 2 7B in fms-fsdp", "model.name=llama2-7b", 96, 4096, 2, 2, 9600),
    ("Llama 3 8B in torchtitan", "model.name=llama3-8b train.remat=selective", 8, 8192, 2, 2, 7890),
]


def predicted(keys, devices, hardware):
    table = {"out": "unused", "data": {"train": "random"}, "train": {"steps": 1}}
    return inspect(spec_from(table, keys.split()), devices, hardware)


if __name__ == "__main__":
    for name, keys, milliseconds in MEASURED:
        found = 1e3 * predicted(keys, 1, "h200")["step_seconds"]
        print(f"| {name} | {found:,.3g} ms | {milliseconds:,} | {found / milliseconds - 1:+.0%} |", flush=True)
    for runs in (FITTED, HELD_OUT):
        ratios = []
        for name, keys, devices, length, rows, microbatch, speed in runs:
            keys += f" data.seq_len={length} train.batch={rows * devices} train.microbatch={microbatch}"
            ratios.append((found := predicted(keys, devices, "h100")["tokens_per_second_per_device"]) / speed)
            print(f"| {name}, {devices} GPUs | {found:,.0f} tokens/s | {speed:,} | {ratios[-1] - 1:+.0%} |", flush=True)
        print(f"Geometric mean: {geometric_mean(ratios):.3f}")
