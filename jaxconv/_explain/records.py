"""What `explain` says of one layer."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Record:
    """One convolution or norm, or a pooling that runs on jaxconv's kernels."""

    name: str  # from `jax.named_scope`; linen sets it to the module's path
    op: str  # "convolution", "group norm", "max pooling" and so on; "norm" for a near miss
    shapes: tuple[tuple[Any, ...], ...]  # the input's, and a convolution's kernel's and result's
    dtype: str
    engines: tuple[str, ...]  # of all passes; "xla" for a fallback
    fused: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()  # the inputs whose gradients jaxconv computes
    skipped: tuple[str, ...] = ()  # those whose gradients nothing computes
    reason: str = ""  # why no tuned kernel runs
    split: tuple[str, ...] = ()  # what lies over which axes of the mesh, as far as that shows
    collectives: tuple[str, ...] = ()  # those that jaxconv's passes make for that
    trips: int = 1  # of the scans around it
    mapped: int = 1  # the size of the `vmap`s that its shapes do not show
    microseconds: float = 0.0  # the least that an H100 needs for all of that
    is_backward: bool = False  # whether it is a pass of a gradient that `grad` has written out
    fp8: tuple[str, ...] = ()  # of "y" and "dx", those whose products are FP8
