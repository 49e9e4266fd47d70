"""`datasets.map` with `save_to_disk`. It prints its seconds, without the imports."""

import os
import sys
import tempfile
import time

import datasets
from tokenizers import Tokenizer


def main(file, tokenizer_file, processes):
    tokenizer = Tokenizer.from_file(tokenizer_file)
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes == "1").lower()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    def encode(batch):
        return {
            "input_ids": [each.ids for each in tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)]
        }

    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        loaded = datasets.Dataset.from_json(file, cache_dir=scratch)
        count = int(processes) if processes != "1" else None
        loaded.map(encode, batched=True, num_proc=count, remove_columns="text").save_to_disk(f"{scratch}/saved")
        print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
