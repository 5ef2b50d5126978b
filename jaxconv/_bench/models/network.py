"""What the benchmark needs to know of a model."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from jaxconv._bench.rows import Shape


class Network(NamedTuple):
    """`apply(parameters, state, *inputs)` gives the output and the new state."""

    apply: Callable[..., tuple[jax.Array, Any]]
    parameters: Any  # their shapes or their values, as for the state
    state: Any
    # After the loss: nothing, its gradient, or also an Adam update, maybe clipped as in DP-SGD.
    work: Literal["inference", "gradient", "adam", "private"] = "adam"


class Model(NamedTuple):
    build: Callable[..., Network]  # from the inputs
    shapes: tuple[Shape, ...]  # of the inputs
    package: str = ""  # that it needs, besides those of the `bench` extra
    in_torch: str = ""  # the name of the same model in `in_torch.py`, if it has one
