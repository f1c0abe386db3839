"""Against the real `mup` package."""

import mup
import pytest
import torch

import mupkit
from mupkit.adapters.base_shapes import read_base_shapes, read_base_width, write_base_shapes
from tests.helpers import causes, check_plain, distance, seeded, train
from zoo.builtin import WIDTHS, neox
from zoo.plain import labelled, mlp
from zoo.with_mup import by_hand, transformer_by_hand


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [("adamw", "MuAdamW", {"lr": 1e-3}), ("sgd", "MuSGD", {"lr": 0.05, "momentum": 0.9})],
)
@pytest.mark.parametrize(
    ("build", "theirs", "data"),
    [(mlp, by_hand, labelled(16, 12)), (neox(), transformer_by_hand, None)],
)
def test_same_steps(kind, name, options, build, theirs, data):
    def ours(**more):
        model = seeded(mupkit.parametrize, build, 128, 32, fold=False)
        return train(
            model,
            mupkit.make_optimizer(model, kind, weight_decay=0.1, scale_eps=False, **options | more),
            data,
        )

    reference = seeded(theirs, 128)
    train(reference, getattr(mup, name)(reference.parameters(), weight_decay=0.1, **options), data)
    assert distance(ours(), reference) < 1e-5
    assert distance(ours(lr=2 * options["lr"]), reference) > 1e-3


def test_their_model_is_checked_as_it_is():
    report = check_plain(transformer_by_hand, mup.MuAdamW)
    assert report.verdict == "pass", report
    assert causes(check_plain(transformer_by_hand, torch.optim.AdamW)) == ["learning-rate"]
    assert check_plain(by_hand, mup.MuSGD, 0.05, data=labelled(64, 12)).verdict == "pass"
    own_base = check_plain(lambda width: by_hand(width, width), mup.MuAdamW, data=labelled(64, 12))
    assert own_base.verdict == "fail"


def test_base_shapes_go_both_ways(tmp_path):
    write_base_shapes(mupkit.plan_of(mupkit.parametrize(mlp, 128, 32)), tmp_path / "ours.bsh")
    mup.save_base_shapes(by_hand(128), str(tmp_path / "theirs.bsh"))
    assert read_base_shapes(tmp_path / "ours.bsh") == read_base_shapes(tmp_path / "theirs.bsh")
    assert read_base_width(tmp_path / "theirs.bsh") == 32
    model = mup.set_base_shapes(mlp(256), str(tmp_path / "ours.bsh"), do_assert=False)
    assert model[2].weight.infshape.width_mult() == 8


@pytest.mark.slow
def test_their_plot_draws_our_frame(tmp_path):
    from mup.coord_check import plot_coord_data

    frame = check_plain(transformer_by_hand, mup.MuAdamW, widths=WIDTHS[:2], seeds=1).frame
    figure = plot_coord_data(frame, save_to=str(tmp_path / "plot.png"))
    assert len(figure.axes) == 4
    assert len(figure.axes[0].lines) >= frame["module"].nunique()
