"""Chats with tools, reasoning and history, on our own templates and on the real ones that TRL ships."""

import json
import random
import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet
import pytest
import sentencepiece
from transformers import AutoTokenizer

import ftrain as ft
from ftrain.data.template import with_defaults
from ftrain.data.tokenizers import load_tokenizer
from tests.support.sources import chat, chat_tokenizer, opened, pairs, spelled, write_records

TOOL = {
    "name": "tide",
    "description": "At a port",
    "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
}
CALL = {"name": "tide", "arguments": {"port": "Oban"}}
CALLING = (
    "{{ tools | tojson if tools is not none else '' }}{% for m in messages %}<{{ m.name or m.role }}>"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content and loop.last }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


@pytest.fixture
def calling(tmp_path):
    return chat_tokenizer(tmp_path / "t", CALLING)


def test_every_spelling_of_a_tool_call_gives_the_same_example(tmp_path, calling):
    def said(*turns, **columns):
        return {
            "messages": [{"role": "user", "content": "Tide?"}, *turns, {"role": "assistant", "content": "Four."}]
        } | columns

    as_text, result = CALL | {"arguments": json.dumps(CALL["arguments"])}, {"role": "tool", "content": "4 m"}
    wrapped = [{"type": "function", "function": TOOL}]
    shared = [("human", "Tide?"), ("function_call", json.dumps(CALL)), ("observation", "4 m"), ("gpt", "Four.")]
    records = [
        said({"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]}, result, tools=wrapped),
        said({"role": "assistant", "tool_calls": [{"function": as_text}]}, result, tools=json.dumps(wrapped)),
        said({"role": "assistant", "tool_calls": [{"name": "tide", "args": CALL["arguments"]}]}, result, tools=[TOOL]),
        said({"role": "assistant", "function_call": as_text}, result | {"role": "function"}, functions=[TOOL]),
        {"conversations": [{"from": a, "value": b} for a, b in shared], "tools": json.dumps([TOOL])},
    ]
    call = json.dumps(CALL)
    text = f"{json.dumps(wrapped)}<user>Tide?<|eos|><assistant>{call}<|eos|><tool>4 m<|eos|><assistant>Four."
    assert spelled(write_records(tmp_path / "a.jsonl", records), calling) == [(text, f"{call}<|eos|>Four.<|eos|>")] * 5
    other = said({"role": "assistant", "tool_calls": [{"function": {"name": "b", "arguments": {"c": "d"}}}]}, result)
    pyarrow.parquet.write_table(pa.Table.from_pylist([records[1] | {"tools": None}, said()]), tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pa.Table.from_pylist([records[0], other]), tmp_path / "b.parquet")
    assert [spelled(tmp_path / f"{name}.parquet", calling)[0][1] for name in "ab"] == [f"{call}<|eos|>Four.<|eos|>"] * 2
    for tokenizer in (load_tokenizer("bytes"), chat_tokenizer(tmp_path / "plain")):
        with pytest.raises(ft.UserError, match=r"line 1: .*tools.*data\.template"):
            opened(tmp_path / "a.jsonl", tokenizer)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_that_a_template_drops_from_earlier_turns_is_learned_in_an_example_of_its_own(tmp_path, calling, key):
    record = chat("a", "b", "c", "d")
    record["messages"][0]["name"], record["messages"][1][key], record["messages"][3][key] = "Ann", "hm", "so"
    assert spelled(write_records(tmp_path / "a.jsonl", [record]), calling) == [
        ("<Ann>a<|eos|><assistant>(hm)b", "(hm)b<|eos|>"),
        ("<Ann>a<|eos|><assistant>b<|eos|><user>c<|eos|><assistant>(so)d", "(so)d<|eos|>"),
    ]
    assert [len(each) for each in opened(write_records(tmp_path / "b.jsonl", [record] * 3), calling).split(0.1)] == [
        4,
        2,
    ]


def test_history_is_learned_and_a_reply_that_is_marked_is_not(tmp_path, calling):
    marked = [chat("a", "bad", "c", "d") for _ in range(3)]
    for record, mark in zip(marked, ({"weight": 0}, {"train": False}, {"mask": True}), strict=True):
        record["messages"][1] |= mark
    alpaca = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}
    records = [alpaca, *marked, chat("a", "bad") | {"label": False}, chat("a", "d") | {"label": True}]
    found = spelled(file := write_records(tmp_path / "a.jsonl", records), calling)
    assert found[0] == (
        "<system>s<|eos|><user>a<|eos|><assistant>b<|eos|><user>c<|eos|><assistant>d",
        "b<|eos|>d<|eos|>",
    )
    assert [learned for _, learned in found[1:]] == ["d<|eos|>"] * 4 and opened(file, calling).skipped == 1


def test_a_template_takes_arguments_from_the_spec_and_from_a_record(tmp_path):
    template = "\n{{ mood }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    records = [chat("a", "b"), chat("a", "b") | {"chat_template_kwargs": {"mood": "sad"}}]
    tokenizer = chat_tokenizer(tmp_path / "t", with_defaults(template, {"mood": "glad"}))
    found = spelled(write_records(tmp_path / "a.jsonl", records), tokenizer)
    assert [text for text, _ in found] == ["\nglada<|eos|>b", "\nsada<|eos|>b"]
    with pytest.raises(ft.UserError, match="does not read"):
        with_defaults(template, {"enable_thinking": False})


def test_special_tokens_in_peoples_text_are_counted(tmp_path, calling):
    for name, records in (
        ("chats", [chat("a", "b"), chat("<|eos|>", "b")]),
        ("texts", [{"text": "a"}, {"text": "<|bos|>"}]),
    ):
        (note,) = opened(write_records(tmp_path / name, records), calling).notes
        assert note.startswith("1 texts spell a special token") and note.endswith("line 2).")


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_takes_a_template_and_added_tokens(tmp_path, legacy):
    (tmp_path / "a.txt").write_text("to be or not to be that is the question\n" * 20)
    options = {"vocab_size": 290, "byte_fallback": True, "model_type": "bpe", "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        input=tmp_path / "a.txt", model_prefix=tmp_path / "tokenizer", minloglevel=2, **options
    )
    template = "{% for m in messages %}<turn>{{ m.content }}</s>{% endfor %}{{ '<turn>' if add_generation_prompt }}"
    added = {"290": {"content": "<turn>", "special": True, "normalized": False}}
    settings = {"chat_template": template, "legacy": legacy, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizer"}))
    record, ours = chat("to be né", "that is"), load_tokenizer(str(tmp_path))
    ((inputs, targets),) = pairs(write_records(tmp_path / "a.jsonl", [record]), ours)
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    text = "".join(own.id_to_piece(id) if id < 290 else "<turn>" for id in [*inputs, targets[-1]])
    assert text == "<turn>_to▁be▁n<0xC3><0xA9></s><turn>_that▁is</s>".replace("_", "▁" * legacy)
    assert ours.decode([id for id in targets if id >= 0]) == "that is</s>"


# The end of a turn; and whether the template has a system text, tools, and a key for reasoning.
REAL = {
    "llama3_1": ("<|eot_id|>", "system tools"),
    "llama3_2": ("<|eot_id|>", "system tools"),
    "qwen2_5": ("<|im_end|>", "system tools"),
    "qwen3": ("<|im_end|>", "system tools reasoning"),
    "mistral_7b_v0_3": ("</s>", "tools"),
    "mistral_nemo": ("</s>", "tools"),
    "gemma3": ("<end_of_turn>", "system"),
    "phi3": ("<|end|>", "system"),
    "phi4": ("<|im_end|>", "system"),
    "smollm3": ("<|im_end|>", "system"),
    "deepseek_r1_distill": ("<\uff5cend\u2581of\u2581sentence\uff5c>", ""),
}


def random_chat(chance):
    """Each text is a word of its own, which begins with A if the assistant is to learn it."""
    numbers = iter(range(10, 99))

    def word(letter):
        return f"{letter}x{next(numbers)}" + chance.choice(["", " é", '\n"b"'])

    has = {name for name in ("system", "tools", "reasoning") if chance.random() < 0.35}
    messages = [{"role": "system", "content": word("S")}] * ("system" in has)
    for _ in range(chance.randint(1, 3)):
        messages.append({"role": "user", "content": word("U")})
        if "tools" in has:
            call = {
                "id": "abcdefghi",
                "type": "function",
                "function": {"name": "tide", "arguments": {"port": word("A")}},
            }
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": "abcdefghi", "content": word("T")})
        messages.append({"role": "assistant", "content": word("A")})
    messages[-1] |= {"reasoning_content": word("A")} if "reasoning" in has else {}
    return has, {"messages": messages} | ({"tools": [{"type": "function", "function": TOOL}]} if "tools" in has else {})


@pytest.mark.parametrize("name", REAL)
def test_real_templates_give_transformers_tokens_with_loss_on_the_assistants_or_are_refused(
    tmp_path, name, thorough, monkeypatch
):
    template = (Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text()
    (end, can), chance = REAL[name], random.Random(name)
    chat_tokenizer(tmp_path / "t", template)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "t")
    theirs.add_special_tokens({"eos_token": end})
    theirs.add_tokens(re.findall(r"<[|\uff5c][^<>]+>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template), special_tokens=True)
    theirs.save_pretrained(tmp_path / "t")
    ours = load_tokenizer(str(tmp_path / "t"))
    monkeypatch.setattr(
        "transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: date(2025, 1, 1))
    )
    for number in range(200 if thorough else 16):
        has, record = random_chat(chance)
        file = write_records(tmp_path / f"{number}.jsonl", [record])
        # R1 prompts with an open thought, and takes every thought out of a chat.
        if not can or has - {*can.split()}:
            with pytest.raises(ft.UserError, match=r"data\.template"):
                pairs(file, ours)
            continue
        ((inputs, targets),) = pairs(file, ours)
        options = {"tools": record.get("tools")}
        expected = theirs.apply_chat_template(record["messages"], **options)["input_ids"]
        assert [*inputs, targets[-1]] == expected[: len(inputs) + 1] and len(expected) - len(inputs) < 4
        learned, said = theirs.decode([id for id in targets if id >= 0]), json.dumps(record)
        assert sorted(re.findall(r"[A-Z]x\d\d", learned)) == sorted(re.findall(r"Ax\d\d", said))
        assert learned.count(end) == said.count('"assistant"') and not re.search("assistant|model|INST", learned)
        prompt = theirs.apply_chat_template(record["messages"][:-1], add_generation_prompt=True, **options)["input_ids"]
        assert inputs[: len(prompt)] == prompt and targets[len(prompt) - 2] < 0 <= min(targets[len(prompt) - 1 :])


def test_a_key_that_the_template_never_names_is_told_of_or_refused(tmp_path, calling):
    def with_key(name, /, **key):
        (record := chat("a", "b"))["messages"][0].update(key)
        return opened(write_records(tmp_path / name, [record]), calling)

    assert with_key("a.jsonl", name="Ann", mood="glad").notes == ["These fields are not read: mood."]
    with pytest.raises(ft.UserError, match="'images' bears on"):
        with_key("b.jsonl", images=["a.png"])
    with pytest.raises(ft.UserError, match="its label is 0"):
        opened(write_records(tmp_path / "c.jsonl", [chat("a", "b") | {"label": 0}]))
