"""All that a model's folder holds means what it does to transformers and PEFT, on the way in and out."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ftrain as ft
from ftrain.data.chat import encode_question
from ftrain.data.tokenizers import load_tokenizer
from ftrain.interop.exporting import export
from ftrain.interop.importing import open_weights
from ftrain.spec.loading import load_spec
from ftrain.spec.notes import notes_on
from ftrain.spec.resolving import resolve
from tests.support.outside import (
    assert_same_logits,
    imported,
    load_transformers,
    our_logits,
    random_model,
    random_transformers_model,
)
from tests.support.runs import assert_same_run, invoke, lines, run
from tests.support.sources import BYTES, TEMPLATE, chat, write_records

SPEC = """
model.weights = "base"
data = {train = "a.jsonl", seq_len = 64}
train = {steps = 2, batch = 2, compile = false, device = "cpu"}
optimizer.lr = 0.02
"""
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "soup", "was", "good", "cold", "##ish"]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def spec(tmp_path):
    """On a Llama in bf16 with a tokenizer of bytes, which has no template."""
    model = random_model("llama", transformers.AutoModelForCausalLM, vocab_size=259, attention_dropout=0.1, mine=1)
    model.bfloat16().save_pretrained(tmp_path / "base")
    BYTES.export(tmp_path / "base")
    write_records(tmp_path / "a.jsonl", [chat("Colour?", "Blue.")])
    (tmp_path / "spec.toml").write_text(SPEC)
    return tmp_path / "spec.toml"


@pytest.fixture
def bert_spec(spec):
    shutil.rmtree(base := spec.parent / "base")
    random_model("bert", transformers.AutoModelForPreTraining, vocab_size=len(WORDS)).save_pretrained(base)
    (base / "vocab.txt").write_text("\n".join(WORDS))
    return spec


def others(value):
    if isinstance(value, dict):
        return [value | {key: other} for key, each in value.items() for other in others(each)] or [{"q_proj": 2}]
    if isinstance(value, bool | None):
        return [not value, *[3, "other"] * (value is None)]
    if isinstance(value, int | float):
        return [value * 2 or 1, value // 2 if isinstance(value, int) else value / 9, None]
    return [value[:1], []] if isinstance(value, list) else ["relu", "gelu", "all", "pissa"]


def assert_followed_or_refused(file, ours, theirs, also=()):
    original, outcomes = json.loads(file.read_text()), set()
    # It says which head is wanted.
    varied = [(key, each) for key, each in original.items() if key != "architectures"]
    for key, value in [*((key, other) for key, each in varied for other in others(each)), *also]:
        file.write_text(json.dumps(original | {key: value}))
        try:
            found = ours()
        except ft.UserError:
            outcomes.add("refused")
            continue
        try:
            expected = theirs()
        except Exception:
            continue
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max(), (key, value)
        outcomes.add("followed")
    assert len(outcomes) == 2


TOKENS = torch.randint(2, 101, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "family",
    [
        "qwen2",
        *(
            pytest.param(each, marks=pytest.mark.thorough)
            for each in ["gpt2", "llama3", "mistral", "qwen3", "bert", "roberta"]
        ),
    ],
)
@torch.no_grad()
def test_any_one_key_of_a_config_is_followed_or_refused(tmp_path, family):
    is_encoder = family.endswith(("bert", "berta"))
    task = AutoModelForSequenceClassification if is_encoder else transformers.AutoModelForCausalLM
    (random_model(family, task, vocab_size=101) if is_encoder else random_transformers_model(family)).save_pretrained(
        tmp_path
    )
    assert_followed_or_refused(
        tmp_path / "config.json",
        lambda: our_logits(*imported(tmp_path), TOKENS)[:, 0 if is_encoder else slice(None)],
        lambda: task.from_pretrained(tmp_path, dtype=torch.float32).eval()(TOKENS).logits,
        [
            ("sliding_window", 4),
            ("is_causal", False),
            ("is_causal", True),
            ("partial_rotary_factor", 0.5),
            ("rope_theta", 7.0),
        ],
    )


@torch.no_grad()
def test_any_one_key_of_an_adapters_config_is_followed_or_refused(tmp_path):
    random_transformers_model("llama2").save_pretrained(base := tmp_path / "base")
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", modules_to_save=["model.norm"])
    (model := peft.get_peft_model(load_transformers(base), config)).model.model.norm.weight.mul_(2)
    model.save_pretrained(adapter := tmp_path / "adapter")
    edit(adapter / "adapter_config.json", init_lora_weights=True)
    assert_followed_or_refused(
        adapter / "adapter_config.json",
        lambda: our_logits(*imported_with(base, adapter), TOKENS),
        lambda: peft.PeftModel.from_pretrained(load_transformers(base), adapter).eval()(TOKENS).logits,
        [
            ("layers_to_transform", [0]),
            ("layers_to_transform", 0),
            ("exclude_modules", ["q_proj"]),
            ("init_lora_weights", "olora"),
        ],
    )


def imported_with(base, adapter):
    weights = open_weights(str(adapter), base=str(base)).merged()
    model, tensors = weights.config.build(), weights.tensors()
    return model, ft.tree.map_with_path(lambda path, _: tensors[path].whole(), model.params)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama2", "llama3"], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("vocab", "options"),
    [
        (104, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (104, {"target_modules": ["embed_tokens", "q_proj"]}),
        (99, {}),
        (101, {"modules_to_save": ["embed_tokens"]}),
        (101, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (101, {"target_modules": ["embed_tokens", "lm_head"]}),
        (101, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_an_adapter_as_peft_writes_it_gives_pefts_logits(tmp_path, family, vocab, options):
    random_transformers_model(family).save_pretrained(base := tmp_path / "base")
    (model := load_transformers(base)).resize_token_embeddings(vocab)
    theirs = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)).eval()
    for weight in (each for each in theirs.parameters() if each.requires_grad):
        torch.nn.init.normal_(weight, std=0.2)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(*imported(tmp_path / "adapter"), theirs)
    assert_same_logits(*imported(tmp_path / "adapter", merged=False), theirs)
    assert_same_logits(*imported(shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)), theirs)


def test_an_export_is_its_source_with_new_weights_and_the_format_that_it_learned(spec):
    sampling = {"do_sample": True, "temperature": 0.7, "eos_token_id": [256, 258]}
    (spec.parent / "base/generation_config.json").write_text(json.dumps(sampling))
    assert "keys that are not read: mine" in invoke("prepare", spec)
    out = run(spec, "run")
    invoke("export", out, folder := spec.parent / "hf")
    config, generation = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "generation_config"))
    assert (config["mine"], config["attention_dropout"], config["dtype"]) == (1, 0.1, "float32")
    assert generation == sampling | {"eos_token_id": [256, 258, 257, 2]}
    theirs, messages = AutoTokenizer.from_pretrained(folder), chat("a", "b", "c")["messages"]
    assert theirs.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"] == encode_question(
        "a", BYTES
    )
    assert (
        theirs.apply_chat_template(messages[:2], tokenize=False)
        == "<|bos|>### Instruction:\na\n\n### Response:b<|eos|>"
    )
    assert list(theirs("a")) == ["input_ids", "attention_mask"]
    invoke("export", out, spec.parent / "asked", "--dtype", "bf16")
    invoke("export", run(spec, "still", "optimizer.lr=0"), spec.parent / "unchanged")
    asked, unchanged, source = (
        load_file(spec.parent / name / "model.safetensors") for name in ("asked", "unchanged", "base")
    )
    torch.testing.assert_close(unchanged, source, rtol=0, atol=0)
    assert {x.dtype for x in asked.values()} == {torch.bfloat16}


@pytest.mark.parametrize("listing", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_only_a_config_lists_are_read_and_grow_the_model(spec, listing):
    base, template = spec.parent / "base", TEMPLATE.replace("eos_token", "'<|close|>'")
    if listing == "added_tokens.json":
        (base / listing).write_text('{"<|close|>": 259}')
        (base / "special_tokens_map.json").write_text('{"additional_special_tokens": ["<|close|>"]}')
    else:
        edit(base / listing, added_tokens_decoder={"259": {"content": "<|close|>", "special": True}})
    (file := spec.parent / "mine.jinja").write_text(template)
    ids = AutoTokenizer.from_pretrained(base).encode("a<|close|>")
    assert load_tokenizer(str(base)).encode_all(["a<|close|>"])[0].tolist() == ids == [97, 259]
    with pytest.raises(ft.UserError, match=r"new to the model.*train\.trainable"):
        run(spec, "lora", f"data.template={file}", "lora={}")
    export(str(run(spec, "run", f"data.template={file}", "optimizer.lr=0", "mesh.fsdp=2")), spec.parent / "hf")
    theirs = AutoTokenizer.from_pretrained(spec.parent / "hf")
    assert (theirs.encode("a<|close|>"), theirs.chat_template) == (ids, template)
    before, after = (load_transformers(each).lm_head.weight for each in (base, spec.parent / "hf"))
    torch.testing.assert_close(after, torch.cat([before, before.mean(0, keepdim=True)]))


def test_a_streams_documents_begin_as_a_text_does_unless_the_run_is_older_than_that(spec):
    theirs = AutoTokenizer.from_pretrained(spec.parent / "base", add_bos_token=True)
    theirs.save_pretrained(spec.parent / "base")
    write_records(spec.parent / "a.jsonl", [{"text": text} for text in ("ab", "<|bos|>c", "def")])
    settings = "data.seq_len=4", "data.shuffle=false"
    first = resolve(load_spec(spec, settings)).train_batch(0)["tokens"].flatten().tolist()
    assert first == [*theirs.encode("ab"), 257, 256, 99, 257, 256]
    file = run(spec, "old", *settings, "data.bos=false", "train.stop_at=1") / "spec.toml"
    file.write_text(file.read_text().replace("bos = false\n", ""))
    assert_same_run(run(spec, "old", *settings), run(spec, "straight", *settings, "data.bos=false"))


def test_a_bert_with_a_bare_vocabulary_learns_pairs_as_transformers_reads_them(bert_spec):
    texts = [("The soup", "was coldish"), ("good", "the soup was good"), ("the soup was good good good", "cold soup")]
    records = [{"premise": a, "hypothesis": b, "label": n % 2} for n, (a, b) in enumerate(texts)]
    valid = write_records(bert_spec.parent / "b.jsonl", records)
    write_records(bert_spec.parent / "a.jsonl", records)
    out = run(bert_spec, "run", f"data.valid={valid}", "data.seq_len=8", "mesh.tp=2")
    export(str(out), folder := bert_spec.parent / "hf")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    assert (tokenizer.cls_token, tokenizer.sep_token, tokenizer.mask_token) == ("[CLS]", "[SEP]", "[MASK]")
    batch = tokenizer(texts, padding=True, truncation=True, max_length=8, return_tensors="pt")
    assert dict(AutoTokenizer.from_pretrained(bert_spec.parent / "base")(*texts[0])) == dict(tokenizer(*texts[0]))
    loss = model.eval()(**batch, labels=torch.tensor([0, 1, 0])).loss
    assert lines(out, "valid_loss")[-1]["valid_loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "classes", "count"),
    [
        (["1", "1.0", "01", "0", "00", "2"], ("0", "1", "2"), 6),
        ([True, 1, False, "TRUE"], ("0", "1"), 4),
        ([True, False], ("False", "True"), 2),
        (["good", "bad", "NA", "#N/A", "nan", None], ("bad", "good"), 2),
        ([0, 1, -1], ("0", "1"), 2),
        ([1, -1], ("-1", "1"), 2),
    ],
)
def test_equal_labels_are_one_class_and_one_that_stands_for_none_is_no_class(bert_spec, labels, classes, count):
    write_records(bert_spec.parent / "a.jsonl", [{"text": "soup", "label": each} for each in labels])
    data = resolve(load_spec(bert_spec)).data
    assert data.classes == classes and (data.train.batch(range(1), 0, False)["targets"] >= 0).sum() == count
    assert any("no label" in note for note in notes_on(data)) == (count < len(labels))


def test_many_labels_that_may_stand_for_none_must_be_declared(bert_spec):
    write_records(bert_spec.parent / "a.jsonl", [{"text": "soup", "label": each} for each in [-1, 0, 1] * 20])
    with pytest.raises(ft.UserError, match=r"model\.classes"):
        resolve(load_spec(bert_spec))
    assert resolve(load_spec(bert_spec, ["model.classes=['-1','0','1']"])).data.train.parts[0].tokens == 180


def test_a_file_cannot_serve_both_training_and_validation(spec):
    (link := spec.parent / "b.jsonl").symlink_to(spec.parent / "a.jsonl")
    with pytest.raises(ft.UserError, match=r"in both data\.train and data\.valid"):
        run(spec, "run", f"data.valid={link}")


def test_a_stored_run_keeps_its_vocabulary_though_the_folder_names_a_further_token(spec):
    straight, _ = run(spec, "straight"), run(spec, "run", "train.stop_at=1")
    edit(spec.parent / "base/tokenizer_config.json", pad_token="<new>")
    assert_same_run(run(spec, "run"), straight)
