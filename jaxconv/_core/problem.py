"""The static description of one call, which is all that the shared machinery knows of an op.

Arrays travel by name: inputs such as `x` and `bias`, the output `y`, and whatever else the forward
pass saves. The tangent or gradient of `x` is `dx`.

Every array has the same number of leading *batch axes*, and then its item shape. There is one batch
axis to begin with, and each `vmap` adds another. Data has them in full. A parameter has size 1
along those that share it, as in NumPy's broadcasting, and its gradient along those that are summed.
"""

import abc
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._core.options import Options

Activation = Literal["relu", "silu", "gelu", "gelu_exact"] | None
Arrays = Mapping[str, jax.Array]
Shape = tuple[int, ...]
# The results of a call, each with the batch axes that it is summed over.
Results = tuple[tuple[str, tuple[int, ...]], ...]

KERNEL_DTYPES = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype of sums and statistics."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Problem(abc.ABC):
    op: ClassVar[str]
    parameters: ClassVar[frozenset[str]]

    dtype: np.dtype  # of y
    inputs: tuple[tuple[str, np.dtype], ...]  # those that the call has
    activation: Activation
    options: Options

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.inputs)

    def primal(self, name: str) -> str:
        """`x` for `dx`; any other name as it is."""
        return name[1:] if name[0] == "d" else name

    def is_parameter(self, name: str) -> bool:
        return self.primal(name) in self.parameters

    def item_dtype(self, name: str) -> np.dtype:
        return dict(self.inputs).get(self.primal(name), self.dtype)

    def batch_shape(self, name: str, array: Any) -> Shape:
        return array.shape[: array.ndim - len(self.item_shape(name))]

    def data_name(self, names: Collection[str]) -> str | None:
        """The first of `names` that has the batch axes in full."""
        return next((name for name in names if not self.is_parameter(name)), None)

    @abc.abstractmethod
    def item_shape(self, name: str) -> Shape:
        """An array's shape behind the batch axes."""

    def lowered_for(self, platform: str | None, instanced: Collection[str] = ()) -> "Problem":
        """The problem as that platform's handlers take it; for None, as the plain forms do.

        `instanced` names the results that have more than one instance.
        """
        return self

    def converted(self, arrays: Arrays, to: Any) -> Arrays:
        """This problem's arrays as those of `to`, which differs by `lowered_for` at most."""
        return arrays

    def shielded(self, results: Arrays) -> Arrays:
        """A call's results on one GPU, kept out of fusions that would cost more than they save."""
        return results

    def worth_delaying(self, batch: Shape, results: Results) -> Results:
        """Some of the results, if they get a call of their own that XLA may schedule later."""
        return ()

    def stays_out_of_graphs(self, samples: int) -> bool:
        """Whether a call on a GPU takes the target that XLA does not capture in a CUDA graph."""
        return False

    @abc.abstractmethod
    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        """What these gradients need besides `dy`."""

    @abc.abstractmethod
    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        """Those of the gradients that are worth a custom call."""

    @abc.abstractmethod
    def attributes(self) -> dict[str, Any]:
        """The custom calls' attributes. Exported programs store them, so they never change."""
