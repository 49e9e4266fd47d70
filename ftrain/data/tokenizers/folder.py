"""What transformers' AutoTokenizer reads beside a tokenizer's main file: names, added tokens and a template."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shutil import copyfile
from typing import Any

from ftrain.core.errors import Unavailable
from ftrain.data.tokenizers.base import CONFIG, TEMPLATE
from ftrain.files.hub import model_file
from ftrain.files.text import read_json, read_text

NAMES = tuple(f"{each}_token" for each in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))

_MAP, _ADDED = "special_tokens_map.json", "added_tokens.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Folder:
    """The configuration files that accompany a tokenizer's main file."""

    home: str
    """The local folder or hub repository that holds the files."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of tokenizer_config.json.

        The older special_tokens_map.json and added_tokens.json are merged in only if it does not list the added tokens.
        """
        settings = self._json(CONFIG)
        if "added_tokens_decoder" not in settings:
            settings |= {name: each for name, each in self._json(_MAP).items() if each}
            special = set(map(content_of, _named(settings)))
            added = {id: {"content": text, "special": text in special} for text, id in self._json(_ADDED).items()}
            settings["added_tokens_decoder"] = added
        return settings

    @property
    def template(self) -> str | None:
        template = read_text(file) if (file := model_file(self.home, TEMPLATE)) else self.settings.get("chat_template")
        if isinstance(template, list):
            template = next((each["template"] for each in template if each.get("name") == "default"), None)
        return template or None

    def added(self) -> Iterator[tuple[int | None, str, dict[str, bool]]]:
        """Yields each added or special token's id (None if no id is stated), its text and its flags."""
        for id, token in sorted((int(id), token) for id, token in self.settings["added_tokens_decoder"].items()):
            yield id, token["content"], {flag: token[flag] for flag in _FLAGS if flag in token}
        for token in _named(self.settings):
            flags = {flag: token[flag] for flag in _FLAGS if flag in token} if isinstance(token, dict) else {}
            yield None, content_of(token), flags | {"special": True}

    def copy(self, target: Path, *others: str) -> None:
        """Copies the configuration files, and the files named in `others`, into `target`.

        Training does not need `others`, so they may never have been downloaded, and are skipped if the hub is out of
        reach.
        """
        for name in (CONFIG, _MAP, _ADDED, *others):
            with suppress(Unavailable) if name in others else nullcontext():
                if file := model_file(self.home, name):
                    copyfile(file, target / name)

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(file) if (file := model_file(self.home, name)) else {}


def content_of(token: Any) -> str:
    """Returns the text of a token, which a config gives either as a string or as a dict."""
    return token["content"] if isinstance(token, dict) else token


def _named(settings: dict[str, Any]) -> list[Any]:
    extra = [settings.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens")]
    listed = (token for each in extra for token in (each.values() if isinstance(each, dict) else each))
    return [*filter(None, map(settings.get, NAMES)), *listed]
