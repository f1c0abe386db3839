import psutil
import pytest

from mupkit import MupkitError
from mupkit.engines import Engine
from mupkit.proxy.config import read_config
from mupkit.proxy.memory import require_memory
from mupkit.proxy.models import load_model
from mupkit.proxy.recipe import Recipe


def require(tokens, accumulation=1, **changes):
    config = read_config([]).updated(num_layers=64, **changes)
    recipe = Recipe(load_model(config, 256), config, 32)
    require_memory(recipe, Engine(accumulation=accumulation), 64, None, tokens)


def too_many_tokens():
    """Four times what fits, at 16 numbers of 4 bytes for each layer and unit of width."""
    return 4 * psutil.virtual_memory().available // (16 * 4 * 64 * 64)


def test_activations_count_unless_they_are_recomputed_or_accumulated():
    with pytest.raises(MupkitError, match="GiB of host memory;"):
        require(too_many_tokens())
    require(too_many_tokens(), checkpoint_activations=True)
    require(too_many_tokens(), accumulation=16)


def test_ranks_share_their_hosts_memory(monkeypatch):
    require(too_many_tokens() // 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "16")
    with pytest.raises(MupkitError, match="host memory for 16 ranks"):
        require(too_many_tokens() // 16)
