"""The layers that the benchmark times, and what the hardware needs for each."""

import dataclasses
import functools
import json
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._core.problem import Activation

# Measured on an H100 80GB HBM3: a device-to-device copy, and a large matrix product.
BYTES_PER_MICROSECOND = 3.0e6
FLOPS_PER_MICROSECOND = {2: 790e6, 4: 395e6}  # by the size of an element; float32 is TF32
# A timed program holds copies of a row until its inputs are several times any cache.
_BYTES_PER_PROGRAM = 320e6
_CPU_INPUT_BYTES = {"group_norm": 22_000_000, "depthwise": 10_000_000}

Shape = tuple[int, ...]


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
    groups: int
    activation: Activation = None
    # The rest is for convolutions.
    kernel: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()
    padding: str = "SAME"
    transposed: bool = False
    grads: str = "xw"
    per_example: bool = False
    bias: bool = False
    copies_allowed: int = 8

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Row":
        fields = {key: tuple(v) if isinstance(v, list) else v for key, v in entry.items()}
        if "features" in fields:
            fields["features_in"] = fields["features_out"] = fields.pop("features")
        return cls(**fields)  # type: ignore[arg-type]

    @property
    def is_norm(self) -> bool:
        return self.family == "group_norm"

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
            return tuple(n * s for n, s in zip(self.spatial, self.stride, strict=True))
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

    def bytes_of(self, shape: Shape) -> int:
        return math.prod(shape) * jnp.dtype(self.dtype).itemsize

    @property
    def copies(self) -> int:
        inputs = self.bytes_of(self.x_shape) + self.bytes_of(self.y_shape)
        return min(max(math.ceil(_BYTES_PER_PROGRAM / inputs), 2), self.copies_allowed)

    @property
    def floor(self) -> float:
        """An H100's microseconds for the fewest bytes or for the arithmetic, whichever is more."""
        x, y = self.bytes_of(self.x_shape), self.bytes_of(self.y_shape)
        moved = (2 + ("x" in self.grads)) * x + 2 * y
        if self.is_norm:
            return moved / BYTES_PER_MICROSECOND
        if self.per_example:
            moved += self.batch * self.bytes_of(self.w_shape)
        positions = math.prod(self.spatial if self.transposed else self.out_spatial)
        flops = 2 * self.batch * positions * math.prod(self.w_shape) * (1 + len(self.grads))
        rate = FLOPS_PER_MICROSECOND[jnp.dtype(self.dtype).itemsize]
        return max(moved / BYTES_PER_MICROSECOND, flops / rate)


def load(path: pathlib.Path | None = None) -> list[Row]:
    path = path or pathlib.Path(__file__).with_name("workloads.json")
    return [Row.from_json(entry) for entry in json.loads(path.read_text())]


def for_cpu(rows: list[Row]) -> list[Row]:
    """The rows that jaxconv has CPU kernels for, in float32 and at a smaller batch."""

    def smaller(row: Row) -> Row:
        row = dataclasses.replace(row, dtype="float32")
        samples = _CPU_INPUT_BYTES[row.family] * row.batch // row.bytes_of(row.x_shape)
        return dataclasses.replace(
            row, batch=min(max(samples, 1), row.batch), copies_allowed=2 if samples else 1
        )

    return [smaller(row) for row in rows if row.family in _CPU_INPUT_BYTES]


def matching(rows: list[Row], patterns: Sequence[str]) -> list[Row]:
    """The rows whose name contains a pattern, or whose family is one. No pattern matches all."""

    def matches(row: Row, pattern: str) -> bool:
        return pattern in row.name or pattern == row.family

    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            raise ValueError(
                f"no row matches {pattern!r}; there are {', '.join(row.name for row in rows)}"
            )
    return [row for row in rows if not patterns or any(matches(row, p) for p in patterns)]


@functools.cache
def _pool(dtype: str) -> np.ndarray:
    prime = 4_194_301  # so that no two rows of a tensor repeat each other
    return np.random.default_rng(0).standard_normal(prime, np.float32).astype(jnp.dtype(dtype))


def random_array(shape: Shape, dtype: str) -> np.ndarray:
    pool, size = _pool(dtype), math.prod(shape)
    bits = pool.view(f"u{pool.itemsize}")
    return np.resize(bits[: size or 1], shape).view(pool.dtype)
