"""Times a whole step in PyTorch: channels last, bfloat16 by autocast or TF32, and a fused Adam."""

import functools
from typing import Any

import torch

from jaxconv._bench import backend, turns
from jaxconv._bench.models import in_torch
from jaxconv._bench.models.network import Model


def measure(model: Model, compiled: bool, queued: int, awaited: int) -> dict[str, float]:
    assert model.in_torch
    name, work, channel_axis = model.in_torch
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, as in JAX
    device, dtype = backend.for_torch(), getattr(torch, model.dtype)
    casting = functools.partial(torch.autocast, device, torch.bfloat16, dtype == torch.bfloat16)
    network = getattr(in_torch, name)().to(device, memory_format=torch.channels_last)
    network.requires_grad_(work != "inference")
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)
    inputs = [
        torch.randn(shape, dtype=dtype, device=device)
        .movedim(channel_axis, -1)
        .contiguous()
        .movedim(-1, 1)
        for shape in model.shapes
    ]
    with torch.no_grad(), casting():
        target = torch.randn_like(network(*inputs))

    def loss() -> torch.Tensor:
        with casting():
            return (network(*inputs).float() - target).square().mean()

    forward: Any = torch.compile(loss, dynamic=False) if compiled else loss

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        value = forward()
        if work != "inference":
            value.backward()
        if work == "adam":
            optimizer.step()
        return value.detach()

    float(step())  # It tunes and compiles.
    return {
        "microseconds": 1e6 * turns.median_seconds(step, float, queued),
        "awaited_microseconds": 1e6 * turns.median_seconds(step, float, 1, awaited),
    }
