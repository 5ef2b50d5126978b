"""Rounds as FP8 does, before XLA's convolution: on a CPU, far sooner than the reference kernel."""

import contextlib
import dataclasses
import functools
import warnings
from unittest import mock

import jax.numpy as jnp

import jaxconv
from jaxconv._conv import plain
from jaxconv._core import native


def _rounded(array, axes):
    wide = array.astype("float32")
    fraction, top = jnp.frexp(jnp.abs(wide).max(axes, keepdims=True))
    bottom = top + (fraction > 448 / 512) - 14
    last_bit = jnp.maximum(jnp.frexp(wide)[1], bottom) - 4
    return jnp.ldexp(jnp.round(jnp.ldexp(wide, -last_bit)), last_bit).astype(array.dtype)


def _convolve(batch, problem, name, arrays, platform, convolve=plain._convolve):
    data, w, rank = arrays[name], arrays["w"], len(problem.geometry.axes)
    results = (("y" if name == "x" else "dx", ()),)
    if batch:
        lowered = problem.lowered_for("cuda", (batch,), results)
    else:
        options = problem.options._replace(implementation="native")
        insisting = dataclasses.replace(problem, options=options)
        lowered = insisting.lowered_for("cpu", problem.batch_shape(name, data), results)
    if lowered.in_fp8:
        assert problem.geometry.groups == 1
        summed = -2 if (name == "x") != problem.transposed else -1
        data, w = _rounded(data, range(-1 - rank, 0)), _rounded(w, (*range(-2 - rank, -2), summed))
    return convolve(problem, name, {name: data, "w": w}, platform)


@contextlib.contextmanager
def simulated_fp8(batch=None):
    """For finite data. It rounds what an H100 takes at `batch`, or else all wide layers."""
    with (
        jaxconv.options(fp8=True),
        mock.patch.object(plain, "_convolve", functools.partial(_convolve, batch)),
        mock.patch.object(native, "has_fp8", lambda platform: platform == "cuda"),
        warnings.catch_warnings(action="ignore"),  # that the CPU has no engine
    ):
        yield
