"""What 572a90d stored keeps working. Never remake its fixtures."""

import json
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

import mupkit
from mupkit.cli.main import main
from tests.release import models

STORED = Path(__file__).parent / "572a90d"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A user's working directory, with the stored runs where the release left them."""
    shutil.copytree(STORED, tmp_path / "plots/runs")
    for name in ("tiny.yml", "llama.json", "corpus.txt", "target.yml"):
        shutil.copy(STORED / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "plots/runs"


def test_plan_gives_the_released_factors_groups_and_logits():
    plan = mupkit.Plan.load(STORED / "plan.json")
    for name, factors in EXPECTED["factors"].items():
        assert [plan.factor(name, q) for q in ("adam", "sgd", "eps")] == pytest.approx(factors)
    model = mupkit.apply_plan(models.decoder(8, 2), plan)
    settings = models.group_settings(model)
    for key, values in EXPECTED["groups"].items():
        assert settings[key] == pytest.approx(values, rel=1e-12, abs=0), key
    model.load_state_dict(torch.load(STORED / "decoder.pt", weights_only=False)[0].state_dict())
    torch.testing.assert_close(model(models.TOKENS), torch.load(STORED / "decoder_logits.pt")[0])
    assert mupkit.Plan.from_dict(plan.to_dict()) == plan


def test_report_opens_whole_and_can_be_saved_again(tmp_path):
    stored = json.loads((STORED / "report/report.json").read_text())
    mupkit.Report.load(STORED / "report").save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert stored["control"]["findings"]
    for old, new in ((stored, saved), (stored["control"], saved["control"])):
        for key in old.keys() - {"version", "control"}:
            if key in ("findings", "shares"):  # their rows may gain fields
                pairs = zip(old[key], new[key], strict=True)
                assert all(row.items() <= saved_row.items() for row, saved_row in pairs), key
            else:
                assert new[key] == old[key], key
    tables = (pd.read_csv(folder / "coords.csv") for folder in (STORED / "report", tmp_path))
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize(("name", "tolerance"), [("mup", 1e-4), ("sp", 1e-2), ("hf", 1e-4)])
def test_killed_run_resumes_in_its_default_folder(name, tolerance, runs, capsys):
    """The SP run is under Muon, whose bf16 matmuls round differently from CPU to CPU."""
    assert main(models.RUNS[name]) == 0
    assert "Resuming after step 10" in capsys.readouterr().out
    metrics = pd.read_json(runs / EXPECTED[name]["folder"] / "metrics.jsonl", lines=True)
    assert list(metrics["step"]) == list(range(1, 61))
    assert metrics["val_loss"].iloc[-1] == pytest.approx(EXPECTED[name]["val_loss"], rel=tolerance)


def test_run_on_a_config_keeps_its_rounded_sizes_at_each_resume(runs, capsys):
    folder = runs / EXPECTED["hf"]["folder"]
    for _ in range(2):
        assert main([*models.RUNS["hf"], "--out", str(folder)]) == 0
        assert "keeps the rounded sizes" in " ".join(capsys.readouterr().out.split())
    assert main([*models.RUNS["hf"], "--steps", "1", "--out", "new"]) == 0
    configs = (Path(run, "huggingface/config.json").read_text() for run in (folder, "new"))
    sizes = [(c["intermediate_size"], c["head_dim"]) for c in map(json.loads, configs)]
    assert sizes == [(20, 8), (21, 16)]


def test_half_finished_sweep_repeats_nothing(runs):
    folder = runs / EXPECTED["sweep"]["folder"]
    finished = {file: file.stat().st_mtime_ns for file in folder.glob("trials/*.json")}
    assert main(models.SWEEP) == 0
    assert len(finished) == 4
    assert finished == {file: file.stat().st_mtime_ns for file in finished}
    losses = list(pd.read_csv(folder / "trials.csv")["loss"])
    assert losses == pytest.approx(EXPECTED["sweep"]["losses"], rel=1e-3)
    target, released = (yaml.safe_load((p / "target.yml").read_text()) for p in (folder, STORED))
    assert target == released | {"mupkit_tuned_at": target["mupkit_tuned_at"]}


def test_target_config_trains_to_the_released_loss(runs):
    assert main(["train", "--config", "target.yml", "--out", "wide"]) == 0
    metrics = pd.read_json("wide/metrics.jsonl", lines=True)
    assert metrics["val_loss"].iloc[-1] == pytest.approx(EXPECTED["target"], rel=1e-3)


@pytest.mark.parametrize(("name", "tolerance"), [("decoder", 1e-4), ("encoder", 1e-2)])
def test_pickled_model_and_optimizer_take_the_released_step(name, tolerance):
    model, optimizer = torch.load(STORED / f"{name}.pt", weights_only=False)
    before, after = torch.load(STORED / f"{name}_logits.pt")
    torch.testing.assert_close(model(models.TOKENS), before)
    torch.testing.assert_close(models.step(model, optimizer), after, atol=tolerance, rtol=0)
    assert (after - before).abs().max() > 10 * tolerance


def test_pickled_model_keeps_its_plan_and_saves_a_plain_model(tmp_path):
    decoder, _ = torch.load(STORED / "decoder.pt", weights_only=False)
    assert mupkit.plan_of(decoder) == mupkit.Plan.load(STORED / "plan.json")
    assert type(decoder)(decoder.config).state_dict().keys() == decoder.state_dict().keys()
    encoder, _ = torch.load(STORED / "encoder.pt", weights_only=False)
    encoder.save_pretrained(tmp_path)
    plain = models.Encoder(8)
    plain.load_state_dict(torch.load(tmp_path / "weights.pt"))
    torch.testing.assert_close(plain(models.TOKENS), encoder(models.TOKENS))


def test_pickled_model_keeps_its_logits_under_a_new_optimizer():
    model, _ = torch.load(STORED / "decoder.pt", weights_only=False)
    scales = [layer.attention.scaling for layer in model.layers]
    mupkit.make_optimizer(model)
    assert [layer.attention.scaling for layer in model.layers] == scales
    torch.testing.assert_close(model(models.TOKENS), torch.load(STORED / "decoder_logits.pt")[0])


def test_pickled_meta_model_still_waits_for_its_init():
    model = pickle.loads((STORED / "meta.pickle").read_bytes()).to_empty(device="cpu")
    with pytest.warns(mupkit.MupkitWarning, match="rescale_init"):
        mupkit.make_optimizer(model)


def test_run_killed_while_saving_resumes_and_keeps_what_was_added(runs):
    folder = runs / EXPECTED["mup"]["folder"]
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:10] * 2))
    for name in ("step-20", "step-5"):
        (folder / name).mkdir()
        (folder / name / "state.pt").write_text("partial")
    (folder / "step-10/notes.txt").write_text("mine")
    assert main(models.RUNS["mup"]) == 0
    left = sorted(path.relative_to(folder).as_posix() for path in folder.glob("step-*/*"))
    assert left == ["step-10/notes.txt", "step-5/state.pt", "step-60/state.pt"]


@pytest.mark.slow
def test_half_finished_sweep_takes_another_learning_rate(runs):
    folder = runs / EXPECTED["sweep"]["folder"]
    finished = {file: file.stat().st_mtime_ns for file in folder.glob("trials/*.json")}
    for _ in range(2):
        assert main([*models.SWEEP, "--lrs", "0.01,0.02,0.04", "--out", str(folder)]) == 0
    assert finished == {file: file.stat().st_mtime_ns for file in finished}
    assert len(pd.read_csv(folder / "trials.csv")) == 12
