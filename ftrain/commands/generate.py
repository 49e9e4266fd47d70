"""`ftrain generate`: one process, which holds the whole model with any adapter merged in."""

from collections.abc import Iterator
from dataclasses import replace

from ftrain.backends import find_backend
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.precision import PRECISIONS
from ftrain.data.tokenizers import BYTES, ByteTokenizer, load_tokenizer
from ftrain.generation import CachedDecoder, Sampling
from ftrain.generation.prompting import Prompting
from ftrain.interop.importing import open_weights
from ftrain.runtime.graph_cache import choose_compiler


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
    weights, backend = open_weights(run, base, code).merged(), find_backend()
    config = weights.config
    if config.is_classifier:
        raise UserError(f"{run} is a classifier, which writes no text. Use `ftrain eval`, or export it.")
    if not (name := tokenizer or weights.tokenizer) and config.vocab > ByteTokenizer.size:
        raise UserError(
            f"{run} has no tokenizer, as its ids came ready made. Name the one that made them: --tokenizer."
        )
    if (tensors := weights.tensors()) is None:
        raise UserError(f"{run} has a config and no weights. Give a run's folder.")
    loaded = load_tokenizer(name or BYTES, weights.template)
    as_chat = next(each for each in (chat, weights.chat, loaded.template is not None) if each is not None)
    prompting = Prompting(loaded, as_chat, config.vocab, weights.hints)
    ids, model, dtype = prompting.encode(prompt), config.build(), PRECISIONS[backend.precision].compute
    params = tree.map_with_path(lambda path, _: tensors[path].whole(dtype).to(backend.device), model.params)
    decoder = CachedDecoder(model, params, choose_compiler(compile, backend))
    return prompting.spell(ids, replace(sampling, stop=prompting.stop).continuation(decoder, ids))
