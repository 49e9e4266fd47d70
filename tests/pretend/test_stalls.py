"""A replay that never ends. The host then blocks in its next wait, and only the watchdog can end the process."""

import os
import time
from functools import partial

import pytest

from ftrain.launch import own_ranks
from tests.support.pretend import driver
from tests.support.pretend.stream import stream
from tests.support.ranks import in_new_process
from tests.support.runs import invoke, write_spec

TIMEOUT = 1.0
SETTINGS = f"train.device=auto train.cuda_graphs=true train.timeout={TIMEOUT} model.layers=1 train.batch=2"


def _run_until_stalled(folder, overrides, as_own_rank):
    with (folder / "stderr").open("w") as file:
        os.dup2(file.fileno(), 2)
    driver.install()
    stream.stalls_at = 1
    stream.on_stall = lambda: (folder / "stalled").write_text(str(time.time()))
    run = partial(invoke, "run", write_spec(folder), f"out={folder}/run", *SETTINGS.split(), *overrides)
    if as_own_rank:
        os.environ.update(RANK="0", WORLD_SIZE="1")

        def work(stop, meeting):
            del os.environ["RANK"], os.environ["WORLD_SIZE"]
            run()

        own_ranks._run_own_rank(work, str(folder))
    else:
        run()


@pytest.mark.parametrize(
    ("label", "overrides", "as_own_rank"),
    [
        ("step 3", [], False),
        ("an evaluation at step 0", ["data.valid=0.5"], False),
        ("a token of generation", ["train.steps=1", "optimizer.warmup=0", 'eval.prompts=["ab"]'], True),
    ],
)
def test_a_stalled_replay_ends_the_process_at_the_timeout(label, overrides, as_own_rank, tmp_path):
    status = in_new_process(_run_until_stalled, tmp_path, overrides, as_own_rank)
    ended = time.time()

    # The launcher of ftrain's own ranks shows the first of the errors that they leave.
    (report,) = tmp_path.glob("error.*" if as_own_rank else "stderr")
    assert f"Rank 0 waited 1 s for its GPU to finish {label}. " in report.read_text()
    assert status == 1
    assert TIMEOUT <= ended - float((tmp_path / "stalled").read_text()) < TIMEOUT + 10
