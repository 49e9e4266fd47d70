"""Real processes: launchers, signals and deaths."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.drill import drill, is_saving
from tests.support.runs import (
    DIVERGING,
    TORCHRUN,
    assert_same_run,
    checkpoints,
    free_port,
    lines,
    ranks_of,
    run,
    start,
    two_agents,
    wait_until,
    write_spec,
)

LONG = "mesh.fsdp=2", "train.steps=60", "checkpoint.every=7", "checkpoint.keep=1", "data.valid=random", "eval.every=5"


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return run(write_spec(tmp_path_factory.mktemp("straight")), "run", *LONG)


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output


def is_validating(out):
    last = lines(out, "step")[-1]
    return "loss" in last and last["step"] % 5 == 0


@pytest.mark.parametrize("turn", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))])
def test_signals_to_the_launcher_a_rank_and_the_group_save_and_stop(spec, straight, turn):
    out = spec.parent / "run"
    senders = [
        lambda process, ranks: process.send_signal(signal.SIGTERM),
        lambda process, ranks: ranks[-1].send_signal(signal.SIGUSR1),
        lambda process, ranks: os.killpg(process.pid, signal.SIGINT),
    ]
    moments = [lambda out: True, is_validating, is_saving]
    for send, has_come in zip(senders, moments[turn:] + moments[:turn], strict=True):
        process, begun = start("run", spec, f"out={out}", *LONG), len(lines(out))
        wait_until(lambda begun=begun: len(lines(out)) > begun, process)
        ranks = ranks_of(process)
        assert {c.laddr.ip for rank in ranks for c in rank.net_connections("tcp")} == {"127.0.0.1"}
        wait_until(lambda has_come=has_come: has_come(out), process)
        send(process, ranks)
        output = finish(process)
        assert "which is saved" in output and "Traceback" not in output
        assert checkpoints(out)[-1] == f"step-{len(lines(out)):08}"
    assert_same_run(run(spec, "run", *LONG), straight)
    assert lines(out, "valid_loss") == lines(straight, "valid_loss")


@pytest.mark.thorough
def test_a_signal_while_compiling_stops_with_nothing_lost(spec, tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = start("run", spec, f"out={tmp_path}/run", "train.compile=true", env=environment)
    wait_until(lambda: any((tmp_path / "cache").rglob("*.cpp")), process)
    os.killpg(process.pid, signal.SIGTERM)
    assert "nothing new to save" in finish(process)
    assert not (tmp_path / "run/checkpoints").exists()


def test_a_dead_rank_stops_all_with_one_message(spec, straight):
    out = spec.parent / "run"
    process = start("run", spec, f"out={out}", *LONG)
    wait_until(lambda: len(lines(out)) > 8, process)
    ranks_of(process)[-1].kill()
    output = finish(process, status=1)
    assert output.count("Error") == 1 and "Rank 1 was killed" in output and "Traceback" not in output
    assert_same_run(run(spec, "run", *LONG), straight)


@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("own", marks=pytest.mark.thorough)])
def test_a_dead_rank_restarts_from_the_newest_checkpoint(spec, straight, launcher):
    out = spec.parent / "run"
    arguments = "run", spec, f"out={out}", *LONG, "checkpoint.resume=never"
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", "-m", "ftrain_cli"]
    process = start(*arguments, launcher=torchrun) if launcher == "torchrun" else start(*arguments, "train.restarts=1")
    wait_until(lambda: (out / "checkpoints/step-00000007/manifest.json").exists(), process)
    ranks_of(process)[-1].kill()
    assert "Resuming from" in finish(process)
    assert_same_run(out, straight)


@pytest.mark.thorough
def test_mishaps_at_random_moments_lose_nothing(tmp_path):
    assert len(drill(tmp_path, draws=3, draws_a_run=3)) == 3


@pytest.mark.parametrize("axis", ["dp", pytest.param("pp", marks=pytest.mark.thorough)])
def test_a_stuck_rank_is_a_timeout_that_names_the_step_and_the_rank(spec, axis):
    out = spec.parent / "run"
    process = start("run", spec, f"out={out}", f"mesh.{axis}=2", "train.steps=9999", "train.timeout=12")
    wait_until(lambda: len(lines(out)) > 2, process)
    waiting, stuck = ranks_of(process)
    stuck.suspend()
    try:
        assert not psutil.wait_procs([waiting], 60)[1]
    finally:
        stuck.resume()
    assert f"Rank 0 waited 12 s for another in step {len(lines(out)) + 1}" in finish(process, status=1)


def test_two_torchrun_agents_train_one_run(spec):
    arguments = "run", spec, f"out={spec.parent}/run", "mesh.fsdp=-1", "mesh.tp=2"
    meeting = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    for agent in [
        start(*arguments, launcher=[*TORCHRUN, *meeting, f"--node-rank={n}", "-m", "ftrain_cli"]) for n in (0, 1)
    ]:
        finish(agent)
    assert_same_run(spec.parent / "run", run(spec, "straight"), tolerance=1e-4)


def test_slurms_tasks_train_one_run(spec):
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1]", "MASTER_PORT": str(free_port())}
    tasks = [os.environ | job | {"SLURM_PROCID": n, "SLURM_LOCALID": n} for n in "01"]
    for task in [start("run", spec, f"out={spec.parent}/run", env=environment) for environment in tasks]:
        finish(task)
    assert_same_run(spec.parent / "run", run(spec, "straight"), tolerance=1e-4)


@pytest.mark.parametrize("launcher", ["own", pytest.param("torchrun", marks=pytest.mark.thorough)])
def test_a_divergence_is_not_restarted(spec, launcher):
    arguments = "run", spec, f"out={spec.parent}/run", "mesh.dp=2", "train.steps=30", *DIVERGING
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=3", "-m", "ftrain_cli"]
    process = start(*arguments, launcher=torchrun) if launcher == "torchrun" else start(*arguments, "train.restarts=3")
    output = finish(process, status=1)
    assert "not finite" in output and output.count("Training ") == 1


def test_ranks_meet_again_when_only_one_agent_has_counted_a_restart(tmp_path):
    (script := tmp_path / "ranks.py").write_text("""
import os, pathlib, time
from ftrain.runtime.rendezvous import meet
store, rank, size = meet("env://", 60)
is_first = not (mark := pathlib.Path(f"started-{rank}")).exists()
mark.touch()
store.set(str(rank), str(is_first))
assert store.get(str(1 - rank)).decode() == str(is_first)
if is_first:
    os._exit(1) if rank else time.sleep(100)
print("met")
""")
    assert all("met" in finish(agent) for agent in two_agents(script, cwd=tmp_path))


@pytest.mark.thorough
def test_ranks_save_and_stop_when_a_signal_ends_torchrun(spec):
    out, torchrun = spec.parent / "run", [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "ftrain_cli"]
    process = start("run", spec, f"out={out}", "mesh.dp=2", "train.steps=9999", launcher=torchrun)
    wait_until(lambda: len(lines(out)) > 2, process)
    process.send_signal(signal.SIGUSR1)
    assert "which is saved" in finish(process, -signal.SIGUSR1)
    assert checkpoints(out)[-1] == f"step-{len(lines(out)):08}"


def test_a_run_whose_reader_has_gone_goes_on_and_saves_at_a_hang_up(spec):
    out = spec.parent / "run"
    process = start("run", spec, f"out={out}", "train.steps=9999", "log.every=1")
    wait_until(lambda: lines(out), process)
    process.stdout.close()
    goal = len(lines(out)) + 5
    wait_until(lambda: len(lines(out)) > goal, process)
    process.send_signal(signal.SIGINT if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else signal.SIGHUP)
    assert process.wait(60) == 0 and checkpoints(out)[-1] == f"step-{len(lines(out)):08}"


def test_what_is_typed_in_slurms_shell_waits_for_no_other_task():
    shell = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1"}
    code = "from ftrain.launch.environment import *; os.login_tty(0); adopt_slurm(); exit(10 + is_rank())"
    for more, is_rank in (({}, True), ({"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}, False)):
        ours, theirs = pty.openpty()
        assert (
            subprocess.call([sys.executable, "-c", code], stdin=theirs, env=os.environ | shell | more) == 10 + is_rank
        )
        os.close(ours), os.close(theirs)
