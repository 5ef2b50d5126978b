"""A layer that the benchmark times, its data, and what the hardware needs for it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._core.floor import least_microseconds
from jaxconv._stages.activations import Activation

# A timed program holds copies of a row until its inputs are several times any cache.
_BYTES_PER_PROGRAM = 320e6

Shape = tuple[int, ...]
NORMS = ("group_norm", "batch_norm", "layer_norm", "rms_norm")


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    family: str
    dtype: str
    channels: str  # "first" or "last"
    batch: int
    spatial: Shape
    features_in: int
    features_out: int
    groups: int = 1
    activation: Activation = None
    # The rest is for convolutions.
    kernel: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()
    padding: str = "SAME"
    transposed: bool = False
    grads: str = "xw"  # With none, it is the forward pass alone.
    per_example: bool = False
    bias: bool = False
    copies_allowed: int = 8
    far_apart: bool = False  # One channel of x and of dy is beyond float16's range from the others.

    @property
    def is_norm(self) -> bool:
        return self.family in NORMS

    def is_timed_on(self, implementation: str) -> bool:
        """torch.compile calls the same convolution kernels as eager PyTorch."""
        return self.is_norm or implementation != "compile"

    @property
    def norm_parameters(self) -> tuple[str, ...]:
        return ("scale",) if self.family == "rms_norm" else ("scale", "bias")

    @property
    def windows(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    @property
    def pads(self) -> list[tuple[int, int]]:
        if self.padding == "CAUSAL":
            return [(window - 1, 0) for window in self.windows]
        return jax.lax.padtype_to_pads(self.spatial, self.windows, self.stride, self.padding)

    @property
    def out_spatial(self) -> Shape:
        if self.is_norm:
            return self.spatial
        if self.transposed:
            each = zip(self.spatial, self.stride, self.windows, strict=True)
            return tuple(n * s + (self.padding == "VALID") * max(k - s, 0) for n, s, k in each)
        sizes = zip(self.spatial, self.pads, self.windows, self.stride, strict=True)
        return tuple((n + sum(pad) - window) // s + 1 for n, pad, window, s in sizes)

    def _data_shape(self, spatial: Shape, features: int) -> Shape:
        last = self.channels == "last"
        return (self.batch, *spatial, features) if last else (self.batch, features, *spatial)

    @property
    def x_shape(self) -> Shape:
        return self._data_shape(self.spatial, self.features_in)

    @property
    def y_shape(self) -> Shape:
        return self._data_shape(self.out_spatial, self.features_out)

    @property
    def w_shape(self) -> Shape:
        inputs, outputs = self.features_in // self.groups, self.features_out
        return (
            (*self.kernel, inputs, outputs)
            if self.channels == "last"
            else (outputs, inputs, *self.kernel)
        )

    def data(self, shape: Shape) -> np.ndarray:
        """For x or dy."""
        array = random_array(shape, self.dtype)
        if self.far_apart:
            array.swapaxes(0, -1 if self.channels == "last" else 1)[0] *= 2.0**40
        return array

    def bytes_of(self, shape: Shape) -> int:
        return math.prod(shape) * jnp.dtype(self.dtype).itemsize

    @property
    def copies(self) -> int:
        inputs = self.bytes_of(self.x_shape) + self.bytes_of(self.y_shape)
        return min(max(math.ceil(_BYTES_PER_PROGRAM / inputs), 2), self.copies_allowed)

    @property
    def flops(self) -> int:
        if self.is_norm:
            return 0
        positions = math.prod(self.spatial if self.transposed else self.out_spatial)
        return 2 * self.batch * positions * math.prod(self.w_shape) * (1 + len(self.grads))

    @property
    def bytes_moved(self) -> int:
        if not self.grads:
            shapes = self.x_shape, self.y_shape, *[self.w_shape] * (not self.is_norm)
            return sum(map(self.bytes_of, shapes))
        reads = 1 + ("x" in self.grads)  # of the kernel; x moves once more
        data = (reads + 1) * self.bytes_of(self.x_shape) + 2 * self.bytes_of(self.y_shape)
        kernels = 0 if self.is_norm else reads + (self.batch if self.per_example else 1)
        return data + kernels * self.bytes_of(self.w_shape)

    @property
    def floor(self) -> float:
        """An H100's microseconds for the fewest bytes or for the arithmetic, whichever is more."""
        return least_microseconds(self.bytes_moved, self.flops, jnp.dtype(self.dtype))


@functools.cache
def _pool(dtype: str) -> np.ndarray:
    prime = 4_194_301  # so that no two rows of a tensor repeat each other
    return np.random.default_rng(0).standard_normal(prime, np.float32).astype(jnp.dtype(dtype))


def random_array(shape: Shape, dtype: str) -> np.ndarray:
    pool, size = _pool(dtype), math.prod(shape)
    bits = pool.view(f"u{pool.itemsize}")
    return np.resize(bits[: size or 1], shape).view(pool.dtype)
