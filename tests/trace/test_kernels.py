from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mupkit
from mupkit.check.observe.finite_differences import check_gradients
from mupkit.engines import Engine
from mupkit.engines.batches import default_loss
from mupkit.trace.attention import find_attention
from mupkit.trace.tape import record
from mupkit.trace.uses import find_uses
from tests import kernels
from tests.check.watch.helpers import observed
from tests.helpers import causes, train
from tests.kernels import (
    UNSCALED,
    WIDTHS,
    Decoder,
    attention_factor,
    decoder,
    flash,
    flex,
    sdpa,
    unseen,
    write_unseen,
)
from zoo.builtin import text_batches

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention")
check = partial(kernels.check, widths=[32, 128], seeds=1, steps=2)


def roles(build, **options):
    plan = mupkit.plan_of(mupkit.parametrize(build, 128, 32, **options))
    return {name: tensor.role for name, tensor in plan.tensors.items()}


def test_flash_attn_is_patched_and_judged_as_sdpa_is():
    report, reference = (check(decoder(attend, kv_heads=1)) for attend in (flash, sdpa))
    assert report.verdict == "pass"
    assert report.frame["module"].tolist() == reference.frame["module"].tolist()
    assert report.frame["l1"].tolist() == pytest.approx(reference.frame["l1"].tolist(), rel=1e-3)
    assert causes(check(decoder(flash), UNSCALED)) == ["attention-scale"]


def test_padding_is_no_part_of_a_head():
    model = Decoder(40, flash)
    tape = record(model, lambda: model(text_batches()[0][0]))
    (site,) = find_attention(tape, find_uses(tape)).values()
    assert (site.op.args[0].shape[-1], site.head_size) == (24, 20)
    assert site.scale == pytest.approx(20**-0.5)
    assert attention_factor(decoder(flash), 320, 40) == pytest.approx(8**-0.5)


@pytest.mark.slow
def test_flex_attention_is_judged(monkeypatch):
    """torch refuses its backward pass on a CPU, though the unfused form has one."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    assert causes(check(decoder(flex), UNSCALED)) == ["attention-scale"]


def test_flex_attention_is_read_with_its_score_mod():
    def already_scaled(q, k, v):
        factor = q.shape[-1] ** -0.5
        return flex(q, k, v, score_mod=lambda s, b, h, i, j: s * factor - (i - j).abs())

    assert attention_factor(decoder(flex)) == pytest.approx(8**-0.5)
    plan = mupkit.plan_of(mupkit.parametrize(decoder(already_scaled), 256, 32))
    assert [m.reason for m in plan.multipliers] == ["readout"]


def half_only(q, k, v):
    assert q.dtype == torch.bfloat16
    return flash(q, k, v)


def test_kernel_for_half_precision_only():
    engine = Engine(precision="bf16")
    assert check(decoder(half_only), engine=engine).verdict == "pass"
    assert causes(check(decoder(half_only), UNSCALED, engine=engine)) == ["attention-scale"]
    with pytest.raises(AssertionError):
        check(decoder(half_only))


@pytest.mark.filterwarnings("error::mupkit.MupkitWarning")
def test_export_is_verified_in_the_best_precision_that_the_kernel_takes():
    with Engine(precision="bf16").planning():
        for attend, error in ((sdpa, 1.02), (half_only, 1.5)):
            model = mupkit.parametrize(decoder(attend), 128, 32, fold=False)
            mupkit.export_state_dict(model)
            # An export has none of mupkit's hooks, and this one acts only beside them.
            count = len(model.readout._forward_pre_hooks)
            model.register_forward_hook(
                lambda m, _, y, c=count, e=error: y * e ** (len(m.readout._forward_pre_hooks) == c)
            )
            with pytest.raises(mupkit.MupkitError, match="give other outputs"):
                mupkit.export_state_dict(model)


def test_planning_under_the_users_autocast_leaves_no_stale_cast():
    with torch.autocast("cpu", torch.bfloat16):
        model = mupkit.parametrize(Decoder, 256, 32)
        default_loss(model, text_batches()[0]).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def _bare(q, k, v):
    return write_unseen(q.new_empty(q.shape), sdpa, q, k, v)


def _packed(q, k, v):
    kernel = unseen(lambda x: sdpa(*x.chunk(3, 2)), lambda x: torch.empty_like(x.chunk(3, 2)[0]))
    return kernel(torch.cat([q, k, v], 2))


@torch.library.custom_op("mupkit_tests::fill", mutates_args=["result"])
def _fill(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, result: torch.Tensor) -> None:
    result.copy_(sdpa(a, b, c))


def _filling(q, k, v):
    _fill(q, k, v, result := torch.empty_like(q))
    return result


@pytest.mark.parametrize(
    "build",
    [
        decoder(unseen(sdpa), kv_heads=1),
        decoder(unseen(sdpa, torch.zeros_like), kv_heads=1),
        decoder(_bare, kv_heads=1),
        decoder(_filling, kv_heads=1),
        decoder(_packed),
    ],
    ids=["function", "into zeros", "no function", "custom operator", "packed"],
)
def test_unreadable_attention_is_refused_and_leaves_the_graph_whole(build):
    with pytest.raises(mupkit.MupkitError, match=r"mixer 1/d attention: it calls a kernel"):
        mupkit.parametrize(build, 256, 32)
    assert roles(build, **UNSCALED) == roles(Decoder)
    model = build(32)
    tape = record(model, lambda: model(text_batches()[0][0]))
    assert all(use.operand.active for use in find_uses(tape) if use.operand)


def test_unreadable_attention_passes_only_with_a_fixed_head_size():
    report = check(decoder(unseen(sdpa)), UNSCALED)
    assert report.verdict != "pass"
    assert "mixer calls an attention kernel whose scale cannot be read" in str(report.doubts)
    report = check(lambda width: Decoder(width, unseen(sdpa), heads=width // 16))
    assert report.verdict == "pass"
    assert "attention scale in the kernels of mixer" in report.notes[-1]


def test_unreadable_attention_in_the_users_loop(tmp_path):
    def run(width):
        model = mupkit.parametrize(decoder(unseen(sdpa)), width, 32, **UNSCALED)
        train(model, mupkit.make_optimizer(model, "adamw", 2e-3), text_batches() * 2)

    report = observed(tmp_path, run, WIDTHS, seeds=1)
    assert "mixer calls an attention kernel" in str(report.doubts)
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


class FusedNorm(nn.RMSNorm):
    kernel = unseen(lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6))

    def forward(self, x):
        return FusedNorm.kernel(x, self.weight)


def test_unseen_norms_and_rotations_are_no_attention():
    rotate = unseen(lambda x: x.roll(1, -1))
    build = decoder(lambda q, k, v: sdpa(rotate(q), rotate(k), v), norm=FusedNorm)
    assert attention_factor(build) == pytest.approx(8**-0.5)
    assert check(build).verdict == "pass"
    assert causes(check(build, UNSCALED)) == ["attention-scale"]


def test_rounding_inside_a_kernel_is_no_wrong_gradient():
    def gradients(copy):
        build = decoder(lambda q, k, v: sdpa(copy(q), k, v))
        return check_gradients(build(32), text_batches()[0], default_loss)

    rounding = gradients(unseen(lambda x: x.bfloat16()))
    assert not rounding.wrong
    assert rounding.error == "a kernel in mixer rounds its result to float32 or less"
    assert "mixer.query.weight" in gradients(unseen(lambda x: x + x.detach())).wrong


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_scratch_tensor_is_no_kernel(precision):
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        _ = v.abs().max()  # a statistic that leads nowhere
        scratch = torch.empty(len(q), q.shape[1], q.shape[1])
        weights = torch.baddbmm(scratch, q, k.mT, beta=0, alpha=q.shape[-1] ** -0.5).softmax(-1)
        result = torch.empty_like(v)
        result[:] = weights @ v
        return result.unflatten(0, (-1, 2)).transpose(1, 2)

    model = Decoder(32, attend)
    with Engine(precision=precision).planning():
        tape = record(model, lambda: model(text_batches()[0][0]))
    assert {op.function.namespace for op in tape.ops} == {"aten"}


def test_other_higher_order_operators_are_refused_by_name():
    def attend(q, k, v):
        return torch.cond(q.sum() > 0, torch.sin, torch.cos, (v,))

    with pytest.raises(mupkit.MupkitError, match=r"^mixer calls cond"):
        mupkit.parametrize(decoder(attend), 128, 32, example=text_batches()[0][0])
