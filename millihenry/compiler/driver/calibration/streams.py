"""The programs without dots that the cost function is fitted to. A case is a maker and its sizes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from millihenry.compiler.driver.calibration.products import Case, given
from millihenry.compiler.frontend.scans.api import associative_scan

f32, bf16 = torch.float32, torch.bfloat16


def image(batch: int, channels: int, side: int, last: bool, grad: bool = False) -> Tensor:
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty(batch, channels, side, side, dtype=bf16, memory_format=layout, requires_grad=grad)


def scaled(rows: int, width: int, dtype: torch.dtype = bf16) -> Case:
    return lambda x, a, b: (x * a + b).relu(), *(
        given(*shape, dtype=dtype) for shape in [(rows, width), (width,), (rows, 1)]
    )


def activated(count: int, dtype: torch.dtype = bf16) -> Case:
    return (
        lambda x, y: F.gelu(x) * y.sigmoid(),
        given(count, dtype=dtype, grad=True),
        given(count, dtype=dtype, grad=True),
    )


def narrowed(count: int) -> Case:
    return lambda x: (x * 2).bfloat16(), given(count, dtype=f32)


def dropped(rows: int, width: int) -> Case:
    return lambda x, y: F.dropout(x, 0.1) + y, given(rows, width, grad=True), given(rows, width)


def moments(count: int) -> Case:
    def fn(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Any:
        m, v = m.lerp(g, 0.1), v.lerp(g * g, 0.01)
        return p - m / (v.sqrt() + 1e-8), m, v

    return fn, *(given(count, dtype=f32) for _ in range(4))


def turned(count: int, rows: int, width: int, dtype: torch.dtype = bf16) -> Case:
    return lambda x, y: y + x.mT.tanh(), given(count, width, rows, dtype=dtype), given(count, rows, width, dtype=dtype)


def rotated(batch: int, length: int, heads: int, width: int) -> Case:
    def fn(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Any:
        x = F.rms_norm(x, [width], gain).transpose(1, 2) if width % 64 == 0 else x.transpose(1, 2)
        low, high = x.chunk(2, -1)
        return (x * cos + torch.cat([-high, low], -1) * sin).contiguous()

    return (
        fn,
        given(batch, length, heads, width, grad=True),
        given(width, grad=True),
        *(given(length, width) for _ in "cs"),
    )


def looked_up(count: int, rows: int, width: int) -> Case:
    return lambda table, at: table[at] * 2, given(rows, width), given(count, dtype=torch.int64)


def shifted(batch: int, side: int, width: int) -> Case:
    def fn(x: Tensor, gain: Tensor) -> Any:
        y = F.layer_norm(x, [width], gain).roll((3, 3), (1, 2))
        return y.view(batch, side // 8, 8, side // 8, 8, width).transpose(2, 3).contiguous()

    return fn, given(batch, side, side, width, grad=True), given(width, grad=True)


def summed(rows: int, width: int, dim: int, dtype: torch.dtype = bf16) -> Case:
    return lambda x: x.sum(dim), given(rows, width, dtype=dtype)


def _deviations(x: Tensor, *dims: int) -> tuple[Tensor, Tensor]:
    """The deviations and the variance. PyTorch's operators would take these CPU tensors' in float64."""
    centred = x.float() - x.float().mean(dims, keepdim=True)
    return centred, (centred * centred).mean(dims, keepdim=True)


def spread(rows: int, width: int, dim: int, dtype: torch.dtype = bf16) -> Case:
    return lambda x: _deviations(x, dim)[1], given(rows, width, dtype=dtype)


def largest(rows: int, width: int, dim: int, dtype: torch.dtype = bf16) -> Case:
    return lambda x: x.argmax(dim), given(rows, width, dtype=dtype)


def pooled(batch: int, pixels: int, channels: int) -> Case:
    return lambda x, a: F.silu(x * a).mean(1), given(batch, pixels, channels), given(channels)


def softmax(rows: int, width: int, dtype: torch.dtype = bf16, dim: int = 1) -> Case:
    return lambda x: x.softmax(dim), given(rows, width, dtype=dtype, grad=True)


def entropy(rows: int, width: int) -> Case:
    def fn(x: Tensor, labels: Tensor) -> Any:
        return F.cross_entropy(
            (x / 30).tanh().float() * 30 if width % 1000 == 0 else x.float(), labels, reduction="none"
        )

    return fn, given(rows, width, grad=True), given(rows, dtype=torch.int64)


def divergence(rows: int, width: int) -> Case:
    def fn(x: Tensor, y: Tensor) -> Any:
        return F.kl_div(x.float().log_softmax(1), y.float().log_softmax(1), reduction="none", log_target=True).sum(1)

    return fn, given(rows, width), given(rows, width)


def layer_norm(rows: int, width: int, dtype: torch.dtype = bf16) -> Case:
    shapes = (rows, width), (width,), (width,)
    return lambda x, w, b: F.layer_norm(x, [width], w, b), *(given(*each, dtype=dtype, grad=True) for each in shapes)


def residual_norm(rows: int, width: int) -> Case:
    def fn(x: Tensor, y: Tensor, w: Tensor) -> Any:
        wide = (x + y).float()
        return x + y, w * (wide * wide.square().mean(-1, keepdim=True).rsqrt()).bfloat16()

    return fn, given(rows, width, grad=True), given(rows, width, grad=True), given(width, grad=True)


def batch_norm(batch: int, channels: int, side: int, last: bool) -> Case:
    def fn(x: Tensor, w: Tensor, b: Tensor) -> Any:
        centred, variance = _deviations(x, 0, 2, 3)
        return (centred * variance.rsqrt() * w[:, None, None] + b[:, None, None]).to(x.dtype).relu()

    return fn, image(batch, channels, side, last, True), given(channels, grad=True), given(channels, grad=True)


def group_norm(batch: int, channels: int, side: int, last: bool) -> Case:
    return (
        lambda x, w: F.silu(F.group_norm(x, 32, w)),
        image(batch, channels, side, last, True),
        given(channels, grad=True),
    )


def depthwise(batch: int, channels: int, side: int, last: bool, window: int, stride: int = 1) -> Case:
    def fn(x: Tensor, w: Tensor) -> Any:
        return F.silu(F.conv2d(x, w, None, stride, window // 2, groups=channels))

    return fn, image(batch, channels, side, last, True), given(channels, 1, window, window, grad=True)


def causal(batch: int, length: int, channels: int, window: int) -> Case:
    def fn(x: Tensor, w: Tensor, b: Tensor) -> Any:
        return F.silu(F.conv1d(x.mT, w, b, padding=window - 1, groups=channels)[..., :length]).mT

    return (
        fn,
        given(batch, length, channels, grad=True),
        given(channels, 1, window, grad=True),
        given(channels, grad=True),
    )


def max_pooled(batch: int, channels: int, side: int, last: bool) -> Case:
    return lambda x: F.max_pool2d(x.relu(), 3, 2, 1), image(batch, channels, side, last, True)


def blurred(batch: int, side: int) -> Case:
    def fn(x: Tensor) -> Any:
        return x[:, 1:-1, 1:-1] * 4 - x[:, :-2, 1:-1] - x[:, 2:, 1:-1] - x[:, 1:-1, :-2] - x[:, 1:-1, 2:]

    return fn, given(batch, side, side, dtype=f32)


def resized(batch: int, channels: int, side: int, last: bool) -> Case:
    return lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), image(batch, channels, side, last)


def distances(rows: int, columns: int) -> Case:
    return (
        lambda a, b: (a[:, None] - b).square().sum(-1).sqrt(),
        given(rows, 3, dtype=f32),
        given(columns, 3, dtype=f32),
    )


def accumulated(batch: int, length: int, width: int, dtype: torch.dtype = f32) -> Case:
    return lambda x: x.cumsum(1), given(batch, length, width, dtype=dtype)


def log_accumulated(batch: int, length: int, width: int) -> Case:
    return lambda x, y: (x.logcumsumexp(1) - y).exp(), *(given(batch, length, width, dtype=f32) for _ in "xy")


def recurrent(batch: int, length: int, width: int, reverse: bool = False) -> Case:
    def step(earlier: Any, later: Any) -> Any:
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    def fn(decay: Tensor, x: Tensor) -> Any:
        return associative_scan(step, (decay.exp(), x), dim=1, reverse=reverse)[1]

    return fn, *(given(batch, length, width, dtype=f32, grad=True) for _ in "xy")


def crossed(batch: int, rows: int, width: int) -> Case:
    """A loop in which rows meet columns."""
    return lambda x, y: (x * y.mT).tanh().sum(1), given(batch, rows, width), given(batch, width, rows)


def vector(rows: int, width: int, bits: int = 16, gated: bool = False) -> Case:
    def product(x: Tensor, w: Tensor, scales: Tensor) -> Any:
        if bits == 4:
            codes = torch.stack([w & 15, w >> 4], -1).view(rows, -1, 64)
            return F.linear(x, ((codes.to(x.dtype) - 8) * scales[..., None]).flatten(1))
        return F.linear(x, w) if bits == 16 else F.linear(x, w.to(x.dtype)) * scales[:, 0]

    def fn(x: Tensor, gain: Tensor, *weights: Tensor) -> Any:
        if not gated:
            return product(x, *weights[:2]) + 1
        x = F.rms_norm(x, [width], gain)
        return F.silu(product(x, *weights[:2])) * product(x, *weights[2:])

    dtype = {16: bf16, 8: torch.int8, 4: torch.uint8}[bits]
    shapes = [((rows, width // (1 + (bits == 4))), dtype), ((rows, width // 64 if bits == 4 else 1), bf16)] * 2
    return fn, given(1, width), given(width), *(given(*shape, dtype=dtype) for shape, dtype in shapes)


def transposed_vector(rows: int, width: int) -> Case:
    return torch.mm, given(1, rows), given(rows, width)


def _of(maker: Callable[..., Case], *sizes: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [(maker, *each) for each in sizes]


CASES: list[tuple[Any, ...]] = [
    *_of(scaled, (16384, 4096), (16384, 2048, f32), (300000, 96), (9001, 3001), (64, 1024), (1024, 768)),
    *_of(activated, (2**25,), (2**24, f32), (2**19,)),
    *_of(narrowed, (2**26,), (2**14,), (3 * 2**20,)),
    *_of(dropped, (16384, 1024)),
    *_of(moments, (2**23,), (2**16,)),
    *_of(
        turned, (1, 8192, 4096), (1, 4096, 4096, f32), (128, 3136, 64), (64, 3, 65536), (16, 1001, 1001), (512, 49, 768)
    ),
    *_of(rotated, (8, 2048, 16, 128), (16, 1024, 12, 96), (16, 1, 32, 64)),
    *_of(looked_up, (32768, 100000, 1024), (2**20, 2**20, 32), (8, 30000, 2048)),
    *_of(shifted, (64, 64, 96), (64, 16, 384)),
    *_of(
        summed,
        (16384, 4096, 1),
        (2**21, 24, 1),
        (2**19, 100, 1, f32),
        (512, 131072, 1),
        (4096, 10007, 1),
        (1, 2**25, 1, f32),
    ),
    *_of(
        summed,
        (16384, 4096, 0),
        (200704, 96, 0),
        (12544, 384, 0),
        (256, 131072, 0, f32),
        (8192, 3001, 0),
        (16, 2**21, 0),
    ),
    *_of(
        summed,
        (100, 700001, 0),
        (65536, 1001, 0),
        (16384, 4099, 0, f32),
        (2**20, 33, 0),
        (2**20, 65, 1),
        (64, 10**6 + 3, 1),
    ),
    *_of(softmax, (2**19, 65), (2**20, 33, f32), (4096, 16385), (128, 500001)),
    *_of(layer_norm, (2**18, 200), (2**19, 64), (1024, 65536), (65536, 513, f32)),
    *_of(accumulated, (2**19, 65, 1), (16384, 4099, 1, bf16), (64, 512, 1001)),
    *_of(spread, (32768, 2048, 0, f32), (2048, 32768, 1), (262144, 200, 1)),
    *_of(largest, (2048, 32000, 1), (1, 50000, 1), (65536, 1000, 1), (4096, 8192, 0, f32)),
    *_of(pooled, (256, 3136, 96), (256, 196, 480), (128, 49, 1152)),
    *_of(
        softmax,
        (524288, 49),
        (262144, 128),
        (65536, 512),
        (16384, 2048, f32),
        (32768, 1025),
        (4096, 8192),
        (1536, 20000),
    ),
    *_of(
        softmax,
        (1024, 32768, f32),
        (512, 131072),
        (2**21, 8, f32),
        (256, 1024),
        (512, 65536, bf16, 0),
        (8192, 4099, f32),
    ),
    *_of(entropy, (2048, 32768), (1024, 50257), (1024, 64000), (65536, 1001)),
    *_of(divergence, (1024, 50257), (8192, 4096)),
    *_of(
        layer_norm,
        (200704, 128),
        (32768, 768),
        (16384, 2048),
        (8192, 4096, f32),
        (4096, 12288),
        (16384, 2049),
        (128, 768),
    ),
    *_of(residual_norm, (8192, 1024), (4096, 2304), (8192, 5120), (8, 2048), (32, 4096)),
    *_of(batch_norm, (128, 64, 56, True), (128, 64, 56, False), (256, 512, 7, True), (128, 256, 14, False)),
    *_of(group_norm, (16, 128, 128, False), (16, 320, 64, True), (64, 512, 16, False)),
    *_of(
        depthwise, (128, 96, 56, True, 3), (128, 32, 112, True, 3), (128, 96, 112, True, 3, 2), (256, 672, 14, True, 5)
    ),
    *_of(depthwise, (128, 144, 56, True, 5, 2), (64, 128, 56, False, 3), (256, 1152, 7, True, 3)),
    *_of(causal, (8, 4096, 2048, 4), (32, 1024, 1536, 3), (12, 2048, 3072, 4)),
    *_of(max_pooled, (64, 64, 112, True), (64, 64, 112, False)),
    *_of(blurred, (8, 2048), (512, 258)),
    *_of(resized, (16, 128, 64, True), (16, 128, 64, False)),
    *_of(distances, (8192, 4096)),
    *_of(accumulated, (8192, 4096, 1), (262144, 128, 1), (1024, 50000, 1), (32, 1024, 1024), (256, 256, 1024, bf16)),
    *_of(accumulated, (4096, 12000, 1, bf16), (8, 2048, 2048)),
    *_of(log_accumulated, (8192, 3000, 1), (16, 2048, 1024)),
    *_of(recurrent, (24, 2048, 1024), (96, 384, 512), (12288, 3072, 1, True)),
    *_of(recurrent, (6, 6144, 2560), (16, 3072, 768), (20000, 2048, 1, True), (5000, 8192, 1, True), (9000, 4096, 1)),
    *_of(accumulated, (1, 9000, 12000), (3, 8000, 5000)),
    *_of(softmax, (3000, 24576), (2500, 30000), (5000, 20480)),
    *_of(crossed, (16, 2048, 2048), (64, 512, 1536)),
    *_of(vector, (2048, 2048), (2048, 5632), (4096, 14336), (32000, 2048), (768, 3072), (5632, 2048, 16, True)),
    *_of(vector, (2048, 2048, 8), (2048, 5632, 8), (5632, 2048, 8, True), (14336, 4096, 8, True)),
    *_of(vector, (2048, 2048, 4), (2048, 5632, 4), (5632, 2048, 4, True), (32000, 2048, 4), (4096, 14336, 4)),
    *_of(transposed_vector, (4096, 4096), (3072, 768)),
]
