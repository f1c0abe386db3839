import json
import os

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mupkit import MupkitError
from mupkit.proxy.config import read_config
from mupkit.proxy.sweep_files import to_yaml
from mupkit.util.yaml_file import read_mapping
from tests.helpers import ALL_TESTS, ROOT

GUESSES = pytest.mark.filterwarnings("ignore:.*is read as")
EXAMPLES = settings(
    derandomize=True, database=None, deadline=None, max_examples=100 if ALL_TESTS else 25
)
CLEAN = """{
  "num_layers": 2,
  "hidden_size": 64,
  "num_attention_heads": 4,
  "norm": "rmsnorm",
  "no_weight_tying": true,
  "min_lr": 0.0001
}"""


def read(folder, *contents):
    paths = [folder / f"réglages {index}.yml" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    config = read_config(paths)
    return config.architecture, config.model_dump(), config.neox.notes


_EDITS = [
    ("\n", "\r\n"), ("  ", "\t"), ("2,", "2, # layers"), ("4,", "4, // heads"), ("0.0001", "1e-4,"),
    ("64", '"64"'), ("true", "True"), ("rmsnorm", "RMSNorm"), ("hidden_size", "hidden-size"),
    ("{\n", "{\n\n\n"), ('"norm"', '"num_kv_heads": None, "norm"'),
]  # fmt: skip


@GUESSES
@EXAMPLES
@given(
    st.sets(st.sampled_from(_EDITS)), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
)
def test_files_as_people_save_them(tmp_path_factory, edits, encoding):
    folder, text = tmp_path_factory.mktemp("config"), CLEAN
    for old, new in sorted(edits):
        text = text.replace(old, new)
    assert read(folder, text.encode(encoding)) == read(folder, CLEAN)


@GUESSES
@EXAMPLES
@given(st.integers(0, len(CLEAN)), st.binary(max_size=6))
def test_damage_gives_settings_or_a_clear_error(tmp_path_factory, at, junk):
    try:
        architecture = read(
            tmp_path_factory.mktemp("config"), CLEAN[:at].encode() + junk + CLEAN[at:].encode()
        )[0]
    except MupkitError as error:
        assert "réglages 0.yml" in str(error)
    else:
        assert architecture.hidden_size % architecture.num_attention_heads == 0


_BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)
)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([""], "empty"),
        ([CLEAN[:40]], "cut off"),
        (["[1, 2]"], "not a mapping"),
        ([CLEAN.replace("64", "-64")], "hidden_size = -64"),
        ([CLEAN.replace("64", "true")], "hidden_size"),
        ([CLEAN.replace("64", "66")], "multiple of num_attention_heads"),
        ([CLEAN.replace("{", '{"hidden-size": 32,')], "0.yml sets hidden_size twice"),
        ([CLEAN, "hidden-size: 32"], r"hidden_size is set twice.*0\.yml.*1\.yml"),
        ([CLEAN.replace("hidden_size", "hiden_size")], "Did you mean hidden_size"),
        ([CLEAN, "attention_config: [[[mamba], 2]]"], "Mamba"),
        ([CLEAN, "attention_config: [[[gmlp], all]]"], "gMLP"),
        ([CLEAN, "moe_num_experts: 8"], "experts"),
        ([CLEAN, "pos_emb: rpe"], "rpe"),
        ([CLEAN, "mupkit_version: 2"], "newer"),
        (["a: !!python/object/apply:os.getcwd []"], "plain data"),
        ([_BOMB], "aliases expanded"),
        (
            [_BOMB.replace("[1, 1]", "{b: 1}").replace("[*", "{<<: [*").replace("]\n", "]}\n")],
            "limit",
        ),
        (["a: &a [*a]"], "limit"),
        (["a: " + "[" * 10_000], "limit"),
        (["# " + "x" * 300_000], "limit"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_bad_config_is_explained(tmp_path, contents, message):
    with pytest.raises(MupkitError, match=message):
        read(tmp_path, *contents)


def test_cluster_keys_are_quiet_and_typos_are_not(tmp_path):
    cluster = json.dumps(
        {"hostfile": "x", "model-parallel-size": 2, "log_interval": 9, "num_layers": 2}
    )
    assert read(tmp_path, CLEAN, cluster)[2] == ()
    assert "Did you mean rotary_pct?" in read(tmp_path, CLEAN, "rotary_pc: 0.5")[2][0]
    assert "warmup_iters is unknown" in read(tmp_path, CLEAN, "warmup_iters: 5")[2][0]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('"2024"', "2024"),
        ('"1e5"', "1e5"),
        ("'None'", "None"),
        ("'true'", "true"),
        ("//server/share/pile // the corpus", "//server/share/pile"),
        ("'x //y' // a comment", "x //y"),
        ('"a\tb\xa0#c"', "a\tb\xa0#c"),
        ("it's // a comment, isn't it", "it's"),
        ("None", None),
    ],
)
def test_text_stays_as_typed(tmp_path, typed, meant):
    assert read(tmp_path, f"data_path: {typed}")[1]["data_path"] == meant


@EXAMPLES
@given(st.text() | st.sampled_from(["1e5", "None", "true", "//data", "x //y", "a\tb " * 40]))
def test_written_text_reads_back_as_it_was(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("config") / "target.yml"
    path.write_bytes(to_yaml({"data_path": text, "paths": [text]}))
    assert read_mapping(path) == {"data_path": text, "paths": [text]}


def test_quoted_values_are_converted_by_their_field(tmp_path):
    quoted = """{
      "no_weight_tying": "False", "num_kv_heads": "None", "seed": "7", "use_qk_layernorm": "false",
      "optimizer": {"params": {"eps": 1.0e_8, "betas": ["0.9", "0.95"]}}, "moe_num_experts": "1",
      "zero_optimization": {"stage": "2", "reduce_bucket_size": "5e8"},
    }"""
    architecture, config, _ = read(tmp_path, quoted)
    assert (architecture.no_weight_tying, architecture.num_kv_heads) == (False, None)
    assert (config["seed"], config["optimizer"]["params"]["eps"]) == (7, 1e-8)
    assert config["zero_optimization"] == {"stage": 2, "reduce_bucket_size": 500_000_000}


@pytest.mark.parametrize(
    ("typed", "meant"), [('"none"', "none"), ("none", "none"), ("", "learned")]
)
def test_no_position_embedding_is_not_the_default_one(tmp_path, typed, meant):
    assert read(tmp_path, CLEAN, f"pos_emb: {typed}")[0].pos_emb == meant


def test_merge_keys_and_a_config_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"x: &x {Seed: 3, warmup: 0.5}\n<<: *x\nwarmup: 0.25\n")
    os.close(writer)
    config = read_config([f"/dev/fd/{reader}"])
    os.close(reader)
    assert (config.seed, config.warmup) == (3, 0.25)


def test_encoding_flag_reads_a_config_in_a_code_page_and_spares_a_unicode_one(tmp_path):
    for encoding in ("cp1251", "utf-8", "utf-16"):
        (tmp_path / "a.yml").write_text("data_path: данные/корпус.txt", encoding)
        config = read_config([tmp_path / "a.yml"], None, {"mupkit_encoding": "cp1251"})
        assert config.data_path == "данные/корпус.txt"


@pytest.mark.parametrize(("size", "multiple", "inner"), [(32768, 256, 11008), (14336, 1, 4778)])
def test_gated_mlp_is_sized_as_in_neox(tmp_path, size, multiple, inner):
    gated = {"activation": "swiglu", "intermediate_size": size, "mlp_multiple_of": multiple}
    assert read(tmp_path, CLEAN, yaml.safe_dump(gated))[0].mlp_size == inner


def test_tiny_config_is_the_default_model():
    assert read_config([ROOT / "configs/tiny.yml"]).architecture == read_config([]).architecture


def test_overrides_go_over_deepspeeds_file_and_that_over_neoxs(tmp_path):
    (neox := tmp_path / "my.yml").write_text("{seed: 3, optimizer: {type: sgd, params: {lr: 0.5}}}")
    (deepspeed := tmp_path / "ds.json").write_text('{"optimizer": {"type": "Adam"}}')
    configs = [
        read_config([neox]),
        read_config([neox], deepspeed),
        read_config([neox], deepspeed, {"optimizer": "muon", "lr": 0.25, "seed": 4}),
    ]
    assert [(c.optimizer_name, c.lr, c.seed) for c in configs] == [
        ("sgd", 0.5, 3),
        ("adamw", 2e-3, 3),
        ("muon", 0.25, 4),
    ]
