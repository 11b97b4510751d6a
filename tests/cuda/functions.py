"""Functions that between them reach each schedule and each routine.

Each entry has a function, and a function of a number that makes its arguments. It is compiled for
0 at fixed sizes; and those in SYMBOLIC at symbolic ones too, which are then tried for 0, 1 and 2.
"""

import math

import torch
import torch.nn.functional as F


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(sizes).to(dtype).requires_grad_()


def leaves(*shapes, dtype=torch.float32):
    return lambda _: [leaf(*sizes, dtype=dtype) for sizes in shapes]


def elementary(x, y):
    names = "exp expm1 tanh erf erfc sin cos tan atan sinh cosh asinh floor ceil trunc round abs"
    small = x.tanh() * 0.9
    return (
        *(getattr(x, name)() for name in names.split()),
        *(small.asin(), small.acos(), small.atanh(), small.log1p(), (y.abs() + 1).acosh()),
        *(y.abs().sqrt(), y.abs().log(), y.abs() ** x, x.atan2(y), x.copysign(y)),
        *(x.fmod(y), x % y, x.div(y, rounding_mode="floor"), x.maximum(y), x.minimum(y)),
    )


def edges(dtype):
    values = torch.tensor(
        [0, -0.0, 1, -1, 2.5, -3.5, 0.3, math.inf, -math.inf, math.nan], dtype=dtype
    )
    return lambda _: list(torch.cartesian_prod(values, values).T.contiguous().clone())


def integers(x, y):
    return (
        *(x + y, x * y, -x, ~x, x.abs(), x & y, x | y, x ^ y, x << y, x >> y, x ** (y & 3)),
        *(x // (y | 1), x % (y | 1), x.fmod(y | 1), x.div(y | 1, rounding_mode="trunc"), x < y),
    )


def whole_numbers(dtype):
    values = torch.tensor([0, 1, -1, 2, -7, 31, 64, 127, -127, 100]).to(dtype)
    return lambda _: [x.clone() for x in torch.cartesian_prod(values, values).T.contiguous()]


def layer_norm(x, w, b):
    return (F.layer_norm(x + x.sin(), w.shape, w, b),)


def batch_norm(x, w, mean, variance):
    return (F.batch_norm(x, mean, variance, w, training=True).tanh(),)


def norm_arguments(memory_format):
    def make(n):
        x = torch.randn(6 + n, 12, 19, 20 + n).contiguous(memory_format=memory_format)
        return [x.requires_grad_(), leaf(12), torch.zeros(12), torch.ones(12)]

    return make


def rotary(x, angles):
    turned = torch.cat([-x[..., 16:], x[..., :16]], -1)
    return (x * angles.cos() + turned * angles.sin(),)


def scatters(x, at):
    rows = F.embedding(at, x)
    return (
        *(rows, x.index_add(0, at, rows), x.index_fill(0, at, 2), x[at, at % 3]),
        *(
            x.detach().to(t).index_put((at,), rows.detach().to(t), True)
            for t in (torch.int8, torch.int64)
        ),
    )


def products(a, b, bias):
    overlapping = a.flatten().unfold(0, a.shape[1], 1)[:3]
    return (
        *(F.linear(a, b.T, bias), torch.addmm(a @ b, a, b), torch.addmm(a[:, :1], a, b)),
        *(a.T @ a, a[1:, 1:] @ b[1:], overlapping @ b, a[:1].expand(4, -1) @ b, a[:, :0] @ b[:0]),
        *(
            torch.baddbmm(bias, torch.stack([a, a * 2]), b.expand(2, -1, -1)),
            a @ b[:, :1],
            a[:1] @ b,
        ),
    )


def convolutions(x, w, b):
    return (
        F.conv2d(x, w, b, stride=2, padding=1),
        F.conv2d(F.pad(x, (0, 1, 2, 0)), w, stride=2),
        F.conv2d(x, w[:, :2], b, dilation=(2, 1), groups=2),
        F.conv2d(x, w[:4, :1], padding=1, groups=4),
        F.conv1d(x[:, :, 0], w[:, :, 0], b, padding=2),
        F.conv3d(x.unflatten(3, (2, 4)), w[..., None, :], b, padding=(0, 1, 1)),
        F.conv_transpose2d(x, w[:4], b[:4], stride=2, padding=1, output_padding=1),
        F.conv_transpose2d(x, w[:4], b[:4], dilation=3, output_padding=2),
    )


def attention(q, k, v):
    mask = (q[:1, :1, :, :1] * k[:1, :1, None, :, 0]).detach()
    wide_k, wide_v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = q @ wide_k.mT * 0.1
    return (
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(q, wide_k, wide_v, mask > 0.3),
        scores.masked_fill(mask > 0, -1e4).softmax(-1) @ wide_v[..., :5],
    )


def projected_loss(x, w, b, target):
    logits = F.linear(x, w, b)
    wide = torch.promote_types(x.dtype, torch.float32)
    plain = F.cross_entropy(F.linear(x * 2, w).to(wide), target.abs(), reduction="sum") / 300
    return F.cross_entropy(logits.to(wide), target, ignore_index=-1), plain


def loss_arguments(dtype):
    return lambda n: [
        *leaves((300 + n, 8), (1027, 8), [1027], dtype=dtype)(0),
        torch.randint(-1, 1027, (300 + n,)),
    ]


def updates(x, y, cache):
    x.mul_(y).add_(1)
    cache[:, 2].copy_(x.sum(1))
    y.sub_(y.amax(1, keepdim=True))
    return x[1:], cache.T, (z := x * 2), z[0]


FUNCTIONS = {
    **{f"elementary {t}": (elementary, edges(t)) for t in (torch.float32, torch.float64)},
    **{
        f"integers {t}": (integers, whole_numbers(t))
        for t in (torch.uint8, torch.int8, torch.int32, torch.int64)
    },
    "casts": (
        lambda x: (x.half() * 3, x.bfloat16() * 3, x.int(), x.bool(), x.abs().byte(), x.double()),
        leaves((33, 24)),
    ),
    "rotary": (rotary, lambda n: [leaf(3, 5 + n, 32), leaf(5 + n, 32)]),
    "pointwise": (lambda x, y: (F.gelu(x) * y,), lambda n: [leaf(6 + n, 10 + n), leaf(10 + n)]),
    "transposes": (
        lambda x, y: (x + y.mT, (x * 2).permute(2, 0, 1).contiguous()),
        lambda n: [leaf(3, 45 + n, 70), leaf(3, 70, 45 + n)],
    ),
    **{
        f"softmax of {length}": (
            lambda x: (x.softmax(1), x.argmax(1)),
            lambda n, length=length: [leaf(5 + n, length + n)],
        )
        for length in (7, 96, 1000, 9001)
    },
    **{
        f"layer norm of {length} {t}": (
            layer_norm,
            lambda n, length=length, t=t: leaves((70 + n, length), [length], [length], dtype=t)(0),
        )
        for length, t in (
            (12, torch.float32),
            (768, torch.float32),
            (1001, torch.float64),
            (512, torch.bfloat16),
            (4100, torch.float32),
        )
    },
    "batch norm": (batch_norm, norm_arguments(torch.contiguous_format)),
    "batch norm channels last": (batch_norm, norm_arguments(torch.channels_last)),
    "long rows": (
        lambda x: (x.sum(), x.amax(1), x[0, 1:].mean(), x[:, ::2].var(1)),
        lambda n: [leaf(2, 66001 + n)],
    ),
    "columns": (
        lambda x: (x.sum(0), x.amin(0), (x > 3).any(0), x[:7].prod(0), x.T.sum(0)),
        lambda n: [leaf(1500 + 700 * n, 36 + n)],
    ),
    "scans": (
        lambda x: (x.cumsum(0), x.cumsum(1), (x > 0).flatten().cumsum(0)),
        lambda n: [leaf(6 + n, 2100)],
    ),
    **{
        f"scatters {t}": (
            scatters,
            lambda n, t=t: [leaf(9, 24, dtype=t), torch.randint(9, (40 + n,))],
        )
        for t in (torch.float32, torch.float16)
    },
    **{
        f"{function.__name__} {t}": (function, leaves(*shapes, dtype=t))
        for function, shapes in (
            (products, [(5, 7), (7, 6), (6,)]),
            (convolutions, [(2, 4, 7, 8), (6, 4, 3, 3), (6,)]),
            (attention, [(1, 2, 70, 72), (1, 1, 67, 72), (1, 1, 67, 72)]),
        )
        for t in (torch.float32, torch.float64, torch.bfloat16)
    },
    **{
        f"projected loss {t}": (projected_loss, loss_arguments(t))
        for t in (torch.float32, torch.float64, torch.bfloat16)
    },
    "odd products torch.bfloat16": (
        lambda x, w, b, y: (F.linear(x / 8, w, b) @ y / 8,),
        leaves((129, 131), (133, 131), [133], (133, 128), dtype=torch.bfloat16),
    ),
    "pooling": (
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, 2, ceil_mode=True),
            F.max_pool3d(x.contiguous(), 2, (1, 1, 2)),
            F.max_pool2d(x, 2, dilation=2),
        ),
        lambda n: [
            torch.randn(2, 8, 7 + 2 * n, 9)
            .contiguous(memory_format=torch.channels_last)
            .requires_grad_()
        ],
    ),
    "widened gradient torch.bfloat16": (
        lambda x, w: (F.linear(x.bfloat16(), w.bfloat16()),),
        leaves((9, 16), (5, 16)),
    ),
    "updates": (updates, lambda n: [torch.randn(9, size) for size in (200, 200, 4)]),
    "constants": (lambda x: (x * torch.tensor([1.0, 2, 3]), x.sum() + 1), leaves((4, 3))),
    "libtorch": (
        lambda x: (
            x.sort().values * 2,
            torch.view_as_real(torch.fft.rfft(x.detach()).T.contiguous()),
        ),
        leaves((4, 6)),
    ),
}

SYMBOLIC = (
    *("rotary", "pointwise", "transposes", "softmax of 96", "layer norm of 768 torch.float32"),
    *("batch norm channels last", "long rows", "columns", "scans", "scatters torch.float32"),
    *("projected loss torch.bfloat16", "pooling"),
)
