"""What 50a1d88 stored of a model and its optimizer takes that release's next step."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

import mupkit
from tests.release import models, objects

STORED = Path(__file__).parent / "50a1d88/objects"
both_forms = pytest.mark.parametrize("form", ["hooked", "folded"])


def assert_takes_the_next_step(form, model, optimizer):
    before, expected = model(models.TOKENS), torch.load(STORED / f"{form}_logits.pt")
    logits = objects.scheduled_step(model, optimizer)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    assert (expected - before).abs().max() > 0.1


@both_forms
def test_pickle(form):
    model, optimizer = torch.load(STORED / f"{form}.pt", weights_only=False)
    assert model.num_parameters() == objects.Counted(8).num_parameters()
    assert_takes_the_next_step(form, model, optimizer)


@both_forms
def test_state_dicts(form):
    weights, state = torch.load(STORED / f"{form}_state.pt")
    model, optimizer = objects.start(form == "folded")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_takes_the_next_step(form, model, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint():
    run = objects.start(fold=False)
    dcp.load(state := objects.state_of(*run), checkpoint_id=STORED / "distributed")
    set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_takes_the_next_step("hooked", *run)


def test_state_of_the_earlier_default_names_the_upgrade_step():
    for part, state in zip(
        objects.start(True), torch.load(STORED / "hooked_state.pt"), strict=True
    ):
        with pytest.raises(mupkit.MupkitError, match="fold=False"):
            part.load_state_dict(state)
