"""What jaxconv costs on the host, beside plain JAX: eager calls, and tracing and lowering."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxconv
from jaxconv._bench import turns
from jaxconv._bench.rows import Shape
from jaxconv._compare import clock

_LAYERS = 50
_ROUNDS = 5
_TINY = (1, 4, 4, 8)
_NUMBERS = ("NHWC", "HWIO", "NHWC")


def _conv(ours: bool, x: jax.Array, w: jax.Array) -> jax.Array:
    conv: Any = jaxconv.conv_general_dilated if ours else jax.lax.conv_general_dilated
    return conv(x, w, (1, 1), "SAME", dimension_numbers=_NUMBERS)


def _norm(ours: bool, x: jax.Array, scale: jax.Array) -> jax.Array:
    if ours:
        return jaxconv.group_norm(x, scale, scale, num_groups=4)
    u, axes = x.reshape(*x.shape[:-1], 4, -1), (1, 2, 4)
    u = (u - u.mean(axes, keepdims=True)) * jax.lax.rsqrt(u.var(axes, keepdims=True) + 1e-5)
    return u.reshape(x.shape) * scale + scale


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    call = functools.partial(function, *arguments)
    jax.block_until_ready(call())
    return turns.median_seconds(call, jax.block_until_ready)


def _eager(layer: Callable[..., jax.Array], shape: Shape, ours: bool) -> float:
    return _seconds(layer, ours, jnp.ones(_TINY), jnp.ones(shape))


def _accelerated(is_model: bool, is_jitted: bool, ours: bool) -> float:
    """Two blocks in Flax, as a model or as the function that applies it."""
    from flax import linen

    def block() -> list[Any]:
        return [linen.Conv(8, (5, 5), feature_group_count=8), linen.GroupNorm(4), linen.silu]

    model, x = linen.Sequential(block() + block()), jnp.ones(_TINY)
    apply: Any = model.apply
    if ours:
        apply = jaxconv.accelerate(model).apply if is_model else jaxconv.accelerate(apply)
    return _seconds(jax.jit(apply) if is_jitted else apply, model.init(jax.random.key(0), x), x)


def _lowering(shapes: int, with_norms: bool, ours: bool) -> float:
    """From cold caches. Layers come in runs of one shape, as in real models."""
    widths = [8 * (1 + i * shapes // _LAYERS) for i in range(_LAYERS)]

    def loss(parameters: list[Any], x: jax.Array) -> jax.Array:
        for w, scale in parameters:
            x = _conv(ours, jnp.pad(x, [(0, 0)] * 3 + [(0, w.shape[-1] - x.shape[-1])]), w)
            x = jax.nn.relu(_norm(ours, x, scale) if with_norms else x)
        return x.sum()

    array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    parameters = [(array((3, 3, n, n)), array((n,))) for n in widths]
    jax.clear_caches()
    return clock.seconds(lambda: jax.jit(jax.grad(loss)).lower(parameters, array((2, 8, 8, 8))))


_CASES: dict[str, Callable[[bool], float]] = {
    "eager conv": functools.partial(_eager, _conv, (3, 3, 8, 8)),
    "eager group norm": functools.partial(_eager, _norm, (8,)),
    "jitted accelerated model": functools.partial(_accelerated, True, True),
    "eager accelerated model": functools.partial(_accelerated, True, False),
    "eager accelerated function": functools.partial(_accelerated, False, False),
    **{
        f"lower {_LAYERS} {layers} of {shapes} kind{'s' * (shapes > 1)}": functools.partial(
            _lowering, shapes, layers != "convs"
        )
        for layers in ("convs", "convs and norms")
        for shapes in (1, 5, _LAYERS)
    },
}


def measure() -> dict[str, dict[str, float]]:
    """Microseconds: the least of several rounds, in which the two take turns."""
    results = {}
    for name, case in _CASES.items():
        ours, theirs = zip(*((case(True), case(False)) for _ in range(_ROUNDS)), strict=True)
        results[name] = {"jaxconv": round(1e6 * min(ours), 1), "xla": round(1e6 * min(theirs), 1)}
    return results
