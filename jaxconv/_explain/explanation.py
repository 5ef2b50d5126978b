"""What `explain` returns, and how it prints."""

import collections
import dataclasses
import html
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxconv._explain.records import Record

_HEADER = ("time", "count", "op", "shapes", "dtype", "engine", "does", "name")
_NUMBERS = 2  # columns at the left
_WIDTH, _LEAST_WRAPPED_WIDTH = 120, 16
# A screenful. If there are more, each reason gets a few rows, and the kernels get the rest.
_MOST_ROWS, _MOST_REASONS, _ROWS_PER_REASON, _LEAST_KERNEL_ROWS = 18, 4, 2, 10

Row = tuple[str, ...]


class _Section(NamedTuple):
    title: str
    rows: list[Row]
    rest: str = ""  # what has been left out


def _time(records: Iterable[Record]) -> float:
    return sum(record.microseconds for record in records)


def _count(records: Iterable[Record]) -> int:
    return sum(record.trips for record in records)


def _equal_layers(records: list[Record]) -> list[list[Record]]:
    """The costliest first."""
    groups = collections.defaultdict(list)
    for record in records:
        groups[dataclasses.replace(record, name="", trips=1, microseconds=0)].append(record)
    return sorted(groups.values(), key=_time, reverse=True)


def _cells(group: list[Record], is_training: bool) -> Row:
    one = group[0]
    shapes = ", ".join(
        "×".join(map(str, shape)) for shape in one.shapes[: 1 + (one.op == "convolution")]
    )
    # A batch norm cancels that bias, so its gradient is zero and not skipped by the user's choice.
    skipped = [f"d{name}" for name in one.skipped if (one.op, name) != ("batch norm", "input_bias")]
    skips = f"skips {', '.join(skipped)}" if one.gradients else "frozen"
    does = [
        f"FP8 {' and '.join(one.fp8)}" * bool(one.fp8),
        ", ".join(one.fused),
        skips * (is_training and bool(skipped)),
        *one.split,
        ", ".join(one.collectives),
    ]
    return (
        str(_count(group)),
        one.op.replace("convolution", "conv") + " grad" * one.is_backward,
        shapes if one.mapped == 1 else f"{one.mapped} of {shapes}",
        one.dtype.replace("float", "f"),
        one.engines[0] if one.engines else "",
        "; ".join(filter(None, does)),
        one.name,
    )


def _total(op: str, records: list[Record]) -> str:
    """Each counts for the first of its engines."""
    places, counts = {"cudnn": "cuDNN", "xla": "XLA"}, collections.Counter[str]()
    for record in records:
        counts[places.get((*record.engines, "xla")[0], "jaxconv's kernels")] += record.trips
    shown = ("jaxconv's kernels", *["cuDNN"] * op.endswith("convolution"), "XLA")
    each = ", ".join(f"{counts[place]} on {place}" for place in shown)
    if op.startswith("of"):
        return f"{counts.total()} backward pass{'es' * (counts.total() != 1)} {op}s: {each}"
    return f"{counts.total()} {op}{'s' * (counts.total() != 1)}: {each}"


def _aligned(rows: list[Row]) -> Iterator[str]:
    """What a call does is wrapped, and a long name loses its start."""
    *widths, does, name = (max(map(len, column)) for column in zip(*rows, strict=True))
    room = _WIDTH - sum(widths) - 2 * (len(_HEADER) - 1)
    does = min(does, max(room - name, room // 2, _LEAST_WRAPPED_WIDTH))
    name = max(room - does, _LEAST_WRAPPED_WIDTH)
    for *cells, said, named in rows:
        left = "  ".join(
            cell.rjust(width) if i < _NUMBERS else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        first, *others = textwrap.wrap(said, does) or [""]
        short = named if len(named) <= name else f"…{named[1 - name :]}"
        lines = [f"{left}  {first:<{does}}  {short}", *(" " * len(left) + f"  {o}" for o in others)]
        yield "\n".join(map(str.rstrip, lines))


class Explanation(list[Record]):
    """A list that prints as a table, with totals below it."""

    def __init__(self, records: Iterable[Record] = (), copies: Iterable[Record] = ()) -> None:
        super().__init__(records)
        self.copies = list(copies)  # of a layer's input, which XLA makes

    def _share(self, records: list[Record]) -> str:
        return f"{_time(records) / (_time([*self, *self.copies]) or 1):.0%}"

    def _section(self, title: str, records: list[Record], most: int | None) -> _Section:
        groups = _equal_layers(records)
        is_training = any(record.gradients for record in self)
        rows = [(self._share(group), *_cells(group, is_training)) for group in groups[:most]]
        rest = [record for group in groups[len(rows) :] for record in group]
        more = f"and {_count(rest)} more, with {self._share(rest)} of the time"
        return _Section(title, rows, more * bool(rest))

    def _sections(self, is_whole: bool) -> list[_Section]:
        """First what is left to XLA, by its reason."""
        by_reason, ours = collections.defaultdict[str, list[Record]](list), list[Record]()
        for record in [*self, *self.copies]:
            is_left = record.reason or "xla" in record.engines
            (by_reason[record.reason] if is_left else ours).append(record)
        left = sorted(by_reason.values(), key=_time, reverse=True)
        is_whole = is_whole or len(_equal_layers([*self, *self.copies])) <= _MOST_ROWS
        titles = [f"Left to XLA, because {records[0].reason}" for records in left]
        if not is_whole and len(left) > _MOST_REASONS:
            left[_MOST_REASONS - 1 :] = [sum(left[_MOST_REASONS - 1 :], [])]  # noqa: RUF017
            titles[_MOST_REASONS - 1 :] = ["Left to XLA for other reasons"]
        most = _ROWS_PER_REASON if ours else _MOST_ROWS // max(len(left), 1)
        sections = [
            self._section(title, records, None if is_whole else most)
            for title, records in zip(titles, left, strict=True)
        ]
        most = max(_MOST_ROWS - sum(len(one.rows) + 2 for one in sections), _LEAST_KERNEL_ROWS)
        title = "On jaxconv's kernels and cuDNN"
        return sections + [self._section(title, ours, None if is_whole else most)] * bool(ours)

    def _totals(self) -> list[str]:
        by_op = collections.defaultdict(list)
        for record in self:
            by_op["of " * record.is_backward + record.op].append(record)
        order = sorted(by_op, key=lambda op: (not op.endswith("convolution"), op))
        return [_total(op, by_op[op]) for op in order]

    def table(self, is_whole: bool = True) -> str:
        """As it prints, but with every row."""
        if not self:
            return "no convolutions or norms"
        sections = self._sections(is_whole)
        rows = _aligned([_HEADER, *(row for section in sections for row in section.rows)])
        lines = [next(rows)]
        for title, own, rest in sections:
            lines += [*textwrap.wrap(f"{title}:", _WIDTH), *(next(rows) for _ in own)]
            lines += [f"{'':13}{rest}; `.table()` has them all"] * bool(rest)
        return "\n".join([*lines, "", *self._totals()])

    def __repr__(self) -> str:
        return self.table(is_whole=False)

    def _repr_html_(self) -> str:
        def row(cells: Iterable[str], tag: str = "td", span: int = 1) -> str:
            start = f'<{tag} colspan="{span}" style="text-align: left">'
            return "<tr>" + "".join(f"{start}{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        if not self:
            return f"<p>{self!r}</p>"
        rows, whole = [row(_HEADER, "th")], len(_HEADER)
        for title, own, rest in self._sections(is_whole=False):
            rows += [row([title], "th", whole), *map(row, own)]
            rows += [row([rest], span=whole)] * bool(rest)
        rows += [row([total], span=whole) for total in self._totals()]
        return f"<table>{''.join(rows)}</table>"
