"""Times a row in PyTorch, as favourably as PyTorch allows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from jaxconv._bench import turns
from jaxconv._bench.rows import Row, Shape

Layer = Callable[..., Any]

_ACTIVATIONS: dict[Any, Layer] = {
    None: lambda z: z,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "gelu_exact": F.gelu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "mish": F.mish,
    "hard_swish": F.hardswish,
}


def _at_least_2d(values: Any, filler: Any) -> Any:
    """PyTorch has no channels-last format for one spatial axis."""
    return (filler, *values) if len(values) == 1 else tuple(values)


def _norm(row: Row, x: Any, *parameters: Any) -> Any:
    if row.family == "batch_norm":  # cuDNN's takes float32 parameters.
        return F.batch_norm(x, None, None, *parameters, training=True)
    rounded = [parameter.to(x.dtype) for parameter in parameters]
    if row.family == "group_norm":
        return F.group_norm(x, row.groups, *rounded)
    norm = getattr(F, row.family)
    return norm(x.movedim(1, -1), [row.features_in], *rounded, eps=1e-5).movedim(-1, 1)


def _layer(row: Row) -> tuple[Layer, Shape]:
    """The layer and its input's size. An uneven padding is added to the input, free of charge."""
    activation = _ACTIVATIONS[row.activation]
    if row.is_norm:
        return lambda *arguments: activation(_norm(row, *arguments)), row.spatial
    extras = {}
    if row.transposed:
        spatial = row.spatial
        each = zip(row.spatial, row.stride, row.windows, row.out_spatial, strict=True)
        surplus = [(n - 1) * s + window - out for n, s, window, out in each]
        padding = [max((n + 1) // 2, 0) for n in surplus]
        regained = [2 * cut - n for cut, n in zip(padding, surplus, strict=True)]
        extras["output_padding"] = _at_least_2d(regained, 0)
    else:
        spatial = tuple(
            n + abs(low - high) for n, (low, high) in zip(row.spatial, row.pads, strict=True)
        )
        padding = [min(pair) for pair in row.pads]
    conv = functools.partial(
        getattr(F, f"conv{'_transpose' * row.transposed}{max(len(spatial), 2)}d"),
        stride=_at_least_2d(row.stride, 1),
        padding=_at_least_2d(padding, 0),
        dilation=_at_least_2d(row.dilation, 1),
        groups=row.groups,
        **extras,
    )
    return lambda *arguments: activation(conv(*arguments)), spatial


def _inputs(
    row: Row, spatial: Shape, channels_last: bool, device: str
) -> tuple[Any, Any, list[Any]]:
    dtype = getattr(torch, row.dtype)

    def tensor(outer: int, channels: int, sizes: Shape) -> Any:
        values = torch.randn(outer, channels, *_at_least_2d(sizes, 1), dtype=dtype, device=device)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values

    if row.is_norm:
        parameters = [torch.randn(row.features_in, device=device) for _ in row.norm_parameters]
    else:
        outer, inner = (row.features_out, row.features_in)[:: -1 if row.transposed else 1]
        parameters = [tensor(outer, inner // row.groups, row.kernel)]
        parameters += [torch.randn(row.features_out, dtype=dtype, device=device)] * row.bias
    x, dy = (
        tensor(row.batch, row.features_in, spatial),
        tensor(row.batch, row.features_out, row.out_spatial),
    )
    if row.grads and not row.per_example:
        for leaf in [x] * ("x" in row.grads) + parameters:
            leaf.requires_grad_()
    return x, dy, parameters


def _step(row: Row, layer: Layer, copies: list[tuple[Any, Any, list[Any]]]) -> list[Any]:
    def single(x: Any, dy: Any, parameters: list[Any]) -> Any:
        y, pullback = torch.func.vjp(layer, x[None], *parameters)
        return y, pullback(dy[None])

    if row.grads and row.per_example:
        return [torch.func.vmap(single, (0, 0, None))(*copy) for copy in copies]
    ys = [layer(x, *parameters) for x, _, parameters in copies]
    if not row.grads:
        return ys
    return [
        (y, torch.autograd.grad(y, [leaf for leaf in (x, *parameters) if leaf.requires_grad], dy))
        for y, (x, dy, parameters) in zip(ys, copies, strict=True)
    ]


def _seconds(step: Callable[[], Any], device: str) -> float:
    if device == "cpu":
        step()
        return turns.median_seconds(step, lambda _: None)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Tunes and compiles, which a capture does not allow.
        step()
    # By default, another thread's call to CUDA would spoil the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return turns.median_seconds(graph.replay, lambda _: torch.cuda.synchronize())


def measure(row: Row, compiled: bool, device: str) -> dict[str, float]:
    torch.backends.cudnn.benchmark = True
    layer, spatial = _layer(row)
    formats = [row.channels == "last"]
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, dynamic=False)
    elif row.channels == "last":
        formats.append(False)
    times = []
    for channels_last in formats:
        copies = [_inputs(row, spatial, channels_last, device) for _ in range(row.copies)]
        times.append(_seconds(functools.partial(_step, row, layer, copies), device))
    return {"microseconds": 1e6 * min(times) / row.copies}
