"""Cases and workloads for `conv2d`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    Workload,
    amid_poison,
    every_other,
    first_repeated,
    misaligned,
    viewed,
)


def _sizes(
    image: tuple[int, int, int, int],
    filters: int,
    taps: tuple[int, int] = (3, 3),
    *,
    bias: bool = False,
    **steps: Any,
) -> Arguments:
    batch, channels, height, width = image

    def arguments(make: Inputs) -> dict[str, Any]:
        x, weight = make.randn(batch, height, width, channels), make.randn(filters, *taps, channels)
        weight *= max(weight.shape[1:].numel(), 1) ** -0.5  # Results near 1, where a bias matters.
        return {
            "x": x.permute(0, 3, 1, 2),
            "weight": weight.permute(0, 3, 1, 2),
            "bias": make.randn(filters) if bias else None,
            **steps,
        }

    return arguments


def conv2d_cases() -> Iterator[Case]:
    for group in (_windows, _views, _large, _sequences):
        yield from group()


def _windows() -> Iterator[Case]:
    image = (2, 64, 9, 11)
    yield Case("basic", "3x3", _sizes(image, 72, padding=1), dtypes=HALVES)
    yield Case("basic", "bias", _sizes(image, 136, padding=1, bias=True))
    yield Case("basic", "1x1", _sizes((2, 136, 9, 11), 264, (1, 1)))
    yield Case("basic", "no_padding", _sizes(image, 72))
    yield Case("basic", "stride", _sizes((2, 64, 17, 14), 72, stride=2, padding=1))
    yield Case("basic", "dilation", _sizes(image, 72, dilation=2, padding=2))
    yield Case("basic", "same_2x4", _sizes(image, 72, (2, 4), padding="same"))
    yield Case("basic", "patches", _sizes((3, 3, 20, 24), 72, (4, 4), stride=4, bias=True))
    uneven: dict[str, Any] = {"stride": (1, 3), "padding": (2, 1), "dilation": (3, 2)}
    yield Case("ragged", "unequal_pairs", _sizes((3, 24, 10, 19), 40, (2, 3), **uneven))
    yield Case("ragged", "stem", _sizes((1, 3, 23, 21), 64, (7, 7), stride=2, padding=3))
    yield Case("ragged", "50_to_111", _sizes((3, 50, 7, 5), 111, padding=1, bias=True))
    yield Case("ragged", "136_channels", _sizes((1, 136, 9, 8), 8, padding=1))
    yield Case("ragged", "one_element", _sizes((1, 1, 1, 1), 1, (1, 1)))
    yield Case("ragged", "one_pixel", _sizes((3, 64, 1, 1), 72, padding=1))
    yield Case("ragged", "one_row", _sizes((1, 16, 1, 301), 24, (1, 5), padding=(0, 2)))
    yield Case("ragged", "one_column", _sizes((1, 16, 70, 1), 24, (3, 1)))
    yield Case("ragged", "40_pixels", _sizes((2, 64, 4, 5), 72, padding=1))
    yield Case("ragged", "wide_stride", _sizes((2, 16, 9, 40), 24, (1, 2), stride=(1, 9)))
    only_padding = _sizes((1, 64, 3, 3), 72, (1, 1), padding=4)
    yield Case("ragged", "only_padding", only_padding, known=[Known("out", 0.0, (..., 0))])
    for side in (3, 7, 12):
        sizes = _sizes((1, 72, side, side), 136, padding=1)
        yield Case("ragged", f"configs_{side}x{side}", sizes, Check.CONFIGS)

    # With all ones, a pixel counts the taps that fall inside the image.
    ones = viewed(_sizes(image, 72, padding=1), torch.ones_like, "x", "weight")
    taps = {(0, 0): 4, (0, 5): 6, (4, 10): 6, (4, 5): 9, (8, 10): 4}
    counts = [Known("out", 64 * count, (..., *pixel)) for pixel, count in taps.items()]
    yield Case("basic", "ones", ones, known=counts)

    yield Case("empty", "no_batch", _sizes((0, 8, 5, 5), 16))
    yield Case("empty", "no_filters", _sizes((2, 8, 5, 5), 0))
    just_bias = [Known("out", lambda arguments: arguments["bias"][:, None, None])]
    yield Case("empty", "no_channels", _sizes((2, 0, 5, 5), 16, bias=True), known=just_bias)


def _views() -> Iterator[Case]:
    def cropped(tensor: Tensor) -> Tensor:
        """Channels last, with NaN where the padding would lie."""
        batch, channels, height, width = tensor.shape
        buffer = tensor.new_full((batch, height + 2, width + 2, channels), torch.nan)
        return buffer.permute(0, 3, 1, 2)[..., 1:-1, 1:-1].copy_(tensor)

    def some_channels(tensor: Tensor) -> Tensor:
        return amid_poison(tensor.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def off_by_one(tensor: Tensor) -> Tensor:
        return misaligned(tensor.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    sizes = _sizes((2, 40, 7, 9), 72, padding=1, bias=True)
    for view in (
        Tensor.contiguous,
        cropped,
        some_channels,
        off_by_one,
        every_other,
        first_repeated,
    ):
        yield Case("views", view.__name__, viewed(sizes, view, "x", "weight"))
    for view in (misaligned, every_other):
        yield Case("views", f"{view.__name__}_bias", viewed(sizes, view, "bias"))

    def spoiled(x: Tensor) -> Tensor:
        """In memory, these pixels lie where the padding of the next row and image would."""
        x[0, 0, -1, -1] = x[1, 0, 3, 0] = torch.nan
        return x

    yield Case("poison", "at_the_edges", viewed(sizes, spoiled, "x"), gives_nan=True)


def _large() -> Iterator[Case]:
    for name, sizes in (
        ("resnet", _sizes((9, 256, 56, 56), 256, padding=1)),
        ("resnet_7x7", _sizes((33, 512, 7, 7), 520, padding=1, bias=True)),
        ("resnet_stem", _sizes((4, 3, 224, 224), 64, (7, 7), stride=2, padding=3)),
        ("downsample", _sizes((5, 320, 63, 65), 320, stride=2, padding=1, bias=True)),
        ("atrous", _sizes((2, 128, 65, 65), 256, dilation=12, padding=12)),
        ("wide_padding", _sizes((1, 64, 9, 300), 72, dilation=(1, 140), padding=(1, 140))),
        ("vit_patches", _sizes((3, 3, 224, 224), 1152, (14, 14), stride=14, bias=True)),
    ):
        yield Case("ragged", name, sizes, Check.VALUES | Check.REPEATABILITY, hardware=True)
    yield Case("huge", "x", _sizes((2**13 + 3, 256, 32, 32), 8, padding=1), batched=("x",))
    yield Case("huge", "out", _sizes((2**13 + 3, 8, 32, 32), 256, padding=1), batched=("x",))


def _sequences() -> Iterator[Case]:
    layer = [_sizes((b, 16, side, 9), 24, padding=1) for b, side in ((2, 7), (3, 10), (4, 5))]
    yield Case("basic", "repeated", layer[0], Check.REPEATABILITY)
    yield Case("basic", "sizes", layer[0], Check.TRACING, then=layer[1:])
    yield Case("basic", "replay", layer[0], Check.STREAMS, then=[layer[0]] * 2)
    sweep = [_sizes((batch, 16, batch + 1, 5), 24, padding=1) for batch in range(1, 10)]
    yield Case("basic", "sweep", sweep[0], Check.COMPILE_STORM, then=sweep[1:])


def conv2d_workloads() -> Iterator[Workload]:
    def cudnn(x: Tensor, **rest: Any) -> Tensor:
        return torch.conv2d(x, **rest)

    peers = {"cuDNN": cudnn}
    yield Workload("3x3, 64x256x56x56", _sizes((64, 256, 56, 56), 256, padding=1), peers, 0.85)
    yield Workload("1x1, 64x256x56x56", _sizes((64, 256, 56, 56), 256, (1, 1)), peers)
    strided = _sizes((64, 256, 56, 56), 512, stride=2, padding=1)
    yield Workload("3x3, stride 2, 64x256x56x56 to 512", strided, peers)
    yield Workload("host", _sizes((1, 64, 8, 8), 64, padding=1), peers, host=True)
