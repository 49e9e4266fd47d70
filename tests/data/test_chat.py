import json

import pytest
from transformers import AutoTokenizer

import ftrain as ft
from ftrain.data.chat import encode_question
from ftrain.data.tokenizers import load_tokenizer
from tests.support.outside import hub_model, shared_file
from tests.support.sources import BYTES, chat, chat_tokenizer, pairs, spelled, write_records

ECHO = chat("Say yes", "yes", "yes", " no ", "left unanswered")


def test_only_replies_and_their_end_tokens_carry_loss_though_the_user_says_the_same(tmp_path):
    file, tokenizer = write_records(tmp_path / "a.jsonl", [ECHO]), chat_tokenizer(tmp_path / "t")
    ((inputs, targets),) = pairs(file, tokenizer)
    assert inputs.count(tokenizer.bos) == 1
    marked = "".join(tokenizer.decode([id]) if id >= 0 else "_" for id in targets)
    assert (
        marked
        == "_" * len("[user]Say yes$\n\n[assistant]")
        + "yes<|eos|>"
        + "_" * len("\n\n[user]yes$\n\n[assistant]")
        + "no<|eos|>"
    )


def test_without_a_template_a_chat_has_headings_and_a_question_is_its_start(tmp_path):
    turns = [{"from": "system", "value": "Be brief"}, {"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    file = write_records(tmp_path / "a.jsonl", [{"conversations": turns + turns[1:]}, chat("a", "b")])
    turn = "### Instruction:\na\n\n### Response:b"
    assert spelled(file)[0] == (f"<|bos|>### System:\nBe brief\n\n{turn}<|eos|>\n\n{turn}", "b<|eos|>b<|eos|>")
    assert encode_question("a", BYTES) == pairs(file)[1][0][:-1]


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant: ' * add_generation_prompt }}",
            "<think>x</think>bc<|eos|>",
        ),
        ("{% for m in messages %}{{ m.content.split('</think>')[-1] }} {{ eos_token }}{% endfor %}", None),
        ("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ 'Hm' * add_generation_prompt }}", None),
        ("{% for m in messages if m.role != 'user' %}{{ m.content }}{{ eos_token }}{% endfor %}", None),
        ("{% for m in messages %}{% generation %}{{ m.content[-9:] }}{% endgeneration %}<|pad|>{% endfor %}", None),
        (
            "{% for m in messages %}{{ m.content.replace('</think>', '\\n</think>\\n') }}{{ eos_token }}{% endfor %}",
            "<think>x\n</think>\nb<|eos|>c<|eos|>",
        ),
        ("{{ raise_exception('No chats here') }}", None),
        ("{{ messages.__class__.__mro__ }}", None),
    ],
    ids=[
        "no end token",
        "drops reasoning",
        "prompts otherwise",
        "drops questions",
        "cuts",
        "respaces",
        "refuses",
        "leaves the sandbox",
    ],
)
def test_odd_templates_are_followed_or_refused(tmp_path, template, learned):
    file = write_records(tmp_path / "a.jsonl", [chat("why", "<think>x</think>b", "why", "c")])
    tokenizer = chat_tokenizer(tmp_path / "t", template)
    if learned:
        assert spelled(file, tokenizer)[0][1] == learned
    else:
        with pytest.raises(ft.UserError, match=r"line 1: .*template"):
            pairs(file, tokenizer)


def test_real_chats_get_the_tokens_that_transformers_gives():
    name, file = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), shared_file("conversations.jsonl")
    theirs, chats = AutoTokenizer.from_pretrained(name), map(json.loads, file.read_text().splitlines())
    for record, (inputs, targets) in zip(chats, pairs(file, load_tokenizer(name)), strict=True):
        assert [*inputs, targets[-1]] == theirs.apply_chat_template(record["messages"])["input_ids"][:-1]
        replies = [turn["content"] + "<|im_end|>" for turn in record["messages"] if turn["role"] == "assistant"]
        assert theirs.decode([id for id in targets if id >= 0]) == "".join(replies)
