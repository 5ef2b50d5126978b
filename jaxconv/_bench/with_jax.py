"""Times a row in JAX, on jaxconv or on XLA."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxconv
from jaxconv._bench import turns
from jaxconv._bench.rows import Row, random_array
from jaxconv._compare import clock
from jaxconv._core import native
from jaxconv._stages.activations import activate

Layer = Callable[..., jax.Array]


def _our_norm(row: Row, axis: int) -> Layer:
    norm = functools.partial(getattr(jaxconv, row.family), activation=row.activation)
    if row.family == "batch_norm":
        return lambda *arrays: norm(*arrays, channel_axis=axis)[0]
    own = {"num_groups": row.groups, "channel_axis": axis} if row.family == "group_norm" else {}
    return functools.partial(norm, **own)


def _norm(row: Row, ours: bool) -> Layer:
    axis = -1 if row.channels == "last" else 1
    if ours:
        return _our_norm(row, axis)
    from flax import linen

    make: Any = {
        "group_norm": functools.partial(linen.GroupNorm, row.groups),
        "batch_norm": functools.partial(linen.BatchNorm, use_running_average=False),
        "layer_norm": linen.LayerNorm,
        "rms_norm": linen.RMSNorm,
    }[row.family]

    def stock(x: jax.Array, *parameters: jax.Array) -> jax.Array:
        variables = {"params": dict(zip(row.norm_parameters, parameters, strict=True))}
        layer = make(epsilon=1e-5, dtype=x.dtype)
        y, _ = layer.apply(variables, jnp.moveaxis(x, axis, -1), mutable="batch_stats")
        return activate(row.activation, jnp.moveaxis(y, -1, axis))

    return stock


def _conv(row: Row, ours: bool) -> Layer:
    s = "DHW"[-len(row.spatial) :]
    numbers = (
        (f"N{s}C", f"{s}IO", f"N{s}C") if row.channels == "last" else (f"NC{s}", f"OI{s}", f"NC{s}")
    )
    module: Any = jaxconv if ours else jax.lax

    def layer(x: jax.Array, w: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        fused = {"bias": bias, "activation": row.activation} if ours else {}
        if row.transposed:
            y = module.conv_transpose(x, w, row.stride, row.padding, row.dilation, numbers, **fused)
        else:
            y = module.conv_general_dilated(
                x, w, row.stride, row.pads, None, row.dilation, numbers, row.groups, **fused
            )
        if ours:
            return y
        if bias is not None:
            y += jnp.expand_dims(bias, [i for i, c in enumerate(numbers[2]) if c != "C"])
        return activate(row.activation, y)

    return layer


def _program(row: Row, ours: bool) -> Any:
    """From a list of (x, dy, parameters) to each one's y and gradients."""
    layer = (_norm if row.is_norm else _conv)(row, ours)

    def forward(x: jax.Array, parameters: list[jax.Array]) -> Any:
        return (
            jax.vjp(layer, x, *parameters)
            if "x" in row.grads
            else jax.vjp(functools.partial(layer, x), *parameters)
        )

    def step(xs: Any, dys: Any, parameters: Any) -> Any:
        if not row.grads:
            return [layer(x, *own) for x, own in zip(xs, parameters, strict=True)]
        ys, pullbacks = zip(*map(forward, xs, parameters), strict=True)
        if row.is_norm or row.activation:  # As in a model, XLA may recompute what these save.
            ys, dys = jax.lax.optimization_barrier((ys, dys))
        else:
            ys, pullbacks, dys = jax.lax.optimization_barrier((ys, pullbacks, dys))
        return [(y, pullback(dy)) for y, pullback, dy in zip(ys, pullbacks, dys, strict=True)]

    def per_example(xs: Any, dys: Any, parameters: Any) -> Any:
        xs, dys = jax.tree.map(lambda a: a[:, None], (xs, dys))
        return jax.vmap(step, (0, 0, None))(xs, dys, parameters)

    return jax.jit(per_example if row.per_example else step)


@functools.lru_cache(maxsize=1)
def _arguments(row: Row) -> tuple[list[Any], ...]:
    if row.is_norm:
        parameters = [random_array((row.features_in,), "float32")] * len(row.norm_parameters)
    else:
        parameters = [
            random_array(shape, row.dtype)
            for shape in [row.w_shape, (row.features_out,)][: 1 + row.bias]
        ]
    host = (row.data(row.x_shape), row.data(row.y_shape), parameters)
    return tuple([jax.tree.map(jnp.array, part) for _ in range(row.copies)] for part in host)


def _engines(program: Any, arguments: Any, known_plans: int) -> list[str]:
    """Those that were offered the row, without the ones that lost every timing."""
    records = native.module.conv_plans(known_plans) if native.module else []
    won = {chosen.split()[0] for _, chosen, _, _ in records}
    lost = {plan.split()[0] for _, _, timed, _ in records for plan, _ in timed} - won
    offered = {name for call in jaxconv.explain(program)(*arguments) for name in call.engines}
    return sorted((offered - lost - {"depthwise"} if won else offered) | won)


def measure(row: Row, ours: bool) -> dict[str, Any]:
    arguments = jax.block_until_ready(_arguments(row))
    program = _program(row, ours)
    known_plans = native.module.conv_plan_count() if native.module else 0
    first_call = clock.seconds(lambda: jax.block_until_ready(program(*arguments)))
    # On a CPU, queued calls would hide no latency, and their results would pile up in memory.
    finish = jax.block_until_ready if jax.default_backend() == "cpu" else lambda results: results
    each = (
        turns.median_seconds(lambda: finish(program(*arguments)), jax.block_until_ready)
        / row.copies
    )
    result: dict[str, Any] = {"microseconds": 1e6 * each, "first_call_seconds": first_call}
    if ours:  # Copies share their temporaries, so these are counted on a single one.
        single = [part[:1] for part in arguments]
        memory = program.lower(*single).compile().memory_analysis()
        result["engines"] = _engines(program, single, known_plans)
        result["temporary_fraction"] = memory.temp_size_in_bytes / row.bytes_of(row.x_shape)
    return result
