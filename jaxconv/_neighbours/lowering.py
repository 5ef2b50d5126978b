"""Lowers a convolution with its neighbours to its custom calls, and to what XLA does around them.

Going forward, that is the prologue's table. Going backward, a norm needs one elementwise pass.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Results, Shape
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core.lowering import Lowering
from jaxconv._core.op import pick
from jaxconv._neighbours import parts
from jaxconv._neighbours.call import CallProblem
from jaxconv._neighbours.problem import PRIOR, FusedProblem, is_prior, of_prior
from jaxconv._neighbours.steps import planned
from jaxconv._norm.by_channel import Line


def _row_of_input_bias(problem: CallProblem) -> str:
    return "offset" if "offset" in problem.summed_rows else "bias"


def _table(problem: CallProblem, arrays: Arrays) -> Arrays:
    own, norm = dict(of_prior(arrays)), problem.prior and problem.prior.by_channel
    operands = {}
    if norm:
        line = Line(norm, own)
        if problem.is_bounded:
            operands["largest"] = jnp.broadcast_to(
                line.largest, problem.batch_shape("x", arrays["x"])
            )
        own |= {"offset": line.offset, "scale": line.gain, "bias": line.bias}
    elif problem.is_affine:
        own = {"offset": jnp.zeros(()), "scale": jnp.ones(()), "bias": jnp.zeros(()), **own}
        if "input_bias" in own:
            own[_row_of_input_bias(problem)] = own["input_bias"]
    rows = [own[name].astype(jnp.float32) for name in problem.rows]
    batch = (1,) * len(problem.batch_shape("x", arrays["x"]))
    shape = jnp.broadcast_shapes((*batch, problem.geometry.in_channels), *(r.shape for r in rows))
    table = [jnp.broadcast_to(row, shape) for row in rows]
    return operands | ({"prologue": jnp.stack(table, -2)} if rows else {})


def _prior_gradients(problem: CallProblem, arrays: Arrays, found: Arrays, batch: Shape) -> Arrays:
    """dx, and for each instance of the call's sums, the gradients of the prior's inputs."""
    assert problem.prior
    rows = jnp.unstack(found["dprologue"], axis=-2)
    sums = dict(zip(problem.summed_rows, rows, strict=True))
    gradients = {f"d{PRIOR}{name}": value for name, value in sums.items()}
    if not problem.prior.by_channel:
        return gradients | {f"d{PRIOR}input_bias": sums.get(_row_of_input_bias(problem), rows[0])}
    line = Line(problem.prior.by_channel, of_prior(arrays))
    slope, level, of_parameters = line.correction(sums["scale"], sums["bias"])
    gradients |= {f"d{PRIOR}{name[1:]}": value for name, value in of_parameters.items()}
    # Or XLA might work them out again for each element.
    terms = jax.lax.optimization_barrier(
        jnp.stack(jnp.broadcast_arrays(line.offset, line.gain, slope, level))
    )
    offset, gain, slope, level = jnp.expand_dims(terms, range(-1 - len(problem.geometry.axes), -1))
    dx = gain * found["dx"].astype(gain.dtype) + (slope * (arrays["x"] + offset) + level)
    return gradients | {
        "dx": (dx + arrays["dskip"] if "dskip" in arrays else dx).astype(problem.dtype)
    }


@dataclasses.dataclass(frozen=True)
class FusedLowering(Lowering):
    def compute(self, devices: int, problem: Any, arrays: Arrays, results: Results) -> Arrays:
        platform, is_backward = self.platform or "this platform", "dy" in arrays
        calls = planned(platform, problem, arrays, results, devices)
        if not calls:
            return (parts.backward if is_backward else parts.forward)(problem, arrays, results)
        own = CallProblem.of(problem, is_backward)

        def run(operands: Arrays) -> Arrays:
            operands, outputs = {**operands, **_table(own, arrays)}, dict[str, jax.Array]()
            for step, call in calls:
                read = pick(operands, step.types)
                if call:
                    outputs |= self.emit(call, own, read, devices)
                else:
                    outputs |= CONVOLUTION.call(
                        step.problem, read | {"x": outputs["activated"]}, step.results
                    )
            return outputs

        if not is_backward:
            return run(arrays)
        return _backward(problem, own, arrays, results, run)


def _backward(
    problem: FusedProblem, own: CallProblem, arrays: Arrays, results: Results, run: Any
) -> Arrays:
    """XLA takes dy through any epilogue."""
    wanted, found = dict(results), dict[str, jax.Array]()

    def core(_: Any, operands: Arrays, __: Results) -> Arrays:
        found.update(run({**arrays, "dy": operands["dy"]}))
        return found

    of_conv = tuple((name, wanted.get(name, ())) for name in problem.conv_gradients(wanted))
    behind = {
        name: array for name, array in arrays.items() if not is_prior(name) and name != "dskip"
    }
    outputs = dict(CONVOLUTION.around_core(problem.conv, behind, of_conv, core))
    if "dprologue" in found:
        outputs |= _prior_gradients(own, arrays, found, problem.batch_shape("dy", arrays["dy"]))
    return {
        name: outputs[name].sum(summed, keepdims=True).astype(problem.item_dtype(name))
        if is_prior(name)
        else outputs[name]
        for name, summed in results
    }
