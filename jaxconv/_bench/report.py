"""Turns results into Markdown tables, for the terminal and for the docs."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

PEERS = {"xla": "XLA", "torch": "PyTorch", "compile": "torch.compile"}
IN_JAX = ("jaxconv", "fp8", "xla")  # The second is jaxconv under that option.

_WORST, _FAR = 6, 10  # rows to name, and the multiple of the floor that counts as a cliff

Result = dict[str, Any]  # of one row or model
Column = Callable[[Result], str]


def time_of(result: Result, implementation: str) -> float | None:
    return result.get(implementation, {}).get("microseconds")


def speedup(
    result: Result, peers: Sequence[str] = tuple(PEERS), of: str = "jaxconv"
) -> float | None:
    """Over the fastest of `peers` that was timed."""
    ours, times = time_of(result, of), [t for peer in peers if (t := time_of(result, peer))]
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


def _figure(implementation: str, key: str, form: str, unit: float = 1) -> Column:
    def column(result: Result) -> str:
        value = result.get(implementation, {}).get(key)
        return cell(value and value * unit, form)

    return column


def _table(subject: str, columns: dict[str, Column], results: dict[str, Result]) -> str:
    """Without the columns that are empty."""
    columns = {title: get for title, get in columns.items() if any(map(get, results.values()))}
    rows = [[name, *(get(result) for get in columns.values())] for name, result in results.items()]
    return markdown([subject, *columns], rows)


def row_table(results: dict[str, Result]) -> str:
    columns: dict[str, Column] = {
        "floor µs": lambda r: cell(r.get("floor"), "{:,.0f}"),
        **{
            f"{title} µs": _figure(key, "microseconds", "{:,.0f}")
            for key, title in {"jaxconv": "jaxconv", "fp8": "FP8", **PEERS}.items()
        },
        "× XLA": lambda r: cell(speedup(r, ["xla"]), "{:.2f}"),
        "× best peer": lambda r: cell(speedup(r), "{:.2f}"),
        "FP8 × best peer": lambda r: cell(speedup(r, of="fp8"), "{:.2f}"),
        "temporary": _figure("jaxconv", "temporary_fraction", "{:.1%}"),
        "first call s": _figure("jaxconv", "first_call_seconds", "{:.2f}"),
        "XLA's s": _figure("xla", "first_call_seconds", "{:.2f}"),
    }
    return _table("row", columns, results)


def ratio_column(key: str, numerator: str, denominator: str) -> Column:
    def column(result: Result) -> str:
        above, below = (result.get(side, {}).get(key) for side in (numerator, denominator))
        return f"{above / below:.2f}" if above and below else ""

    return column


STEP_COLUMNS: dict[str, Column] = {
    "queued ms": _figure("jaxconv", "microseconds", "{:,.1f}", 1e-3),
    "stock queued": _figure("xla", "microseconds", "{:,.1f}", 1e-3),
    "× stock": lambda r: cell(speedup(r, ["xla"]), "{:.2f}"),
    "FP8 queued": _figure("fp8", "microseconds", "{:,.1f}", 1e-3),
    "FP8 × stock": lambda r: cell(speedup(r, ["xla"], "fp8"), "{:.2f}"),
    "PyTorch queued": _figure("torch", "microseconds", "{:,.1f}", 1e-3),
    "torch.compile queued": _figure("compile", "microseconds", "{:,.1f}", 1e-3),
    "awaited ms": _figure("jaxconv", "awaited_microseconds", "{:,.1f}", 1e-3),
    "stock awaited": _figure("xla", "awaited_microseconds", "{:,.1f}", 1e-3),
    "× stock, awaited": ratio_column("awaited_microseconds", "xla", "jaxconv"),
    "memory MB": _figure("jaxconv", "megabytes", "{:,.1f}"),
    "stock's MB": _figure("xla", "megabytes", "{:,.1f}"),
    "temporary MB": _figure("jaxconv", "temporary_megabytes", "{:,.1f}"),
    "stock's temporary": _figure("xla", "temporary_megabytes", "{:,.1f}"),
    "first step s": _figure("jaxconv", "first_call_seconds", "{:.1f}"),
    "stock's s": _figure("xla", "first_call_seconds", "{:.1f}"),
    "gradient gap": _figure("jaxconv", "gradient_gap", "{:.1%}"),
}


def model_table(results: dict[str, Result], columns: dict[str, Column] = STEP_COLUMNS) -> str:
    return _table("model", columns, results)


def mean_and_worst(results: list[Result], peers: Sequence[str], of: str = "jaxconv") -> str:
    """The geometric mean of the speed-ups, with the worst row's in brackets."""
    ratios = [ratio for result in results if (ratio := speedup(result, peers, of))]
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def family_table(results: dict[str, Result]) -> str:
    families: dict[str, list[Result]] = {}
    for result in results.values():
        families.setdefault(result["family"], []).append(result)
    if len(families) > 1:
        families["all"] = list(results.values())
    rows = [
        [
            family,
            str(len(members)),
            *(mean_and_worst(members, peers) for peers in (["xla"], ["torch"], list(PEERS))),
        ]
        for family, members in families.items()
    ]
    return markdown(["family", "rows", "× XLA", "× PyTorch", "× best peer"], rows)


def over_floor(result: Result) -> float | None:
    ours, floor = time_of(result, "jaxconv"), result.get("floor")
    return ours / floor if ours and floor else None


def cliffs(results: dict[str, Result]) -> str:
    """The means, and the rows furthest from the floor or from the best peer, with their engines."""
    floors = {name: ratio for name, r in results.items() if (ratio := over_floor(r))}
    peers = {name: ratio for name, r in results.items() if (ratio := speedup(r))}
    sentences = []
    if floors:
        mean, far = (
            statistics.geometric_mean(floors.values()),
            sum(r > _FAR for r in floors.values()),
        )
        sentences.append(
            f"{len(floors)} rows take {mean:.2f} times the floor, and {far} over {_FAR} times."
        )
    if peers:
        mean = statistics.geometric_mean(peers.values())
        sentences.append(f"{len(peers)} rows run at {mean:.2f} times the best peer's speed.")
    worst = (
        sorted(floors, key=lambda n: -floors[n])[:_WORST]
        + sorted(peers, key=peers.__getitem__)[:_WORST]
    )
    columns: dict[str, Column] = {
        "jaxconv µs": _figure("jaxconv", "microseconds", "{:,.0f}"),
        "× floor": lambda r: cell(over_floor(r), "{:.1f}"),
        "× XLA": lambda r: cell(speedup(r, ["xla"]), "{:.2f}"),
        "× best peer": lambda r: cell(speedup(r), "{:.2f}"),
        "engines": lambda r: ", ".join(r["jaxconv"].get("engines", ())),
    }
    table = _table("worst rows", columns, {name: results[name] for name in worst})
    return f"{' '.join(sentences)}\n\n{table}" if worst else ""


def overhead_table(results: dict[str, dict[str, float]]) -> str:
    rows = [
        [name, f"{t['jaxconv']:,.0f}", f"{t['xla']:,.0f}", f"{t['jaxconv'] / t['xla']:.2f}"]
        for name, t in results.items()
    ]
    return markdown(["on the host", "jaxconv µs", "plain JAX µs", "ratio"], rows)
