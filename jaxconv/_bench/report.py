"""Turns results into Markdown tables, for the terminal and for the docs."""

import statistics
from collections.abc import Sequence
from typing import Any

PEERS = {"xla": "XLA", "torch": "PyTorch", "compile": "torch.compile"}

Result = dict[str, Any]  # of one row


def time_of(result: Result, implementation: str) -> float | None:
    return result.get(implementation, {}).get("microseconds")


def speedup(result: Result, peers: Sequence[str] = tuple(PEERS)) -> float | None:
    """Over the fastest of `peers` that was timed."""
    ours, times = time_of(result, "jaxconv"), [t for peer in peers if (t := time_of(result, peer))]
    return min(times) / ours if ours and times else None


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is text, and the others are numbers."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(map(line, [header, rule, *rows]))


def cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def row_table(results: dict[str, Result]) -> str:
    def first_call(result: Result, implementation: str) -> str:
        return cell(result.get(implementation, {}).get("first_call_seconds"), "{:.2f}")

    columns: dict[str, Any] = {
        "floor µs": lambda r: cell(r.get("floor"), "{:,.0f}"),
        **{
            f"{title} µs": lambda r, key=key: cell(time_of(r, key), "{:,.0f}")
            for key, title in {"jaxconv": "jaxconv", **PEERS}.items()
        },
        "× XLA": lambda r: cell(speedup(r, ["xla"]), "{:.2f}"),
        "× best peer": lambda r: cell(speedup(r), "{:.2f}"),
        "temporary": lambda r: cell(r.get("jaxconv", {}).get("temporary_fraction"), "{:.1%}"),
        "first call s": lambda r: first_call(r, "jaxconv"),
        "XLA's s": lambda r: first_call(r, "xla"),
    }
    columns = {title: get for title, get in columns.items() if any(map(get, results.values()))}
    rows = [[name, *(get(result) for get in columns.values())] for name, result in results.items()]
    return markdown(["row", *columns], rows)


def family_table(results: dict[str, Result]) -> str:
    """Geometric means of the speed-ups, with the worst row's in brackets."""

    def summary(members: list[Result], peers: Sequence[str]) -> str:
        ratios = [ratio for result in members if (ratio := speedup(result, peers))]
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""

    families: dict[str, list[Result]] = {}
    for result in results.values():
        families.setdefault(result["family"], []).append(result)
    if len(families) > 1:
        families["all"] = list(results.values())
    rows = [
        [
            family,
            str(len(members)),
            *(summary(members, peers) for peers in (["xla"], ["torch"], list(PEERS))),
        ]
        for family, members in families.items()
    ]
    return markdown(["family", "rows", "× XLA", "× PyTorch", "× best peer"], rows)


def overhead_table(results: dict[str, dict[str, float]]) -> str:
    rows = [
        [name, f"{t['jaxconv']:,.0f}", f"{t['xla']:,.0f}", f"{t['jaxconv'] / t['xla']:.2f}"]
        for name, t in results.items()
    ]
    return markdown(["on the host", "jaxconv µs", "plain JAX µs", "ratio"], rows)
