"""Sources as plain lists, and a small tokenizer with a chat template."""

import json

from ftrain.data.columns import Columns
from ftrain.data.sources import Source
from ftrain.data.tokenizers import load_tokenizer

BYTES = load_tokenizer("bytes")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}{{ eos_token }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def opened(source, tokenizer=BYTES, split="train", **columns):
    return Source(str(source), Columns(**columns), split).open(tokenizer)


def tokens(source, tokenizer=BYTES, **options):
    stream = opened(source, tokenizer, **options)
    return stream.read(0, len(stream)).tolist()


def pairs(source, tokenizer=BYTES, **options):
    """Each example's inputs and targets."""
    found = opened(source, tokenizer, **options)
    return [(found.tokens[a:b].tolist(), found.targets[a:b].tolist()) for a, b, _ in found.spans]


def spelled(source, tokenizer=BYTES, **options):
    """Each example's inputs, and its targets without the ignored ones, as text."""
    found = pairs(source, tokenizer, **options)
    return [(tokenizer.decode(x), tokenizer.decode([id for id in y if id >= 0])) for x, y in found]


def labelled(source, **options):
    names = list(opened(source, **options).classes)
    return [(BYTES.decode(x), names[y[-1]]) for x, y in pairs(source, **options)]


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]}


def chat_tokenizer(folder, template=TEMPLATE):
    """Bytes, whose padding is the end token, as in many real ones."""
    folder.mkdir(exist_ok=True)
    BYTES.export(folder)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": "<|eos|>", "chat_template": template}))
    return load_tokenizer(str(folder))
