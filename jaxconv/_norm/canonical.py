"""From a public norm's arrays to the op's, and what is left to plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._arrays import KERNEL_DTYPES, Arrays, accumulator
from jaxconv._core import derivatives
from jaxconv._core.arguments import as_array, check_parameter, is_static
from jaxconv._core.contexts import own_settings
from jaxconv._core.lowering import refuse
from jaxconv._core.notes import expected_platform, plain_norm
from jaxconv._core.shards import placed, split_as_typed
from jaxconv._norm import plain
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.request import Request
from jaxconv._norm.rules import NORM
from jaxconv._sharding.types import resharded, untyped


def refusal(problem: NormProblem, x: Any) -> str:
    """Why no kernel can run it on an x of that type; empty if one may."""
    batch_rank = len(problem.batch_shape("x", x))
    if x.dtype not in KERNEL_DTYPES:
        return f"x has dtype {x.dtype}"
    if not is_static(x.shape[batch_rank:]):
        return f"the channels and the axes that it reduces cannot be symbolic, got {x.shape}"
    if not set(problem.axis_names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return f"its statistics span axis_name={problem.axis_name!r}, which is no axis of devices"
    return problem.split.refusal if problem.split else ""


def _run(problem: NormProblem, inputs: Arrays, x: jax.Array, loss: str) -> Arrays:
    """`loss` says why XLA is expected to be faster, if it is."""
    implementation, reason = (
        problem.options.implementation,
        refusal(problem, jax.typeof(inputs["x"])),
    )
    if reason and implementation == "native":
        raise refuse(problem.op, reason)
    if 0 in x.shape:
        shape = (problem.groups, 2)
        return {"y": inputs["x"], "moments": jnp.full(shape, jnp.nan, accumulator(problem.dtype))}
    reason = reason or {"xla": "implementation='xla'", "auto": loss, "native": ""}[implementation]
    if not reason:
        return derivatives.apply(NORM, problem, inputs)

    def in_plain_jax(inputs: Arrays) -> list[jax.Array]:
        results = tuple((name, ()) for name in problem.outputs)
        with own_settings():
            outputs = plain.forward(problem, inputs, results)
        return [outputs[name] for name in problem.outputs]

    def compute() -> list[jax.Array]:
        if problem.split and problem.split.refusal:  # Types cannot say how its groups lie.
            specs = [jax.typeof(inputs["x"]).sharding.spec, jax.P()][: len(problem.outputs)]
            return untyped(in_plain_jax, problem.split.mesh, specs)(inputs)
        return in_plain_jax(placed(problem, inputs))

    return dict(zip(problem.outputs, plain_norm(compute, problem.op, reason, x), strict=True))


@functools.partial(jax.jit, static_argnums=0)
def normalise(
    request: Request, x: Any, scale: Any, bias: Any, input_bias: Any, residual: Any
) -> Any:
    """y; for a batch norm, with its mean and variance."""
    x = as_array("x", x)
    request.check(x)
    if request.options.note:
        request.options.note.shapes = (x.shape,)
    axis, is_batch = request.axis % x.ndim, request.kind == "batch norm"
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if request.dtype is None else request.dtype)
    sample_axes = 0 if is_batch else 1 if request.kind == "group norm" else x.ndim - 1
    kernel_axis = 1 if request.kind == "group norm" and axis == 1 else x.ndim - 1

    def as_data(array: jax.Array) -> jax.Array:
        array = jnp.moveaxis(array, axis, kernel_axis)
        return array if sample_axes else array[None]

    def as_parameter(name: str, value: Any) -> jax.Array:
        value = check_parameter(name, value, request.parameter_shapes(x), x.dtype)
        return jnp.expand_dims(value, range(value.ndim - 1, max(sample_axes, 1)))

    parameters = {"scale": scale, "bias": bias, "input_bias": input_bias}
    inputs = {"x": as_data(x)}
    if residual is not None:
        inputs["residual"] = as_data(check_parameter("residual", residual, [x.shape], x.dtype))
    inputs |= {name: as_parameter(name, p) for name, p in parameters.items() if p is not None}
    problem, inputs = NormProblem(
        dtype=dtype,
        inputs=(),
        activation=request.activation,
        options=request.options,
        kind=request.kind,
        spatial=tuple(size for i, size in enumerate(x.shape) if i >= sample_axes and i != axis),
        channels=x.shape[axis],
        groups=x.shape[axis] if is_batch else request.groups,
        channels_last=kernel_axis == x.ndim - 1,
        epsilon=request.epsilon,
        gives_moments=is_batch,
        axis_name=request.axis_name,
        stored_axis=axis if is_batch and axis != kernel_axis else None,
    ).on(inputs)
    if is_static(x.shape[sample_axes:]):
        problem = split_as_typed(problem, jax.typeof(inputs["x"]))
    is_copied = problem.stored_axis is not None and expected_platform() != "cuda"
    outputs = _run(problem, inputs, x, "the kernels would need a transposed copy" * is_copied)
    y = jnp.moveaxis(outputs["y"] if sample_axes else outputs["y"][0], kernel_axis, axis)
    y = resharded(y.astype(dtype), jax.typeof(x).sharding)
    if not is_batch:
        return y
    return y, *(outputs["moments"][..., i].reshape(problem.channels) for i in range(2))
