"""What the benchmark needs to know of a model."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from jaxconv._bench.rows import Shape

# After the loss: nothing, its gradient, or also an Adam update, maybe clipped as in DP-SGD.
Work = Literal["inference", "gradient", "adam", "private"]


class Network(NamedTuple):
    """`apply(parameters, state, *inputs)` gives the output and the new state."""

    apply: Callable[..., tuple[jax.Array, Any]]
    parameters: Any  # their shapes or their values, as for the state
    state: Any
    work: Work = "adam"


class InTorch(NamedTuple):
    """The same model in PyTorch."""

    name: str  # in `in_torch.py`
    work: Work = "adam"
    channel_axis: int = -1  # of the model's shapes


class Model(NamedTuple):
    build: Callable[..., Network]  # from the inputs, in whose dtype it computes
    shapes: tuple[Shape, ...]  # of the inputs
    package: str = ""  # that it needs, besides those of the `bench` extra
    in_torch: InTorch | None = None
    dtype: str = "bfloat16"
