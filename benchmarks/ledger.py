"""What inspect-sharding predicts beside what a real step does: its collectives, and its peak of tensor memory."""

import argparse
import tempfile
from pathlib import Path

from tests.support.accounts import LAYOUTS, predicted_and_measured

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", type=int, nargs="*", default=[], help="also these layouts, from 0, compiled")
    parser.add_argument("--only", type=int, nargs="*", default=range(len(LAYOUTS)))
    options = parser.parse_args()
    compiled = [f"{LAYOUTS[number]} train.compile=true" for number in options.compile]
    with tempfile.TemporaryDirectory() as scratch:
        for layout in [*(LAYOUTS[number] for number in options.only), *compiled]:
            (listed, predicted), (issued, measured) = predicted_and_measured(Path(scratch), layout, steps=3)
            same = (
                "equal"
                if listed == issued
                else f"DIFFER: {[(a - b, b - a) for a, b in zip(listed, issued, strict=True)]}"
            )
            print(
                f"| {layout} | {same} | {predicted / 2**20:.1f} | {measured / 2**20:.1f} | "
                f"{predicted / measured - 1:+.1%} |",
                flush=True,
            )
