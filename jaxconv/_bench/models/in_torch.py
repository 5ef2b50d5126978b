"""Some of the models in PyTorch, layer for layer. As usual there, strided layers pad evenly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jaxconv._bench.models.classifiers import CLASSES
from jaxconv._bench.models.unets import DIFFUSION_WIDTHS, TIME_FEATURES


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = True) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv(inputs, outputs, size, stride, False), nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(_normed(inputs, width, 1), nn.ReLU(True)),
            *(_normed(width, width, 3, stride), nn.ReLU(True)),
            _normed(width, 4 * width, 1),
        )
        is_same = inputs == 4 * width
        self.shortcut = nn.Identity() if is_same else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(_normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        inputs = 64
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                self.append(_Bottleneck(inputs, 64 << stage, 2 if stage and not block else 1))
                inputs = 256 << stage
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES)])


class _ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.dense = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width)),
            *(nn.GELU("tanh"), nn.Linear(4 * width, width)),
        )
        self.gain = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        h = self.dense(self.conv(x).movedim(1, -1))
        return x + (self.gain.to(h.dtype) * h).movedim(-1, 1)


class ConvNeXtTiny(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 96, 4, 4), _ChannelNorm(96))
        for stage, blocks in enumerate((3, 3, 9, 3)):
            width = 96 << stage
            if stage:
                self.extend([_ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)])
            self.extend([_ConvNeXtBlock(width) for _ in range(blocks)])
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.extend([nn.LayerNorm(width), nn.Linear(width, CLASSES)])


def _activated(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), _conv(inputs, outputs, 3))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = _activated(inputs, width), _activated(width, width)
        self.shortcut = nn.Identity() if inputs == width else _conv(inputs, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x)) + self.shortcut(x)


class _DiffusionBlock(_Block):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width)
        self.of_time = nn.Linear(TIME_FEATURES, width)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:  # type: ignore[override]
        h = self.first(x) + self.of_time(embedding)[..., None, None]
        return self.second(h) + self.shortcut(x)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.heads = nn.GroupNorm(32, width), heads
        self.dense = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens, (*inner, outer) = self.norm(x).flatten(2).mT, self.dense
        by_head = (dense(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2) for dense in inner)
        mixed = F.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
        return x + outer(mixed).mT.unflatten(2, x.shape[2:])


class DiffusionUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        inputs, skips = DIFFUSION_WIDTHS[0], []
        self.embed, self.stem = nn.Linear(128, TIME_FEATURES), _conv(3, inputs, 3)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, width in enumerate(DIFFUSION_WIDTHS):
            if level:
                self.down.append(_conv(inputs, inputs, 3, 2))
            for _ in range(2):
                self.down.append(_DiffusionBlock(inputs, width))
                skips.append(inputs := width)
        self.attention = _Attention(inputs, 6)
        for level, width in reversed(list(enumerate(DIFFUSION_WIDTHS))):
            for _ in range(2):
                self.up.append(_DiffusionBlock(inputs + skips.pop(), width))
                inputs = width
            if level:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), _conv(width, width, 3)))
        self.head = _activated(inputs, 3)

    def forward(self, image: Tensor, time: Tensor) -> Tensor:
        embedding, x, skips = F.silu(self.embed(time)), self.stem(image), []
        for layer in self.down:
            if isinstance(layer, _DiffusionBlock):
                skips.append(x := layer(x, embedding))
            else:
                x = layer(x)
        x = self.attention(x)
        for layer in self.up:
            if isinstance(layer, _DiffusionBlock):
                x = layer(torch.cat([x, skips.pop()], 1), embedding)
            else:
                x = layer(x)
        return self.head(x)


class VaeDecoder(nn.Sequential):
    """Stable Diffusion's."""

    def __init__(self) -> None:
        inputs = 512
        super().__init__(_conv(4, 4, 1), _conv(4, inputs, 3))
        self.extend([_Block(inputs, inputs), _Attention(inputs, 1), _Block(inputs, inputs)])
        for level, width in enumerate((512, 512, 256, 128)):
            if level:
                self.extend([nn.Upsample(scale_factor=2), _conv(inputs, inputs, 3)])
            self.extend([_Block(inputs, width), _Block(width, width), _Block(width, width)])
            inputs = width
        self.append(_activated(inputs, 3))
