"""Runs on instructions, and the commands that follow them."""

import json
import shutil

import pytest

import ftrain as ft
from tests.support.runs import assert_same_run, checkpoints, invoke, lines, run
from tests.support.sources import TEMPLATE, chat_tokenizer, write_records

ANSWERS = {"1+1": "two", "2+2": "four", "5+5": "ten", "6+6": "twelve", "0+1": "one", "4+4": "eight", "3+3": "six"}
SPEC = """
model = {name = "llama", layers = 1, width = 32}
data = {train = "sums.jsonl", valid = "copy.jsonl", tokenizer = "tokenizer", seq_len = 64}
train = {epochs = 2, batch = 4, compile = false, device = "cpu"}
optimizer.lr = 0.02
"""


def write_sums(folder, count=7):
    chat_tokenizer(folder / "tokenizer")
    for name in ("sums.jsonl", "copy.jsonl"):
        write_records(folder / name, [{"prompt": q, "completion": a} for q, a in list(ANSWERS.items())[:count]])
    (folder / "spec.toml").write_text(SPEC)
    return folder / "spec.toml"


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sums")
    out = run(write_sums(folder), "run", "train.steps=120", "eval.prompts=['6+6']", "eval.every=0")
    shutil.rmtree(folder / "tokenizer")
    return out


def test_an_overfitted_model_answers_and_stops_though_its_padding_is_the_end_token(overfitted):
    records = [{"prompt": "", "completion": "x"}, *({"prompt": q, "completion": "unread"} for q in ANSWERS)]
    printed = invoke("predict", overfitted, write_records(overfitted.parent / "asked.jsonl", records))
    assert [json.loads(line) for line in printed.splitlines()] == [{"completion": a} for a in (None, *ANSWERS.values())]
    assert json.loads((overfitted / "samples.jsonl").read_text()) == {"step": 120, "prompt": "6+6", "text": "twelve"}
    assert invoke("generate", overfitted, "--prompt", "2+2") == "four\n"


def test_eval_repeats_the_runs_validation_and_counts_the_targets(overfitted):
    found = json.loads(invoke("eval", overfitted, "--json"))
    assert found["loss"] == pytest.approx(lines(overfitted, "valid_loss")[-1]["valid_loss"], abs=1e-6)
    assert (found["step"], found["targets"]) == (120, sum(len(answer) + 1 for answer in ANSWERS.values()))


def test_a_new_template_is_the_runs_own_and_ends_the_exports_replies(tmp_path):
    run(spec := write_sums(tmp_path), "run", "train.steps=1")
    chat_tokenizer(tmp_path / "tokenizer", template := TEMPLATE.replace("{{ eos_token }}", "<|pad|>"))
    invoke("export", run(spec, "run", "train.steps=1", "checkpoint.resume=never"), tmp_path / "hf")
    assert json.loads((tmp_path / "hf/tokenizer_config.json").read_text())["chat_template"] == template
    assert json.loads((tmp_path / "hf/config.json").read_text())["eos_token_id"] == [258, 257]


def test_eval_refuses_a_share_of_data_that_has_changed(tmp_path):
    out = run(write_sums(tmp_path), "run", "train.steps=1", "data.valid=0.3")
    assert "perplexity" in invoke("eval", out)
    write_sums(tmp_path, count=6)
    with pytest.raises(ft.UserError, match="has changed since"):
        invoke("eval", out)


def test_prepare_marks_what_carries_loss_and_counts_the_overlong(tmp_path):
    output = invoke("prepare", write_sums(tmp_path), "data.shuffle=false", "data.seq_len=28", "--show", "1")
    assert "[assistant][[two<|eos|>]]" in output and "2 overlong examples" in output


@pytest.mark.parametrize("count", [1, 5, 7])
def test_rows_that_do_not_divide_among_ranks_validate_as_on_one(tmp_path, count):
    spec, settings = write_sums(tmp_path, count), ["data.pack=false", "train.steps=1"]
    sharded, alone = (lines(run(spec, f"run{n}", f"mesh.fsdp={n}", *settings), "valid_loss") for n in (4, 1))
    assert [line["valid_loss"] for line in sharded] == pytest.approx([line["valid_loss"] for line in alone], abs=1e-4)


def test_a_mix_resumes_as_it_would_have_run_and_refuses_other_weights(tmp_path):
    spec = write_sums(tmp_path)
    (tmp_path / "text.txt").write_text("some words " * 30)
    mix = f"data.train=[{{path='{tmp_path}/sums.jsonl',weight=2}},{{path='{tmp_path}/text.txt'}}]"
    straight = run(spec, "straight", mix)
    run(spec, "run", mix, "train.stop_at=3")
    assert_same_run(run(spec, "run", mix), straight)
    with pytest.raises(ft.UserError, match=r"data\.train differs"):
        run(spec, "run", mix.replace("weight=2", "weight=3"))


def test_an_epoch_can_end_with_a_checkpoint_and_a_summary_and_tokens_leave_out_padding(tmp_path, capsys):
    out = run(write_sums(tmp_path), "run", "data.pack=false", "train.batch=2", "checkpoint.every=epoch")
    assert checkpoints(out) == ["step-00000004", "step-00000007"]
    assert "epoch 1 ended at step 4" in capsys.readouterr().out
    assert lines(out)[-1]["tokens"] == 2 * sum(len(f"^[user]{q}$\n\n[assistant]{a}") for q, a in ANSWERS.items())
