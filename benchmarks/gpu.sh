#!/usr/bin/env bash
# The GPU tests, then the comparison in bf16, on one GPU with no network. Each part is cut off in time
# for the whole to end within 8 minutes. Arguments go to benchmarks.compare.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export HF_HUB_OFFLINE=1

timeout 170 "$python" -m pytest -q tests/runtime/test_gpu.py
tests=$?
timeout 300 "$python" -m benchmarks.compare gpu --device cuda --rounds 3 --peers stock:eager stock:compiled "$@"
exit $((tests || $?))
