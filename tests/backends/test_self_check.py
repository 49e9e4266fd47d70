"""A fast kernel is compared with its plain definition in a child process, and a run does without one that fails."""

import json
import math
from unittest import mock

import pytest
import torch

import ftrain as ft
from ftrain.backends.checking import checker, child
from ftrain.backends.checking.checker import Checker
from ftrain.backends.checking.comparing import compare, relative_error
from ftrain.backends.checking.verdicts import Check, Status, Verdict
from ftrain.backends.fast_kernel import Case as KernelCase
from ftrain.backends.fast_kernel import FastKernel
from ftrain.commands.doctor import examine
from tests.support.parity import Case, assert_parity
from tests.support.planted import Planted, train_on_two_machines
from tests.support.ranks import on_ranks
from tests.support.runs import command

PASSED = Verdict(Status.PASSED, None, 0.0, 0.02)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FTRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def pretend_child(monkeypatch):
    """Stands in for the child, and notes its calls. It passes all but the kernel called "wrong"."""

    def answer(backend, device_index, checks):
        return {check: Verdict(Status.FAILED, "so") if check.kernel == "wrong" else PASSED for check in checks}

    stand_in = mock.Mock(side_effect=answer)
    monkeypatch.setattr(checker, "run_in_child", stand_in)
    return stand_in


def check_of(name, **settings):
    return Check.of(name, {"dtype": torch.float32, **settings})


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "ftrain"]


def planted_run(*uses):
    return Case(settings={"layers": 1}, options={"device": Planted(uses=uses)}, steps=2)


def test_a_wrong_kernel_and_one_that_crashes_are_named_and_the_run_has_the_right_losses(caplog, monkeypatch):
    case = planted_run("sound", "wrong", "crashing")
    assert_parity(case)
    crashing, wrong = sorted(warnings_in(caplog))
    assert '"crashing" (dtype=torch.float32) failed its self-check: it crashed (Segmentation fault' in crashing
    assert '"wrong" (dtype=torch.float32) failed its self-check: it is 0.01 away' in wrong

    # A later run starts no child, names them again, and keeps the kernel that passed.
    monkeypatch.setattr(checker, "run_in_child", None)
    block = case.compile()[1].passes.trace(case.batch(0), train=True)[1]
    operators = {str(node.target) for node in block.backward.nodes.nodes}
    assert {name for name in operators if "planted" in name} == {"ftrain.planted_sound.default"}
    assert len(warnings_in(caplog)) == 4


def test_the_wrong_kernel_would_change_the_losses_unchecked():
    case = Case(settings={"layers": 1}, options={"device": Planted(uses=("wrong",), self_checks=False)}, steps=1)
    with pytest.raises(AssertionError):
        assert_parity(case)


def test_one_rank_checks_for_each_machine_and_all_stages_drop_what_fails_on_one(tmp_path):
    case = Case(mesh={"pp": 2, "dp": 2}, rows=4, steps=2)
    results, children, operators = zip(*on_ranks(4, train_on_two_machines, case, str(tmp_path)), strict=True)
    assert_parity(case, results=results)
    assert children == (1, 0, 1, 0)
    assert operators == ({"ftrain.planted_sound.default"},) * 4


def test_only_a_kernels_own_fault_is_held_against_it(monkeypatch):
    monkeypatch.setattr(child, "CHECK_SECONDS", 3)
    passing = [check_of(name) for name in ("hanging", "killed", "out_of_memory")]
    checks = [*passing, check_of("raising"), check_of("sound")]
    verdicts = Checker(Planted(), None).verdicts(checks)
    assert [verdicts[check].status for check in checks] == [*[Status.UNCHECKED] * 3, Status.FAILED, Status.PASSED]
    assert "within 3 s" in verdicts[check_of("hanging")].reason
    assert "illegal memory access" in verdicts[check_of("raising")].reason

    with mock.patch.object(checker, "run_in_child", return_value={}) as again:
        Checker(Planted(), None).verdicts(checks)
    assert again.call_args.args[2] == passing


def test_a_child_that_cannot_start_leaves_the_run_on_plain_kernels(monkeypatch, caplog):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    assert_parity(planted_run("wrong"))
    assert '"wrong" (dtype=torch.float32) could not be checked' in warnings_in(caplog)[0]


def test_generation_checks_the_kernels_that_it_uses(pretend_child, caplog):
    init, step = planted_run("wrong").compile()
    _, plain_step = planted_run().compile()
    state = init()
    assert list(ft.generate(step, state, [1, 2], 2)) == list(ft.generate(plain_step, state, [1, 2], 2))
    assert len(warnings_in(caplog)) == pretend_child.call_count == 1


def test_a_verdict_holds_for_one_variant_and_one_set_of_software(pretend_child, monkeypatch):
    def children_after(check):
        Checker(Planted(), None).verdicts([check])
        return pretend_child.call_count

    first = check_of("sound", head_size=64, tiles=(2, 3), cap=0.0)
    assert [children_after(first), children_after(first)] == [1, 1]
    assert children_after(check_of("sound", head_size=80)) == 2
    monkeypatch.setenv("PLANTED_MACHINE", "another driver")
    assert children_after(first) == 3
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert children_after(first) == 4
    monkeypatch.setattr(Planted, "device_name", lambda self, index: "another GPU")
    assert children_after(first) == 5
    monkeypatch.setattr(checker, "_code_version", lambda backend_type: "edited")
    assert children_after(first) == 6


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"[]", b"7", b'{"status": "passed"}', "another check's"])
def test_a_corrupt_verdict_counts_as_missing(pretend_child, tmp_path, content):
    Checker(Planted(), None).verdicts([check_of("wrong")])
    (file,) = tmp_path.glob("cache/kernels/*/*")
    if isinstance(content, str):
        content = json.dumps(json.loads(file.read_text()) | {"kernel": "sound", "status": "passed"}).encode()
    file.write_bytes(content)
    assert Checker(Planted(), None).verdicts([check_of("wrong")])[check_of("wrong")].status == Status.FAILED
    assert pretend_child.call_count == 2


def test_a_cache_that_cannot_be_written_costs_one_child_a_process(pretend_child, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    for _ in range(2):
        assert Checker(Planted(), None).verdicts([check_of("sound")]) == {check_of("sound"): PASSED}
    assert pretend_child.call_count == 1


def test_one_wrong_row_in_thousands_is_an_error():
    expected = torch.randn(5000, 64, generator=torch.Generator().manual_seed(0))
    assert relative_error(expected.bfloat16().float(), expected) < 0.004
    actual = expected.clone()
    actual[17] = 0
    assert relative_error(actual, expected) > 0.5
    actual[17] = torch.nan
    assert relative_error(actual, expected) == math.inf


def test_an_access_out_of_bounds_or_a_changed_operand_is_caught():
    def deviation(function):
        case = KernelCase(function, (torch.ones(8),), plain=torch.sum)
        return compare(FastKernel(name="sum", cases=lambda: [case]), {}, "cpu")

    assert deviation(torch.sum).error == 0
    assert deviation(lambda x: x.as_strided((9,), (1,)).sum()).error == math.inf
    assert deviation(lambda x: x.sum() + x.zero_().sum()).error == 1
    with pytest.raises(IndexError, match="wrote outside"):
        deviation(lambda x: x.as_strided((9,), (1,)).fill_(1)[:8].sum())


def test_the_doctor_checks_again_what_runs_have_asked_for(pretend_child):
    Checker(Planted(), None).verdicts([check_of("sound", head_size=80)])
    kernels = {kernel["name"]: kernel for kernel in examine(Planted())["kernels"]}
    assert check_of("sound", head_size=80) in pretend_child.call_args.args[2]
    assert (kernels["sound"]["used"], kernels["wrong"]["used"]) == (True, False)


def test_the_doctor_works_on_a_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = json.loads(command("doctor", "--json").stdout)
    assert report["versions"]["torch"] == torch.__version__
    used = [kernel for kernel in report["kernels"] if kernel["used"]]
    assert len(used) >= 2
    assert all(0 < kernel["error"] < 1e-5 for kernel in used)
