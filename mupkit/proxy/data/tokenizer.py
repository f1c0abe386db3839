"""Text to tokens: its UTF-8 bytes, or a Hugging Face tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mupkit.errors import MupkitError, describe, require
from mupkit.util.files import read_json


class Tokenizer:
    """Each byte is the token of its value."""

    vocab_size = 256
    dtype = "u1"

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="replace"), self.dtype)

    def definition(self) -> str:
        """Return text that differs between tokenizers that encode differently."""
        return "bytes"

    def to_huggingface(self) -> Any:
        tokenizers = require("tokenizers", "hf")
        letters = require("transformers.convert_slow_tokenizer", "hf").bytes_to_unicode()
        vocabulary = {letter: byte for byte, letter in letters.items()}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=False
        )
        backend.decoder = tokenizers.decoders.ByteLevel()
        return require("transformers", "hf").PreTrainedTokenizerFast(tokenizer_object=backend)


@dataclass
class _Pretrained(Tokenizer):
    loaded: Any
    vocab_size: int
    dtype = "<i4"

    def encode(self, text: str) -> np.ndarray:
        ids = self.loaded.encode(text, add_special_tokens=False, verbose=False)
        return np.array(ids, self.dtype)

    def definition(self) -> str:
        if backend := getattr(self.loaded, "backend_tokenizer", None):
            return str(backend.to_str())
        return repr((type(self.loaded), sorted(self.loaded.get_vocab().items())))

    def to_huggingface(self) -> Any:
        return self.loaded


def load_tokenizer(name: str | None) -> Tokenizer:
    """Return a Hugging Face tokenizer by hub name, folder or `tokenizer.json`; by default bytes."""
    if name is None:
        return Tokenizer()
    transformers = require("transformers", "hf")
    try:
        if Path(name).is_file():
            loaded = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise MupkitError(f"Cannot load the tokenizer {name}: {describe(error)}") from error
    return _Pretrained(loaded, len(loaded))


def stated_vocabulary(path: str | None) -> int | None:
    """Return the size of a `vocab.json` or a `tokenizer.json`, or None if there is none."""
    if not (path and path.lower().endswith(".json") and Path(path).is_file()):
        return None
    content = read_json(path)
    try:
        if not isinstance(content.get("model"), dict):
            return len(content)
        added = (token["id"] + 1 for token in content.get("added_tokens", ()))
        return int(max([len(content["model"]["vocab"]), *added]))
    except (AttributeError, KeyError, TypeError) as error:
        raise MupkitError(f"{path} is neither a vocab.json nor a tokenizer.json.") from error
