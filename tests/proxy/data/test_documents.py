import gzip
import json

import pandas as pd
import pytest
from xopen import xopen

from mupkit import MupkitError, MupkitWarning
from mupkit.proxy.data.corpus import load_corpus
from mupkit.proxy.data.documents import CHUNK

LINES = [f"Première ligne, déjà écrite {number} fois." for number in range(60)]
TEXT = "".join(f"{line}\n" for line in LINES)
RECORDS = [{"id": number, "text": line} for number, line in enumerate(LINES)]
FORMS = {
    "mon été.txt": TEXT,
    "lines.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n\n" for record in RECORDS),
    "array.json": "\n" + json.dumps(RECORDS, ensure_ascii=False, indent=1),
    "strings.JSON": json.dumps(LINES),
}
ENGLISH = "An ordinary line of English text.\n" * 300


def read(path, encoding=None):
    return load_corpus(str(path), None, encoding)[:].tobytes().decode()


@pytest.mark.filterwarnings("ignore:.*is read as")
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_form_and_encoding_gives_the_same_tokens(tmp_path, encoding, newline):
    for name, content in FORMS.items():
        (tmp_path / name).write_text(content, encoding, newline=newline)
        assert read(tmp_path / name) == TEXT, name


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
def test_compressed_file_reads_whole_or_is_refused(tmp_path, suffix):
    for name, content in FORMS.items():
        path = tmp_path / (name + suffix)
        for half in (content[:999], content[999:]):  # two members, as parallel compressors write
            with xopen(path, "at", threads=0) as file:
                file.write(half)
        assert read(path) == TEXT
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(MupkitError, match="cut off"):
            read(path)


def test_parquet(tmp_path):
    pd.DataFrame(RECORDS).to_parquet(path := tmp_path / "a.parquet", row_group_size=7)
    assert read(path) == TEXT
    pd.DataFrame({"content": LINES}).to_parquet(path)
    with pytest.raises(MupkitError, match='no "text" column, only content'):
        read(path)


def test_folder_and_glob_join_their_shards_in_order(tmp_path):
    (folder := tmp_path / "set [1]" / "data").mkdir(parents=True)
    pd.DataFrame(RECORDS[40:]).to_parquet(folder / "part-2.parquet")
    (folder / "part-1.json.gz").write_bytes(gzip.compress(json.dumps(RECORDS[20:40]).encode()))
    (folder / "part-0.txt").write_text("".join(f"{line}\n" for line in LINES[:20]))
    for name in ("README.md", ".DS_Store"):
        (folder.parent / name).write_text("no part of the corpus")
    assert read(folder.parent) == read(tmp_path / "*/data/part-*") == TEXT
    assert "README.md" in load_corpus(str(folder.parent)).notes[-1]
    (folder / "train.bin").write_bytes(bytes(8))
    with pytest.raises(MupkitError, match="both token files and text"):
        read(folder)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode() + b"\xe9 ",
        f"{ENGLISH}café\n{ENGLISH}".encode() + b"\x92" + ENGLISH.encode(),
        (TEXT * 500).encode() + b"\xff",
    ],
    ids=["French", "one accent", "beyond the sample"],
)
def test_stray_byte_is_an_error_and_never_mojibake(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(MupkitError, match=r"stray byte.*--encoding"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("encoding", "line"),
    [("cp1251", "Привет всем, это тест.\n"), ("gbk", "这是一个测试语料库。\n")],
)
def test_other_code_pages_need_their_name(tmp_path, encoding, line):
    (tmp_path / "a.txt").write_text(line * 50, encoding)
    with pytest.raises(MupkitError, match="--encoding"):
        read(tmp_path / "a.txt")
    assert read(tmp_path / "a.txt", encoding) == line * 50


def test_replacement_characters_of_scraped_text_are_no_stray_bytes(tmp_path):
    (tmp_path / "a.txt").write_text(text := f"{ENGLISH}it\ufffds\n{ENGLISH}")
    assert read(tmp_path / "a.txt") == text


def test_guess_of_a_code_page_is_announced(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "cp1252")
    for _ in ("tokenized", "cached"):
        with pytest.warns(MupkitWarning, match="Windows-1252"):
            read(tmp_path / "a.txt")


@pytest.mark.filterwarnings("ignore:.*is read as")
@pytest.mark.parametrize(("encoding", "size"), [("utf-8", 1), ("utf-16-le", 2)])
def test_character_across_the_end_of_the_sample(tmp_path, encoding, size):
    text = (ENGLISH * 110)[: CHUNK // size - 1] + "\N{GRINNING FACE} and more\n"
    (tmp_path / "a.txt").write_text(text, encoding)
    assert read(tmp_path / "a.txt") == text
