import numpy as np
import pytest
import torch
import yaml

from mupkit import MupkitError
from mupkit.proxy.config import read_config
from mupkit.proxy.training_data import load_corpora
from tests.proxy.helpers import write


@pytest.fixture(autouse=True)
def _corpora(here):
    """Corpus n holds the tokens from 1000 n to 1000 n + 999, in order."""
    for number in range(4):
        np.save(f"{number}.npy", np.arange(1000) + 1000 * number)


def draw(overrides=None, **keys):
    write("c.yml", yaml.safe_dump(keys))
    *parts, notes = load_corpora(read_config(["c.yml"], None, overrides), 33)
    return *(torch.cat([part.windows(4, 8, 4000, i) for i in range(300)]) for part in parts), notes


def shares(windows):
    return (torch.bincount(windows[:, 0] // 1000, minlength=4) / len(windows)).tolist()


def test_every_path_is_drawn_by_its_weight():
    training, validation, _ = draw(
        train_data_paths=["0.npy", "1.npy"],
        train_data_weights=[9, 1],
        valid_data_paths=["2.npy", "3.npy"],
    )
    assert shares(training) == pytest.approx([0.9, 0.1, 0, 0], abs=0.02)
    assert shares(validation) == [0, 0, 0.5, 0.5]


def test_path_that_is_named_for_both_is_split():
    training, validation, _ = draw(
        train_data_paths=["0.npy", "1.npy"], valid_data_paths=["./1.npy", "2.npy"]
    )
    assert shares(validation) == [0, 0.5, 0.5, 0]
    assert training.max() == 1949
    assert validation.min() == 1950


def test_validation_paths_outlast_the_data_flag_or_are_announced():
    flag, paths = {"data_path": "0.npy"}, ["1.npy", "2.npy", "absent"]
    _, validation, notes = draw(flag, train_data_paths=["1.npy"], valid_data_paths=paths)
    assert shares(validation) == [0, 0, 1, 0]
    assert [note.split()[2] for note in notes] == ["train_data_paths", "1.npy", "absent"]


def test_weights_must_match_their_paths():
    with pytest.raises(MupkitError, match="one weight for each of the 2"):
        draw(train_data_paths=["0.npy", "1.npy"], train_data_weights=[1])
