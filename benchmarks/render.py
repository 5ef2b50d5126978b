"""Rewrites the docs' generated tables, quoted figures and chart from the results in this folder."""

import collections
import json
import pathlib
import re
import statistics
from typing import Any

from matplotlib.figure import Figure

from jaxconv._bench import report, workloads

FOLDER = pathlib.Path(__file__).parent
DOCS = FOLDER.parent / "docs"
PAGES = (FOLDER.parent / "README.md", DOCS / "performance.md", DOCS / "reliability.md")
XLA_FLAGS = {"forced NHWC": "h100_xla_nhwc", "conv fusion": "h100_xla_fusion"}

# Each is a file of results, and how the names of its rows end.
SETS = {
    "from real models": ("h100", ""),
    "wide, float32": ("h100_wide", "-f32"),
    "wide, bfloat16": ("h100_wide", "-bf16"),
    "drawn": ("h100_drawn", ""),
    "drawn, lopsided": ("h100_lopsided", ""),
    "drawn norms": ("h100_drawn_norms", ""),
    "awkward": ("h100_awkward", ""),
    "more narrow": ("h100_more_narrow", ""),
    "more depthwise": ("h100_more_depthwise", ""),
    "far apart": ("h100_far_apart", ""),
    "video shards": ("h100_video_shards", ""),
}
# How the names of their steps end, and the implementation. FP8's peer is stock in bfloat16.
PRECISIONS = {"float32": ("-f32", "jaxconv"), "bfloat16": ("", "jaxconv"), "FP8": ("", "fp8")}
MODES = ("inference", "training")
LEAST_LEVEL = 0.995  # A lower ratio does not round to 1.00.
FP8_SETS = {"forward and backward": "h100_wide", "forward": "h100_wide_forward"}
FP8_CHANNELS = 128


def load(name: str) -> dict[str, Any]:
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {"rows": {}}


def rows_of(title: str) -> list[dict[str, Any]]:
    file, ending = SETS[title]
    return [row for name, row in load(file)["rows"].items() if name.endswith(ending)]


def setting(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    return f"Measured on {results['device']} with {versions}."


def flags(default: dict[str, Any], flagged: dict[str, dict[str, Any]]) -> str:
    """XLA under each of its flags, beside its default and jaxconv."""
    rows = []
    for kind in ("models", "rows"):
        for name, result in default[kind].items():
            others = [results.get(kind, {}).get(name, {}) for results in flagged.values()]
            if any(others):
                ours = report.time_of(result, "jaxconv")
                xla = [report.time_of(one, "xla") for one in (result, *others)]
                cells = (report.cell(time, "{:,.0f}") for time in (ours, *xla))
                rows.append([name, *cells, f"{min(filter(None, xla)) / ours:.2f}"])
    return report.markdown(["µs", "jaxconv", "XLA", *flagged, "× XLA's best"], rows)


def first_call_times(rows: dict[str, Any]) -> tuple[list[float], list[float], list[float]]:
    """Ours, XLA's, and the differences where ours is longer."""
    ours, xla = (
        [row[side]["first_call_seconds"] for row in rows.values()] for side in ("jaxconv", "xla")
    )
    return ours, xla, [a - b for a, b in zip(ours, xla, strict=True) if a > b]


def first_calls(rows: dict[str, Any]) -> str:
    ours, xla, losses = first_call_times(rows)
    sentence = (
        f"With an empty kernel cache, the median first call of {len(rows)} drawn layers takes "
        f"{statistics.median(ours):.2f} s, and XLA's {statistics.median(xla):.2f} s."
    )
    if losses:
        sentence += f"\nIt is **slower than XLA's on {len(losses)}**, by up to {max(losses):.1f} s."
    return sentence


def sets() -> str:
    rows = []
    for title in SETS:
        results = rows_of(title)
        floors = statistics.geometric_mean(filter(None, map(report.over_floor, results)))
        peers = (report.mean_and_worst(results, [peer]) for peer in ("xla", "torch"))
        rows.append([title, str(len(results)), f"{floors:.2f}", *peers])
    return report.markdown(["layers", "rows", "× floor", "× XLA", "× PyTorch"], rows)


def steps(models: dict[str, Any]) -> str:
    titles = ("queued ms", "stock queued", "× stock", "× stock, awaited", "FP8 × stock")
    titles += ("PyTorch queued", "torch.compile queued")
    columns = {title: report.STEP_COLUMNS[title] for title in titles}
    memory = report.ratio_column("temporary_megabytes", "jaxconv", "xla")
    return report.model_table(models, columns | {"temporary ÷ stock's": memory})


def fp8(results: dict[str, dict[str, Any]]) -> str:
    """Against PyTorch, on the wide layers that have enough channels."""
    wide = tuple(
        row.name
        for row in workloads.load(FOLDER / "wide.json")
        if row.dtype == "bfloat16" and min(row.features_in, row.features_out) >= FP8_CHANNELS
    )
    rows = []
    for title, named in results.items():
        if timed := [row for name, row in named.items() if name.endswith(wide)]:
            means = (report.mean_and_worst(timed, ["torch"], of) for of in ("jaxconv", "fp8"))
            rows.append([title, str(len(timed)), *means])
    return report.markdown(["× PyTorch", "rows", "without FP8", "with FP8"], rows)


def losses(results: dict[str, Any]) -> str:
    """Every row that a peer runs sooner, the worst first."""
    ratios = {name: ratio for name, row in results.items() if (ratio := report.speedup(row))}
    rows = []
    for name in sorted(ratios, key=ratios.__getitem__):
        if ratios[name] < LEAST_LEVEL:
            times = {peer: report.time_of(results[name], peer) for peer in report.PEERS}
            best = min(filter(times.get, times), key=times.get)
            ours = report.time_of(results[name], "jaxconv")
            rows.append([name, f"{ours:,.0f}", f"{ratios[name]:.2f}", report.PEERS[best]])
    return report.markdown(["row", "jaxconv µs", "× best peer", "which is"], rows)


def all_rows() -> dict[str, Any]:
    files = ("h100_first_calls", *(file for file, _ in SETS.values()), *FP8_SETS.values())
    rows: dict[str, Any] = {}
    for file in files:
        rows |= {name: row for name, row in load(file)["rows"].items() if report.speedup(row)}
    return rows


def marked(ratio: float | None) -> str:
    return report.cell(ratio, "**{:.2f}**" if ratio and ratio < LEAST_LEVEL else "{:.2f}")


def gains(timed: dict[str, Any]) -> dict[tuple[str, str], dict[str, float]]:
    """Over stock: for each precision and mode, those of the models that have been timed."""
    models = dict.fromkeys(name.removesuffix("-f32").rsplit("-", 1)[0] for name in timed)
    found = {
        (precision, mode): {
            model: ratio
            for model in models
            if (ratio := report.speedup(timed.get(f"{model}-{mode}{ending}", {}), ["xla"], ours))
        }
        for mode in MODES
        for precision, (ending, ours) in PRECISIONS.items()
    }
    return {column: ratios for column, ratios in found.items() if ratios}


def models_in(columns: dict[tuple[str, str], dict[str, float]]) -> list[str]:
    """Those with the most figures come first."""
    counts = collections.Counter(model for ratios in columns.values() for model in ratios)
    return [model for model, _ in counts.most_common()]


def gains_table(timed: dict[str, Any]) -> str:
    columns = gains(timed)
    models = models_in(columns)
    rows = [
        [model, *(marked(ratios.get(model)) for ratios in columns.values())] for model in models
    ]
    for title, summary in {"**mean**": statistics.geometric_mean, "**worst**": min}.items():
        figures = (summary(r.values()) if len(r) > 1 else None for r in columns.values())
        rows.append([title, *map(marked, figures)])
    return report.markdown(["× stock", *map(" ".join, columns)], rows)


def headline() -> str:
    def figures(results: Any, peers: Any) -> list[str]:
        ratios = [ratio for row in results if (ratio := report.speedup(row, peers))]
        return [f"{statistics.geometric_mean(ratios):.1f}", marked(min(ratios))]

    rows = []
    for title, name in {"drawn": "h100_drawn", "from real models": "h100"}.items():
        timed = [row for row in load(name)["rows"].values() if report.speedup(row)]
        rows.append(
            [f"{len(timed)} {title}", *figures(timed, ["xla"]), *figures(timed, report.PEERS)]
        )
    return report.markdown(["layers", "mean × XLA", "worst", "mean × best peer", "worst"], rows)


def quoted() -> dict[str, str]:
    """The figures that stand in sentences."""

    def ratios(results: Any, peer: str, of: str = "jaxconv") -> list[float]:
        return [ratio for row in results if (ratio := report.speedup(row, [peer], of))]

    def over_pytorch(title: str) -> str:
        return f"{statistics.geometric_mean(ratios(rows_of(title), 'torch')):.1f}"

    models = [*load("h100")["models"].values(), *load("h100_published")["models"].values()]
    times = {
        name: row["jaxconv"]["microseconds"] for name, row in load("h100_tenfold")["rows"].items()
    }
    growths = (times[f"{name}-x10"] / time for name, time in times.items() if "-x10" not in name)
    *_, first_call_losses = first_call_times(load("h100_first_calls")["rows"])
    return {
        "first-call-loss": f"{max(first_call_losses, default=0):.1f}",
        "wide-float32": over_pytorch("wide, float32"),
        "wide-bfloat16": over_pytorch("wide, bfloat16"),
        "most-by-fp8": f"{max(ratios(models, 'jaxconv', 'fp8')) - 1:.0%}",
        "worst-loss": f"{1 - min(map(report.speedup, all_rows().values())):.0%}",
        "tenfold": f"{max(growths):.1f}",
    }


def with_tables(page: str) -> str:
    """Fills each `<!-- results table -->` … `<!-- end -->` and `<!--figure-->` … `<!---->`."""

    def fill(match: re.Match[str]) -> str:
        results = load(match[1])
        text = {
            "setting": lambda: setting(results),
            "families": lambda: report.family_table(results["rows"]),
            "rows": lambda: report.row_table(results["rows"]),
            "sets": sets,
            "losses": lambda: losses(all_rows()),
            "steps": lambda: steps(results["models"]),
            "fp8": lambda: fp8({title: load(file)["rows"] for title, file in FP8_SETS.items()}),
            "gains": lambda: gains_table(results["models"]),
            "flags": lambda: flags(results, {t: load(name) for t, name in XLA_FLAGS.items()}),
            "summary": lambda: first_calls(results["rows"]),
            "headline": headline,
            "overhead": lambda: report.overhead_table(results["overhead"]),
        }[match[2]]()
        return f"<!-- {match[1]} {match[2]} -->\n{text}\n<!-- end -->"

    figures = quoted()
    page = re.sub(r"(<!--([\w-]+)-->).*?(?=<!---->)", lambda m: m[1] + figures[m[2]], page)
    return re.sub(r"<!-- (\w+) (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


def draw_chart(results: dict[str, Any], path: pathlib.Path) -> None:
    columns = gains(results["models"])
    models = models_in(columns)
    figure = Figure(figsize=(9, 1.5 + 0.42 * len(models)), layout="constrained")
    panels = dict(zip(MODES, figure.subplots(1, 2, sharex=True, sharey=True), strict=True))
    for (precision, mode), ratios in columns.items():
        axes, index = panels[mode], list(PRECISIONS).index(precision)
        places = [models.index(model) + 0.28 * (index - 1) for model in ratios]
        widths = [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh(places, widths, 0.28, left=1, color=f"C{index}", label=precision)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=7)
    for mode, axes in panels.items():
        axes.set(title=mode, yticks=range(len(models)), yticklabels=models)
        axes.set_ylim(len(models) - 0.4, -0.6)
        axes.margins(x=0.1)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.axvline(1, color="black", linewidth=0.8)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Speed-up over stock JAX, {results['device']}")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))
    draw_chart(load("h100_published"), DOCS / "speedups.png")
