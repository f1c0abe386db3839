import os
import struct

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mupkit import MupkitError, MupkitWarning
from mupkit.proxy.data.corpus import Mixture, load_corpus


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


def test_raw_and_numpy_token_files_match_an_indexed_one(tmp_path):
    tokens = np.random.default_rng(0).integers(50257, size=600)
    tokens.astype("<u2").tofile(tmp_path / "train.bin")
    header = np.array([20240520, 1, 600] + [0] * 253, "<i4").tobytes()
    (tmp_path / "llmc.bin").write_bytes(header + tokens.astype("<u2").tobytes())
    np.save(tmp_path / "flat.npy", tokens.astype(">i4"))
    np.save(tmp_path / "rows.npy", tokens.reshape(20, 30))
    for name in ("train.bin", "llmc.bin", "flat.npy", "rows.npy"):
        assert load_corpus(str(tmp_path / name))[:].tolist() == tokens.tolist(), name
    assert "16-bit" in load_corpus(str(tmp_path / "train.bin")).notes[0]


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("wide.bin", lambda path: np.arange(900, dtype="<i4").tofile(path), "wider than"),
        ("odd.bin", lambda path: path.write_bytes(b"abc"), "cut off"),
        ("float.npy", lambda path: np.save(path, np.ones(9)), "must hold integers"),
        ("pickled.npy", lambda path: np.save(path, np.array([{}])), "not an array"),
        ("a.bin.gz", lambda path: path.write_bytes(b"ab"), "Decompress"),
        ("pipe", os.mkfifo, "is a pipe"),
    ],
)
def test_file_that_would_be_misread_is_refused(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(MupkitError, match=message):
        load_corpus(str(tmp_path / name))


def test_windows_run_across_token_shards(tmp_path):
    for number, part in enumerate(np.split(np.arange(300), 30)):
        write_pair(tmp_path / f"part{number:02}", [part])
    np.save(tmp_path / "part00_train_indexmap_doc_idx.npy", np.zeros(5, int))
    corpus = load_corpus(str(tmp_path))
    assert corpus[:].tolist() == list(range(300))
    assert (corpus.windows(50, 25, 300, 0).diff() == 1).all()


def test_token_file_that_changes_under_a_run_stops_it(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(99))
    os.utime(path, (0, 0))
    corpus = load_corpus(str(path))
    np.save(path, np.arange(99)[::-1])
    with pytest.raises(MupkitError, match="changed during the run"):
        corpus.windows(2, 8, 99, 0)


def test_checksum_covers_the_tokens_that_samples_miss(tmp_path):
    def identify(tokens):
        np.save(path := tmp_path / "a.npy", tokens)
        os.utime(path, (0, 0))
        data = Mixture([load_corpus(str(path))], [1])
        return data.fingerprint(), data.checksum()

    tokens = np.zeros(2_000_000, np.uint8)
    sampled, whole = identify(tokens)
    assert identify(tokens) == (sampled, whole)
    tokens[100_000] = 1
    assert identify(tokens)[0] == sampled
    assert identify(tokens)[1] != whole


def test_text_is_tokenized_once_until_it_or_its_tokens_change(tmp_path):
    def tokens_file():
        return load_corpus(str(tmp_path / "a.txt")).shards[0]

    (tmp_path / "a.txt").write_text("first text")
    first = tokens_file()
    assert tokens_file() == first
    first.path.write_bytes(bytes(5))
    assert tokens_file()[:].tobytes() == b"first text"
    (tmp_path / "a.txt").write_text("later text")
    assert tokens_file()[:].tobytes() == b"later text"


def test_unwritable_cache_only_warns(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("some text")
    monkeypatch.setenv("MUPKIT_CACHE", str(tmp_path / "a.txt/cache"))
    with pytest.warns(MupkitWarning, match="MUPKIT_CACHE"):
        assert load_corpus(str(tmp_path / "a.txt"))[:].tobytes() == b"some text"
