"""`ftrain generate`: one process, which holds the whole model with any adapter merged in."""

from collections.abc import Iterator
from dataclasses import replace

from ftrain.core.errors import UserError
from ftrain.data.template import REPLY, Chat, Message
from ftrain.data.tokenizers import BYTES, ByteTokenizer, load_tokenizer
from ftrain.generation.batching import stream
from ftrain.generation.prompting import Prompting
from ftrain.generation.sampling import Sampling
from ftrain.interop.api import TrainedModel
from ftrain.interop.importing import open_weights
from ftrain.interop.pretrained import Pretrained
from ftrain.runtime import api


def prompting_for(run: str, weights: Pretrained, tokenizer: str | None, chat: bool | None = None) -> Prompting:
    """Returns how to prompt these weights. By default that is as the run's data was, or else by the chat template."""
    if not (name := tokenizer or weights.tokenizer) and weights.config.vocab > ByteTokenizer.size:
        raise UserError(
            f"{run} has no tokenizer, as its ids came ready made. Name the one that made them, with --tokenizer "
            "or for predict with data.tokenizer."
        )
    loaded = load_tokenizer(name or BYTES, weights.template)
    as_chat = next(each for each in (chat, weights.chat, loaded.template is not None) if each is not None)
    return Prompting(loaded, as_chat, weights.config.vocab, weights.hints)


class Writer:
    """A loaded model that continues texts. As a chat model, it remembers the conversation."""

    def __init__(
        self,
        run: str,
        sampling: Sampling,
        *,
        system: str | None = None,
        chat: bool | None = None,
        tokenizer: str | None = None,
        base: str | None = None,
        code: str | None = None,
        precision: str = "auto",
        compile: bool = False,
    ) -> None:
        weights = open_weights(run, base, code).merged()
        if weights.config.is_classifier:
            raise UserError(f"{run} is a classifier, which writes no text. Use `ftrain predict`.")
        self.prompting = prompting_for(run, weights, tokenizer, chat)
        if weights.tensors() is None:
            raise UserError(f"{run} has a config and no weights. Give a run's folder.")
        if system and not self.prompting.chat:
            raise UserError(
                f"--system is part of a chat, and {run} is prompted with raw text. Remove it, or add --chat."
            )
        self.sampling, self.messages = (
            replace(sampling, stop=self.prompting.stop),
            [Message("system", system)] if system else [],
        )
        trained = TrainedModel(weights)
        init, self._step = api.compile(replace(trained.model, trainable=()), precision=precision, compile=compile)
        self._state = init(weights=trained)

    def reply(self, text: str) -> Iterator[str]:
        """Yields the continuation of `text`, or the reply to it, piece by piece as it is made."""
        prompting, asked = self.prompting, Message("user", text.encode(errors="replace").decode())
        ids = prompting.encode(Chat([*self.messages, asked]) if prompting.chat else text)
        tokens = stream(self._step, self._state, [ids], self.sampling, rows=1, first=len(self.messages) // 2)
        pieces = []
        for piece in prompting.spell(ids, (token.id for token in tokens if token.id not in prompting.stop)):
            pieces.append(piece)
            yield piece
        self.messages += [asked, Message(REPLY, "".join(pieces))] if prompting.chat else []
