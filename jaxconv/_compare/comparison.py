"""What `compare` returns."""

import collections
import dataclasses
import re
from collections.abc import Iterator

from jaxconv._compare.agreement import Distance, as_one

_SHOWN_RESULTS, _NAME_WIDTH = 5, 60
_RESULT = re.compile(r"result\[\d+\]|\w+")
_LEAST_GAIN = 1.03  # Times vary by about this much.


def _row(title: str, *cells: str) -> str:
    return f"{title:<20}" + "".join(f"{cell:>13}" for cell in cells)


def _distances(distances: list[Distance]) -> Iterator[str]:
    for name, error, noise, *_ in distances[:_SHOWN_RESULTS]:
        short = name if len(name) <= _NAME_WIDTH else f"…{name[1 - _NAME_WIDTH :]}"
        yield f"{error:>10.1e}  {noise:>10.1e}  {short}"
    if len(distances) > _SHOWN_RESULTS:
        yield f"{'':22}  and {len(distances) - _SHOWN_RESULTS} more"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a report. Times are in seconds, and memory is in bytes."""

    seconds: float
    stock_seconds: float
    memory: int
    stock_memory: int
    first_call: float
    stock_first_call: float
    arrays: tuple[Distance, ...]
    has_kernels: bool  # whether the step calls jaxconv's kernels at all
    has_fp8: bool  # whether any of those multiplies in FP8
    parts: dict[str, float]  # of the GPU's time
    stock_parts: dict[str, float]

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.seconds

    @property
    def results(self) -> list[Distance]:
        """Of each item that the step returns, and each argument that it changes, as a whole."""
        groups = collections.defaultdict(list)
        for array in self.arrays:
            groups[_RESULT.findall(array.name)[0]].append(array)
        return [as_one(name, parts) for name, parts in groups.items()]

    @property
    def _wrong(self) -> list[Distance]:
        """The worst first."""
        return sorted((one for one in self.arrays if one.excess > 1), key=lambda one: -one.excess)

    @property
    def _worst(self) -> Distance:
        return next(iter(self._wrong), None) or max(self.results, key=lambda one: one.error)

    @property
    def error(self) -> float:
        """Of the worst array that disagrees, or else of the result that is furthest off."""
        return self._worst.error

    @property
    def noise(self) -> float:
        """Of the same."""
        return self._worst.noise

    @property
    def agrees(self) -> bool:
        return not self._wrong

    @property
    def verdict(self) -> str:
        is_level = 1 / _LEAST_GAIN < self.speedup < _LEAST_GAIN
        pace = "as fast as" if is_level else "faster than" if self.speedup > 1 else "SLOWER than"
        speed = f"{pace} stock: {self.speedup:.2f}× its speed."
        if self.has_fp8 and not self.agrees:
            return (
                f"With FP8, results are up to {max(one.error for one in self.results):.1e} from"
                f" stock's, and it is {speed}\nCompare without `fp8` to check the rest."
            )
        if not self.agrees:
            counts = f"{len(self._wrong)} of {len(self.arrays)}"
            return f"DIFFERENT: {counts} arrays are further from stock's than rounding explains."
        if not self.has_kernels:
            return (
                "The step calls none of jaxconv's kernels. Wrap the model in `jaxconv.accelerate`;"
                " `jaxconv.explain` says why."
            )
        return f"The same results up to rounding, and {speed}"

    def __repr__(self) -> str:
        def pair(title: str, ours: float, stock: float, unit: str, scale: float) -> str:
            return _row(title, *(f"{value * scale:,.2f} {unit:<2}" for value in (ours, stock)))

        lines = [
            _row("", "jaxconv   ", "stock   "),
            pair("step", self.seconds, self.stock_seconds, "ms", 1e3),
            *(
                pair(f"  {part}", seconds, self.stock_parts.get(part, 0), "ms", 1e3)
                for part, seconds in self.parts.items()
            ),
            pair("memory", self.memory, self.stock_memory, "MB", 1e-6),
            pair("first call", self.first_call, self.stock_first_call, "s", 1),
            "",
            f"{'from stock':>10}  {'its noise':>10}  result",
        ]
        lines += _distances(sorted(self.results, key=lambda one: -one.error))
        lines += _distances([one for one in self._wrong if not _RESULT.fullmatch(one.name)])
        return "\n".join(line.rstrip() for line in [*lines, "", self.verdict])
