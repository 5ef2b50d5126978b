"""What `explain` returns."""

import collections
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


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return ", ".join(v if isinstance(v, str) else "×".join(map(str, v)) for v in value)


def _total(op: str, records: list[Record]) -> str:
    """Each counts for the first of its engines."""
    places = {"cudnn": "cuDNN", "xla": "XLA"}
    engines = [record.engines[:1] or ("xla",) for record in records if record.op == op]
    counts = collections.Counter(places.get(first, "jaxconv's kernels") for (first,) in engines)
    shown = ("jaxconv's kernels", *["cuDNN"] * (op == "convolution"), "XLA")
    each = ", ".join(f"{counts[place]} on {place}" for place in shown)
    return f"{len(engines)} {op}{'s' * (len(engines) != 1)}: {each}"


class Explanation(list[Record]):
    """A list that prints as a table, with totals below it."""

    def __repr__(self) -> str:
        if not self:
            return "no convolutions or norms"
        columns = [
            [field.name, *(_cell(getattr(record, field.name)) for record in self)]
            for field in dataclasses.fields(Record)
        ]
        padded = [
            [cell.ljust(max(map(len, column))) for cell in column]
            for column in columns
            if any(column[1:])
        ]
        rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        ops = sorted({record.op for record in self}, key=lambda op: (op != "convolution", op))
        return "\n".join([*rows, "", *(_total(op, self) for op in ops)])
