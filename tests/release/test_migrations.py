"""The migrations themselves, on the files of both releases."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from mupkit import MupkitError
from mupkit.proxy import unused_settings
from mupkit.proxy.checkpoints import Checkpoint
from mupkit.proxy.config import read_config
from mupkit.tuning.sweep_folder import SweepFolder
from mupkit.util import migrations
from mupkit.util.folders import OutputFolder
from tests.helpers import python

RELEASES = Path(__file__).parent
FIRST_SWEEP = RELEASES / "572a90d/sweep-6cfee816"
STORED = sorted([*RELEASES.glob("*/*/sweep.json"), *RELEASES.glob("*/*/checkpoint.json")])


def upgraded(content):
    return migrations.upgrade(
        content["format"].removeprefix("mupkit-"), content["version"], content
    )


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.parent.name)
def test_upgrade_leaves_its_input_alone_and_todays_form_as_it_is(file):
    content = json.loads(file.read_text())
    once = upgraded(content) | {"version": 3 if file.name == "sweep.json" else 2}
    assert content == json.loads(file.read_text())
    assert upgraded(once) == once
    assert "code_checksum" not in once["settings"]


def test_stored_runs_get_ordinary_settings_for_what_they_keep():
    def kept(folder):
        settings = Checkpoint.load(RELEASES / folder / "checkpoint.json").settings
        return settings["mup_fold"], settings["keeps_form"], settings["rounded_sizes"]

    assert kept("572a90d/train-e6c4b41b") == (False, True, True)
    assert kept("572a90d/train-20bc88bd") == kept("50a1d88/run") == (False, True, False)


def test_first_runs_cpu_torch_adam_had_l2_decay_and_its_urls_are_cut():
    content = json.loads((RELEASES / "572a90d/train-20bc88bd/checkpoint.json").read_text())
    content["settings"]["optimizer"]["type"] = "cpu_torch_adam"
    content["settings"]["vocab_file"] = "https://me:key@data.invalid/vocab.json"
    settings = Checkpoint.from_dict(content).settings
    assert (settings["optimizer"]["type"], settings["vocab_file"]) == ("adam_l2", "https://***")


@pytest.mark.parametrize("settings", [None, [], "text"])
def test_damaged_file_is_still_named_by_its_key(settings):
    content = json.loads((RELEASES / "50a1d88/run/checkpoint.json").read_text())
    with pytest.raises(MupkitError, match="damaged at settings"):
        Checkpoint.from_dict(content | {"settings": settings})


@pytest.mark.parametrize("is_finished", [True, False])
def test_results_beside_a_first_sweep_are_ours_only_if_it_had_finished(is_finished, tmp_path):
    shutil.copytree(FIRST_SWEEP, tmp_path, dirs_exist_ok=True)
    stored = SweepFolder(tmp_path).stored
    assert sorted(stored.unmarked) == sorted(stored.grid.all_keys())
    if is_finished:
        done = json.loads(next(FIRST_SWEEP.glob("trials/*")).read_text())
        for trial in stored.grid.trials():
            facts = trial.model_dump(include={"parametrization", "width"}) | trial.settings
            (tmp_path / f"trials/{trial.key}.json").write_text(json.dumps(done | facts))
    (tmp_path / "target.yml").write_text("whose?")
    if is_finished:
        SweepFolder(tmp_path).prepare(stored.identity, stored.grid)
        assert [*OutputFolder(tmp_path).record] == ["target.yml"]
    else:
        with pytest.raises(MupkitError, match=r"no record of writing its target\.yml"):
            SweepFolder(tmp_path).prepare(stored.identity, stored.grid)


@pytest.mark.parametrize(
    ("file", "steps"), [("572a90d/target.yml", 40), ("50a1d88/model-sweep/target.yml", 4)]
)
def test_target_keeps_its_hooks_and_knows_the_length_of_its_trials(file, steps):
    config = read_config([RELEASES / file])
    assert (config.folds, config.form_is_chosen) == (False, False)
    assert read_config([RELEASES / file], None, {"mup_fold": True}).folds
    assert unused_settings.of_tuning(config) == []
    (note,) = unused_settings.of_tuning(config.updated(train_iters=99))
    assert f"(train_iters {steps} -> 99)" in note


def reference_to(module, name):
    """A pickle of one class or function, by its name."""
    return f"cmupkit.{module}\n{name}\n.".encode()


@pytest.mark.parametrize("module", migrations.PICKLED_NAMES)
def test_every_pickled_name_resolves(module):
    for name in migrations.PICKLED_NAMES[module]:
        assert callable(pickle.loads(reference_to(module, name)))


def test_module_that_is_gone_opens_in_a_process_that_has_not_imported_mupkit():
    """That imports the package, which must not wait for the heavy libraries."""
    result = python(
        "-c",
        f"import pickle, sys; pickle.loads({reference_to('scaling.skips', 'Watch')}); "
        "print({'torch', 'pydantic', 'numpy'} & sys.modules.keys())",
    )
    assert result.stdout == "set()\n", result.stderr


def test_pickled_model_runs_in_a_process_that_has_not_imported_mupkit():
    script = f"""
import os, sys, torch
assert "mupkit" not in sys.modules
os.chdir({str(RELEASES / "572a90d")!r})
model, _ = torch.load("decoder.pt", weights_only=False)
tokens = torch.arange(24).view(2, 12) * 7 % 16
torch.testing.assert_close(model(tokens), torch.load("decoder_logits.pt")[0])
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
