"""TRL with PEFT on the job of benchmarks/fine_tuning.py. It prints each step's real tokens and seconds."""

import json
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

RANKS = int(os.environ.get("WORLD_SIZE", 1))
FAST = {"gradient_checkpointing": False, "padding_free": True}
SETTINGS = {
    "defaults": {},
    "padding-free": FAST,
    "packed": FAST | {"packing": True, "max_length": 512 // RANKS, "per_device_train_batch_size": 1},
}


class Timed(SFTTrainer):
    def training_step(self, model, inputs, *rest):
        mask = inputs.get("attention_mask")
        self.marks.append((time.perf_counter(), inputs["input_ids"].numel() if mask is None else int(mask.sum())))
        return super().training_step(model, inputs, *rest)


def conversation(record):
    turns = record.get("messages") or [
        {"role": "user", "content": "\n\n".join(filter(None, (record["instruction"], record["input"])))},
        {"role": "assistant", "content": record["output"]},
    ]
    return {"prompt": turns[:-1], "completion": turns[-1:]}


def main(model, file, variant, steps, products):
    torch.backends.mkldnn.matmul.fp32_precision = products
    text = Path(file).read_text()
    records = json.loads(text) if file.endswith(".json") else map(json.loads, text.splitlines())
    with tempfile.TemporaryDirectory() as out:
        options = {"max_steps": int(steps) + 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        options |= {"per_device_train_batch_size": 8 // RANKS, "ddp_find_unused_parameters": False}
        config = SFTConfig(out, use_cpu=True, bf16=False, **options | SETTINGS[variant])
        lora = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        trainer = Timed(
            model, config, train_dataset=Dataset.from_list(list(map(conversation, records))), peft_config=lora
        )
        assert trainer.model.dtype == torch.float32
        trainer.marks = marks = []
        trainer.train()
    counts = torch.tensor([tokens for _, tokens in marks])
    if RANKS > 1:
        torch.distributed.all_reduce(counts)
    if trainer.is_world_process_zero():
        seconds = [end - start for (start, _), (end, _) in pairwise(marks)]
        print(json.dumps(list(zip(counts.tolist(), seconds, strict=False))))


if __name__ == "__main__":
    main(*sys.argv[1:])
