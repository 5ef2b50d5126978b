"""The benchmark's command line."""

import argparse
import dataclasses
import importlib.util
import pathlib
import sys
from typing import Any

import jax

from jaxconv._bench import backend, draw, overhead, report, stored, with_jax, workloads
from jaxconv._bench.rows import Row
from jaxconv._core.options import options

_IMPLEMENTATIONS = ("jaxconv", "fp8", *report.PEERS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "filter", nargs="*", help="parts of row names, families, or `overhead` (default: all)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_IMPLEMENTATIONS,
        help="what to time (default: all that is installed, but fp8)",
    )
    parser.add_argument(
        "--json",
        type=pathlib.Path,
        help="where to save results; in an existing file, what is timed again is replaced",
    )
    parser.add_argument(
        "--peers-every",
        type=int,
        default=1,
        metavar="N",
        help="time the peers on every Nth row only, since XLA may tune one for 20 s",
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--workloads", type=pathlib.Path, help="a list of rows to use instead of the built-in one"
    )
    instead.add_argument(
        "--draw",
        nargs=2,
        type=int,
        metavar=("SEED", "COUNT"),
        help="time so many random layers instead, to find speed cliffs",
    )
    instead.add_argument(
        "--draw-norms",
        nargs=2,
        type=int,
        metavar=("SEED", "COUNT"),
        help="the same, of batch, layer and RMS norms",
    )
    instead.add_argument("--models", action="store_true", help="time whole models instead")
    parser.add_argument(
        "--lopsided",
        action="store_true",
        help="with --draw: oblong maps and windows, long strides, wide layers and small batches",
    )


def _installed(on_gpu: bool) -> list[str]:
    found = ["jaxconv", "xla"]
    if importlib.util.find_spec("torch"):
        import torch

        if not on_gpu:
            return [*found, "torch"]
        if torch.cuda.is_available():
            return [*found, "torch", "compile"]
    print("PyTorch is not installed for this device, so it is left out.", file=sys.stderr)
    return found


def measure(row: Row, implementation: str) -> dict[str, Any]:
    if implementation in report.IN_JAX:
        with options(fp8=implementation == "fp8"):
            return with_jax.measure(row, ours=implementation != "xla")
    from jaxconv._bench import with_torch

    return with_torch.measure(row, implementation == "compile", backend.for_torch())


def _warm_up(implementations: list[str]) -> None:
    """Starts the compiler and loads the libraries on small layers, so that no first call pays."""
    for row in workloads.matching(workloads.load(), ["gn-unet-8", "resnet-3-14", "resnet-1-56"]):
        small = dataclasses.replace(
            row, batch=1, spatial=(8, 8), features_in=96, features_out=96, copies_allowed=1
        )
        for implementation in set(report.IN_JAX) & set(implementations):
            measure(small, implementation)


def _progress(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def _stamped(implementation: str, figures: dict[str, Any]) -> dict[str, Any]:
    _progress(f"  {implementation} {figures['microseconds']:,.0f} µs")
    return stored.stamped(figures)


def _run_row(row: Row, implementations: list[str], result: dict[str, Any]) -> int:
    """Fills in `result`, and returns how many implementations failed."""
    failures = 0
    for implementation in filter(row.is_timed_on, implementations):
        try:
            result[implementation] = _stamped(implementation, measure(row, implementation))
        except Exception as error:  # One failure must not lose the other rows.
            failures += 1
            result.pop(implementation, None)
            _progress(f"  {implementation} failed: {error}")
    _progress("\n")
    return failures


def _rows(arguments: argparse.Namespace, on_gpu: bool) -> list[Row]:
    if arguments.peers_every < 1:
        raise ValueError(f"--peers-every must be 1 or more, got {arguments.peers_every}")
    if drawn := arguments.draw or arguments.draw_norms:
        seed, count = drawn
        if count < 1:
            flag = "--draw" if arguments.draw else "--draw-norms"
            raise ValueError(f"{flag} needs a COUNT of 1 or more, got {count}")
        kind = "lopsided" if arguments.lopsided else "ordinary" if arguments.draw else "norms"
        rows = draw.draw(seed, count, kind)
    else:
        rows = workloads.load(arguments.workloads)
    if not on_gpu and not arguments.workloads:
        rows = workloads.for_cpu(rows)
    if not rows:
        raise ValueError(f"no row of --draw {arguments.draw} has CPU kernels; draw more")
    patterns = [pattern for pattern in arguments.filter if pattern != "overhead"]
    return workloads.matching(rows, patterns) if patterns or not arguments.filter else []


def _time_layers(arguments: argparse.Namespace, results: dict[str, Any]) -> int:
    on_gpu = jax.default_backend() == "gpu"
    try:
        rows = _rows(arguments, on_gpu)
    except (OSError, ValueError) as error:
        return _refuse(error)

    failures, is_drawn = 0, arguments.draw or arguments.draw_norms
    if rows:
        implementations = arguments.only or _installed(on_gpu)
        _warm_up(implementations)
        for index, row in enumerate(rows, 1):
            _progress(f"[{index}/{len(rows)}] {row.name}")
            has_peers = (index - 1) % arguments.peers_every == 0
            timed = [name for name in implementations if has_peers or name not in report.PEERS]
            failures += _run_row(row, timed, stored.of_row(results, row))
            stored.save(results, arguments.json)
        shown = {row.name: results["rows"][row.name] for row in rows}
        print(f"Forward plus backward on {results['device']}\n\n{report.row_table(shown)}\n")
        print(f"Geometric means (and the worst row)\n\n{report.family_table(shown)}\n")
        if is_drawn and (summary := report.cliffs(shown)):
            print(f"{summary}\n")
    if "overhead" in arguments.filter or not (arguments.filter or arguments.workloads or is_drawn):
        _progress("overhead\n")
        results["overhead"] = overhead.measure()
        stored.save(results, arguments.json)
        print(report.overhead_table(results["overhead"]))
    return 1 if failures else 0


def _time_models(arguments: argparse.Namespace, results: dict[str, Any]) -> int:
    from jaxconv._bench import steps
    from jaxconv._bench.models.published import PUBLISHED

    models = steps.MODELS | PUBLISHED
    for pattern in arguments.filter:
        if not any(pattern in name for name in models):
            return _refuse(f"no model matches {pattern!r}; there are {', '.join(models)}")
    implementations = arguments.only or _installed(jax.default_backend() == "gpu")
    if set(implementations) - set(report.IN_JAX) and not importlib.util.find_spec("torch"):
        return _refuse(f"--only got {implementations}, but PyTorch is not installed")
    names = [name for name in models if any(p in name for p in arguments.filter or [""])]
    for name in list(names):
        if (package := models[name].package) and not importlib.util.find_spec(package):
            print(f"{package} is not installed, so {name} is left out.", file=sys.stderr)
            names.remove(name)
    if not names:
        return _refuse(f"none of the models that match {arguments.filter} is installed")
    failures, shown = 0, {}
    for index, name in enumerate(names, 1):
        _progress(f"[{index}/{len(names)}] {name}")
        try:
            measured = steps.measure(models[name], implementations)
        except Exception as error:  # One failure must not lose the other models.
            failures += 1
            _progress(f"  failed: {error}\n")
            continue
        shown[name] = stored.of_model(results, name)
        shown[name] |= {key: _stamped(key, figures) for key, figures in measured.items()}
        _progress("\n")
        stored.save(results, arguments.json)
    print(f"Whole steps on {results['device']}\n\n{report.model_table(shown)}")
    return 1 if failures else 0


def _refuse(error: Exception | str) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 2


def main(arguments: argparse.Namespace) -> int:
    if arguments.lopsided and not arguments.draw:
        return _refuse("--lopsided needs --draw SEED COUNT")
    try:
        results = stored.load(arguments.json)
    except (OSError, ValueError) as error:
        return _refuse(f"--json {error}")
    return (_time_models if arguments.models else _time_layers)(arguments, results)
