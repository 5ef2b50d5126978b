"""Small layers `f(x, w, b)` for the tests of transformations, each with its twin in plain JAX."""

import re
from collections import Counter
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxconv
from helpers.cases import Conv, Norm
from helpers.oracle import wide
from helpers.support import run_plain


class Layer(NamedTuple):
    case: Conv | Norm

    @property
    def op(self):
        return "conv" if isinstance(self.case, Conv) else "group_norm"

    @property
    def args(self):
        return tuple(self.case.inputs().values())

    def ours(self, *args):
        return self.case.ours(**dict(zip(self.names, args, strict=False)))

    def plain(self, *args):
        return self.case.plain(**dict(zip(self.names, args, strict=False)))

    @property
    def names(self):
        return ("x", "w", "bias") if self.op == "conv" else ("x", "scale", "bias")


LAYERS = {
    "conv": Layer(Conv((4, 6, 8), (3, 8, 8), bias="float32")),
    "conv-silu": Layer(Conv((4, 6, 8), (3, 4, 8), bias="float32", activation="silu")),
    "depthwise-gelu": Layer(Conv((4, 6, 8), (3, 1, 8), bias="float32", activation="gelu")),
    "transposed-relu": Layer(
        Conv(
            (4, 3, 8),
            (3, 8, 8),
            padding=((2, 1),),
            lhs_dilation=2,
            bias="float32",
            activation="relu",
        )
    ),
    "norm": Layer(Norm((4, 6, 8), 2)),
    "norm-silu": Layer(Norm((4, 6, 8), 2, axis=1, activation="silu")),
    "batch-norm": Layer(Norm((4, 6, 8), 1, activation="silu").as_kind("batch")),
    "layer-norm": Layer(Norm((4, 6, 8), 1).as_kind("layer")),
}


def over_layers(*names):
    names = names or LAYERS
    return pytest.mark.parametrize("layer", [LAYERS[name] for name in names], ids=list(names))


def assert_close(ours, theirs, tolerance=1e-4):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(
            wide(a), wide(b), rtol=0, atol=tolerance * np.abs(wide(b)).max(initial=1)
        )


def compile_ours(function, *args, implementation="native"):
    with jaxconv.options(implementation=implementation):
        return jax.jit(function).lower(*args).compile()


def calls_in(compiled):
    """How often each of jaxconv's targets is in a compiled program."""
    return Counter(re.findall(r'custom_call_target="jaxconv_(\w+)"', compiled.as_text()))


def check(transform, layer, args=None):
    """`transform(f)` gives the same on our kernels as in plain JAX. Returns our program."""
    args = layer.args if args is None else args
    compiled = compile_ours(transform(layer.ours), *args)
    assert_close(compiled(*args), run_plain(transform(layer.plain), *args))
    assert calls_in(compiled)
    assert not re.search(r" convolution\(|__cudnn\$conv", compiled.as_text())
    return compiled


def loss_of(f):
    return lambda *args: jax.numpy.sin(f(*args)).sum()


def grad_of(f, argnums=(0, 1, 2)):
    return jax.grad(loss_of(f), argnums)
