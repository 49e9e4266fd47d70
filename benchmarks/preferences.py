"""LoRA DPO of SmolLM2-135M-Instruct, through `ftrain run` and through TRL, on the same pairs.

The time is that of one epoch and the reference's pass, without loading, tokenizing or compiling.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.compare import SAME_ALLOCATOR
from benchmarks.fine_tuning import MODEL, peak_and_output
from ftrain.backends.cpu.host import onednn_is_faster_and_exact

SPEC = f"""
model.weights = "{MODEL}"
lora = {{}}
data = {{train = "pairs.json", seq_len = %d}}
train = {{epochs = 1, batch = 1}}
"""


def whole_pairs(options):
    """ShareGPT's records in TRL's form: the first of those that neither side has to cut."""
    tokenizer, found = AutoTokenizer.from_pretrained(MODEL), []
    for record in json.loads(Path(options.data).read_text())[options.skip :]:
        sides = {"prompt": record["conversations"], "chosen": [record["chosen"]], "rejected": [record["rejected"]]}
        roles = {"human": "user", "gpt": "assistant", "system": "system"}
        pair = {key: [{"role": roles[m["from"]], "content": m["value"]} for m in side] for key, side in sides.items()}
        text = tokenizer.apply_chat_template([m for side in pair.values() for m in side], tokenize=False)
        found += [pair] * (len(tokenizer(text).input_ids) <= options.length)
    return found[: options.pairs]


def ours(folder, options):
    (spec := folder / "spec.toml").write_text(SPEC % options.row)
    command = [sys.executable, "-m", "ftrain_cli", "run", spec, f"out={folder}/run"]
    peak_and_output([*command, "--compile-only"])
    peak, printed = peak_and_output(command)
    seconds = [json.loads(line)["step_seconds"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    # The first step also loads what was compiled. So does the reference, which is charged for it.
    steps = sum(seconds[1:]) * len(seconds) / (len(seconds) - 1)
    return peak, steps + float(re.search(r"The reference took ([\d.]+) s", printed)[1])


def trl(folder, options, rows, checkpointing):
    products = "bf16" if onednn_is_faster_and_exact() else "ieee"
    command = [options.peers_python, "-m", "benchmarks.contenders.trl_dpo", MODEL, folder / "pairs.json"]
    peak, printed = peak_and_output([*command, str(rows), str(checkpointing), products], SAME_ALLOCATOR)
    return peak, float(printed.splitlines()[-1])


CONTENDERS = {
    "ftrain": ours,
    "TRL, a pair at a time": lambda *given: trl(*given, 1, False),
    "TRL, two at a time": lambda *given: trl(*given, 2, False),
    "TRL, its defaults: 8 at a time, with gradient checkpointing": lambda *given: trl(*given, 8, True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a JSON list of ShareGPT's preference records")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--length", type=int, default=1024, help="the most tokens in a prompt and its two replies")
    parser.add_argument("--row", type=int, default=2048, help="ftrain's data.seq_len")
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(CONTENDERS)), help="counted from 0")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "pairs.json").write_text(json.dumps(pairs := whole_pairs(chosen)))
        for name in (list(CONTENDERS)[number] for number in chosen.only):
            peak, seconds = CONTENDERS[name](Path(scratch), chosen)
            print(f"| {name} | {len(pairs) / seconds:.3f} pairs/s | {peak:.2f} GiB |", flush=True)
