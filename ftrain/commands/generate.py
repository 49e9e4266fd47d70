"""`ftrain generate`: one process, which holds the whole model with any adapter merged in."""

from collections.abc import Iterator
from dataclasses import replace

from ftrain.core.errors import UserError
from ftrain.data.tokenizers import BYTES, ByteTokenizer, load_tokenizer
from ftrain.generation import Sampling
from ftrain.generation.batching import stream
from ftrain.generation.prompting import Prompting
from ftrain.interop.api import TrainedModel
from ftrain.interop.importing import open_weights
from ftrain.runtime import api


def continue_text(
    run: str,
    prompt: str,
    sampling: Sampling,
    *,
    chat: bool | None = None,
    tokenizer: str | None = None,
    base: str | None = None,
    code: str | None = None,
    compile: bool = False,
) -> Iterator[str]:
    """Loads a run's model, and yields its continuation of `prompt` piece by piece as it is generated."""
    weights = open_weights(run, base, code).merged()
    config = weights.config
    if config.is_classifier:
        raise UserError(f"{run} is a classifier, which writes no text. Use `ftrain eval`, or export it.")
    if not (name := tokenizer or weights.tokenizer) and config.vocab > ByteTokenizer.size:
        raise UserError(
            f"{run} has no tokenizer, as its ids came ready made. Name the one that made them: --tokenizer."
        )
    if weights.tensors() is None:
        raise UserError(f"{run} has a config and no weights. Give a run's folder.")
    loaded = load_tokenizer(name or BYTES, weights.template)
    as_chat = next(each for each in (chat, weights.chat, loaded.template is not None) if each is not None)
    prompting = Prompting(loaded, as_chat, config.vocab, weights.hints)
    ids, trained = prompting.encode(prompt), TrainedModel(weights)
    init, step = api.compile(replace(trained.model, trainable=()), compile=compile)
    tokens = stream(step, init(weights=trained), [ids], replace(sampling, stop=prompting.stop), rows=1)
    return prompting.spell(ids, (token.id for token in tokens if token.id not in prompting.stop))
