import json
import struct

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mupkit import MupkitError
from mupkit.data.corpus import Mixture, load_corpus

TEXT = "Première ligne.\nSecond line.\n" * 20


def write_pair(prefix, documents, code=8, dtype="<u2"):
    sizes = np.array([len(document) for document in documents], "<i4")
    offsets = (np.cumsum(sizes) - sizes).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(sizes) + 1)
    starts = np.arange(len(sizes) + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(
        header + sizes.tobytes() + offsets.tobytes() + starts.tobytes()
    )
    prefix.with_suffix(".bin").write_bytes(np.concatenate(documents).astype(dtype).tobytes())


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 65535), min_size=1), min_size=1),
    st.sampled_from([(8, "<u2"), (4, "<i4"), (5, "<i8")]),
    st.sampled_from([".bin", ".idx"]),
    st.floats(0, 0.99),
)
def test_token_files_read_whole_or_are_refused(tmp_path_factory, documents, kind, suffix, kept):
    prefix = tmp_path_factory.mktemp("tokens") / "corpus"
    write_pair(prefix, documents, *kind)
    for path in (prefix, prefix.with_suffix(suffix)):
        tokens = load_corpus(str(path))[:]
        assert tokens.tolist() == [token for document in documents for token in document]
    content = prefix.with_suffix(suffix).read_bytes()
    prefix.with_suffix(suffix).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(MupkitError, match="cut off"):
        load_corpus(str(prefix))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_and_json_lines_give_the_same_tokens(tmp_path, encoding, newline):
    lines = "".join(
        json.dumps({"text": line}, ensure_ascii=False) + "\n\n" for line in TEXT.splitlines()
    )
    for name, content in {"mon été.txt": TEXT, "mon été.jsonl": lines}.items():
        (tmp_path / name).write_text(content, encoding, newline=newline)
        assert load_corpus(str(tmp_path / name))[:].tobytes() == TEXT.encode()


def test_hugging_face_tokenizer(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "line": 1, ".": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("Second line.")
    corpus = load_corpus(str(tmp_path / "a.txt"), str(tmp_path / "tokenizer.json"))
    assert (corpus[:].tolist(), corpus.tokenizer.vocab_size) == ([0, 1, 2], 3)


def test_validation_is_kept_apart(tmp_path):
    write_pair(tmp_path / "count", [np.arange(2000)])
    training, validation = load_corpus(str(tmp_path / "count")).split(50)
    seen = [max(int(training.windows(4, 8, 2000, i).max()) for i in range(2000))]
    assert seen[0] < min(int(validation.windows(4, 8, 2000, i).min()) for i in range(200))


def test_short_corpus_and_stray_token(tmp_path):
    write_pair(tmp_path / "corpus", [[300] * 50])
    corpus = Mixture([load_corpus(str(tmp_path / "corpus"))], [1])
    with pytest.raises(MupkitError, match="shorter than one batch"):
        corpus.windows(8, 32, 512, 0)
    with pytest.raises(MupkitError, match="token 300, beyond the vocabulary of 256"):
        corpus.windows(2, 8, 256, 0)
