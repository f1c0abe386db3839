"""A decoder with a choice of attention kernel, and CPU kernels that dispatch as GPU ones do.

Every kernel takes and returns (batch, position, head, feature).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import _disable_current_modes  # noqa: TID251

import mupkit
from tests.helpers import check_patched

WIDTHS = [32, 64, 256]
UNSCALED = {"keep_attention": ["mixer"]}


def sdpa(q, k, v, scale=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)
    return mixed.transpose(1, 2)


def flex(q, k, v, **options):
    return flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def recomputed_gradients(function, inputs, gradient):
    with _disable_current_modes(), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = function(*inputs)
        return torch.autograd.grad(result, inputs, gradient.to(result.dtype))


def write_unseen(result, function, *inputs):
    with _disable_current_modes():
        result.data.copy_(function(*(x.detach() for x in inputs)))
    return result


def unseen(function, allocate=torch.empty_like):
    """`function` as a Triton kernel would run it: no operator is seen to write its result."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return write_unseen(allocate(inputs[0]), function, *inputs)

        @staticmethod
        def backward(ctx, gradient):
            return recomputed_gradients(function, ctx.saved_tensors, gradient)

    return Kernel.apply


class FusedLinear(nn.Linear):
    """A square layer whose tensors only an unseen kernel reads."""

    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        return unseen(F.linear)(x, self.weight, self.bias)


@torch.library.custom_op("mupkit_tests::fwd", mutates_args=())
def _flash(q: Tensor, k: Tensor, v: Tensor, softmax_scale: float, causal: bool) -> Tensor:
    return sdpa(q, k, v, softmax_scale).contiguous()


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3])
    ctx.attend = lambda *qkv: sdpa(*qkv, inputs[3])


def _backward(ctx, gradient):
    return *recomputed_gradients(ctx.attend, ctx.saved_tensors, gradient), None, None


_flash.register_autograd(_backward, setup_context=_save)


def flash(q, k, v):
    """As flash-attn's wrapper does, it pads each head to a multiple of 8."""
    size = q.shape[-1]
    if size % 8:
        q, k, v = (F.pad(x, (0, 8 - size % 8)) for x in (q, k, v))
    return _flash(q, k, v, size**-0.5, True)[..., :size]


class Mixer(nn.Module):
    def __init__(self, width, attend, heads, kv_heads):
        super().__init__()
        self.attend, self.size = attend, width // heads
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, kv_heads * self.size, False) for _ in range(2))

    def forward(self, x):
        parts = (layer(x) for layer in (self.query, self.key, self.value))
        mixed = self.attend(*(part.view(*x.shape[:2], -1, self.size) for part in parts))
        return self.out(mixed.reshape(x.shape))


class Decoder(nn.Module):
    def __init__(self, width, attend=sdpa, heads=2, kv_heads=None, norm=nn.LayerNorm):
        super().__init__()
        self.tokens, self.before = nn.Embedding(256, width), norm(width)
        self.mixer = Mixer(width, attend, heads, kv_heads or heads)
        self.after, self.readout = norm(width), nn.Linear(width, 256, bias=False)

    def forward(self, tokens):
        x = self.tokens(tokens)
        return self.readout(self.after(x + self.mixer(self.before(x))))


def decoder(attend, **options):
    return lambda width: Decoder(width, attend, **options)


def attention_factor(build, width=256, base_width=32):
    plan = mupkit.plan_of(mupkit.parametrize(build, width, base_width))
    (factor,) = (m.factor for m in plan.multipliers if m.reason == "attention")
    return factor


def check(build, options=None, **settings):
    return check_patched(build, options=options, **{"widths": WIDTHS} | settings)
