"""A convolution's bias, residual and activation in plain JAX, around any form of its core."""

import jax
import jax.numpy as jnp

from jaxconv._conv.problem import ConvProblem
from jaxconv._core.activations import activate, times_derivative
from jaxconv._core.lowering import Form
from jaxconv._core.problem import Arrays, Results, accumulator


def spread_bias(problem: ConvProblem, bias: jax.Array) -> jax.Array:
    """The bias in the accumulator's dtype, ready to broadcast against y."""
    spatial = range(bias.ndim - 1, bias.ndim - 1 + len(problem.geometry.axes))
    return jnp.expand_dims(bias, tuple(spatial)).astype(accumulator(problem.dtype))


def through_activation(problem: ConvProblem, z: jax.Array, value: jax.Array) -> jax.Array:
    wide = accumulator(problem.dtype)
    return times_derivative(problem.activation, z.astype(wide), value.astype(wide))


def _preactivation(problem: ConvProblem, arrays: Arrays, core: Form) -> jax.Array:
    z = core(problem.bare, {"x": arrays["x"], "w": arrays["w"]}, (("y", ()),))["y"]
    z = z.astype(accumulator(problem.dtype))
    if "bias" in arrays:
        z += spread_bias(problem, arrays["bias"])
    return z + arrays["residual"] if "residual" in arrays else z


def forward(problem: ConvProblem, arrays: Arrays, results: Results, core: Form) -> Arrays:
    z = _preactivation(problem, arrays, core)
    outputs = {"y": activate(problem.activation, z), "preactivation": z}
    return {name: outputs[name].astype(problem.dtype) for name, _ in results}


def backward(problem: ConvProblem, arrays: Arrays, results: Results, core: Form) -> Arrays:
    dz = arrays["dy"].astype(accumulator(problem.dtype))
    if problem.activation:
        z = arrays.get("y", arrays.get("preactivation"))
        z = _preactivation(problem, arrays, core) if z is None else z
        dz = through_activation(problem, z, dz)
    rounded = dz.astype(problem.dtype) if problem.activation else arrays["dy"]
    outputs = {"dresidual": rounded}
    if (summed := dict(results).get("dbias")) is not None:
        total = dz.sum(range(-1 - len(problem.geometry.axes), -1)).sum(summed, keepdims=True)
        outputs["dbias"] = total.astype(problem.item_dtype("dbias"))
    if of_core := tuple(result for result in results if result[0] not in outputs):
        saved = {name: arrays[name] for name in problem.bare.saved(dict(of_core))}
        outputs |= core(problem.bare, {"dy": rounded, **saved}, of_core)
    return {name: outputs[name] for name, _ in results}
