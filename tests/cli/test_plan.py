import json

import pytest

import mupkit
from mupkit.util.folders import OutputFolder
from tests.cli.helpers import BIG, contents, run


def test_plan_of_a_big_config(tmp_path, capsys):
    (tmp_path / "big.yml").write_text(BIG)
    status, out, _ = run(capsys, "plan", "--config", tmp_path / "big.yml", "--out", tmp_path)
    assert status == 0
    row = next(line for line in out.splitlines() if "dense_h_to_4h.weight" in line).split()
    assert " ".join(row[1:]) == "(x44) hidden 24576x6144 0.0035 1 3.13e-06 3.2 3.13e-10"
    (readout,) = mupkit.Plan.load(tmp_path / "plan.json").multipliers
    assert readout.factor == pytest.approx(192 / 6144 / 2)


@pytest.mark.parametrize(
    "content",
    [
        {str(token): token for token in range(400)},
        {"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": 399}]},
    ],
)
def test_vocabulary_comes_from_neox_vocab_file(content, tmp_path, capsys):
    (tmp_path / "vocab.json").write_text(json.dumps(content))
    (tmp_path / "my.yml").write_text(f"vocab-file: {tmp_path}/vocab.json")
    assert "512x128" in run(capsys, "plan", "--config", tmp_path / "my.yml")[1]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("mup_embedding_mult", {"embed_in": 10, "embed_pos": 10}),
        ("mup_rp_embedding_mult", {"embed_pos": 10}),
        ("mup_output_temp", {"embed_out": 0.1}),
        ("mup_attn_temp", {"layers.0.attention": 0.1, "layers.1.attention": 0.1}),
    ],
)
def test_neox_constant_scales_what_it_names(key, expected, tmp_path, capsys):
    (tmp_path / "my.yml").write_text(f"pos_emb: learned\nmup_base_width: 128\n{key}: 10")
    assert run(capsys, "plan", "--config", tmp_path / "my.yml", "--out", tmp_path)[0] == 0
    multipliers = mupkit.Plan.load(tmp_path / "plan.json").multipliers
    assert {m.module: m.factor for m in multipliers} == pytest.approx(expected)


def test_plan_replaces_its_own_files_only(tmp_path, capsys):
    for width in (128, 256):
        assert run(capsys, "plan", "--width", width, "--out", tmp_path)[0] == 0
    (tmp_path / "base_shapes.bsh").write_text("mine")
    assert run(capsys, "plan", "--out", tmp_path)[0] == 2
    assert (tmp_path / "base_shapes.bsh").read_text() == "mine"


def test_plan_leaves_alone_a_plan_that_it_did_not_write(here, capsys):
    assert run(capsys, "plan", "--width", 256, "--out", "first")[0] == 0
    plan = mupkit.Plan.load("first/plan.json")
    plan.save("run/plan.json")
    plan.save("transfer/plan.json")
    OutputFolder(here / "transfer").adopt(["plan.json"])
    for folder in ("run", "transfer"):
        before = contents(here / folder)
        status, _, error = run(capsys, "plan", "--out", folder)
        assert (status, "plan.json" in error, contents(here / folder)) == (2, True, before)
