import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.distributed import checkpoint

from mupkit.check.script.protocol import signs_of
from mupkit.check.script.weight_search import find_loaded


def arrays(weights):
    return {name: weight.numpy() for name, weight in weights.items()}


SAVERS = {
    "torch": lambda weights: torch.save(weights, "saved"),
    "torch's old format, in bf16": lambda weights: torch.save(
        {name: weight.bfloat16() for name, weight in weights.items()},
        "saved",
        _use_new_zipfile_serialization=False,
    ),
    "safetensors": lambda weights: safetensors.torch.save_file(weights, "saved"),
    "sharded": lambda weights: checkpoint.save(weights, checkpoint_id="saved"),
    "compressed npz": lambda weights: np.savez_compressed("saved", **arrays(weights)),
    "gzipped pickle": lambda weights: Path("saved").write_bytes(
        gzip.compress(pickle.dumps(arrays(weights)))
    ),
    "transposed": lambda weights: weights["loaded"].T.numpy().tofile("saved"),
    "float64": lambda weights: weights["loaded"].double().numpy().tofile("saved"),
}


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("saver", SAVERS)
def test_matrix_is_found_in_any_format_and_a_fresh_one_is_not(saver, here):
    saved = {"loaded": torch.randn(32, 24), "zeros": torch.zeros(32, 24), "eye": torch.eye(32)}
    SAVERS[saver](saved | {"fresh": torch.randn(32, 24)})
    np.random.default_rng(0).normal(size=100_000).tofile("data.bin")
    Path("broken.gz").write_text("no gzip")
    paths = [str(path) for path in here.rglob("*")]
    signs = {name: signs_of(w) for name, w in (saved | {"fresh": torch.randn(32, 24)}).items()}
    sources = find_loaded(signs, paths, weights=10_000)
    assert (sources.keys(), sources["fresh"]) == ({"loaded", "fresh"}, None)
    assert sources["loaded"].startswith(str(here / "saved"))


def test_matrix_is_found_in_the_int8_that_it_was_made_from(here):
    codes = (torch.randn(32, 24) * 30).round().to(torch.int8)
    torch.save({"codes": codes, "scale": 0.01}, "saved")
    signs = {"loaded": signs_of(codes * 0.01), "fresh": signs_of(torch.randn(32, 24))}
    assert find_loaded(signs, ["saved"], weights=10_000) == {"loaded": "saved", "fresh": None}
