"""TRL with PEFT on the job of benchmarks/preferences.py. It prints the epoch's seconds, the reference included."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer


def main(model, file, rows, checkpointing, products):
    torch.backends.mkldnn.matmul.fp32_precision = products
    with tempfile.TemporaryDirectory() as out:
        options = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        options |= {"per_device_train_batch_size": int(rows), "gradient_checkpointing": checkpointing == "True"}
        config = DPOConfig(out, use_cpu=True, bf16=False, max_length=None, **options)
        lora = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        data = Dataset.from_list(json.loads(Path(file).read_text()))
        trainer = DPOTrainer(model, args=config, train_dataset=data, peft_config=lora)
        assert trainer.model.dtype == torch.float32
        started = time.perf_counter()
        trainer.train()
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
