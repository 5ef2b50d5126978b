"""A seeded random campaign against the float64 oracle, with results and workspace poisoned first.

Of five seeds, one has stage programs and one hostile data. A third of the problems get misaligned
and overlapping buffers. `make campaign` runs it.
`python tests/campaign.py --seeds SEED` repeats one problem.
"""

import argparse
import collections
import contextlib
import math
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

os.environ["JAXCONV_POISON"] = "1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
from helpers import problems
from helpers.cases import Conv
from helpers.gathered import Gathered
from helpers.geometries.wgmma import HOSTILE, hostile
from helpers.oracle import wide
from helpers.programmed import Programmed
from helpers.support import (
    ON_GPU,
    assert_accurate,
    displaced,
    forced,
    normal,
    run_plain,
    with_gradients,
)

import jaxconv
from jaxconv._core import native

DRAWS = [
    *[problems.draw_conv, problems.draw_depthwise] * 2,
    *[problems.draw_dense] * 2,
    *[problems.draw_wide] * 3,
    *[problems.draw_padded, problems.draw_gathered] * 2,
    problems.draw_padded_depthwise,
    *[problems.draw_norm] * 2,
    problems.draw_epilogue,
    problems.draw_long_norm,
    *[problems.draw_implicit_gemm] * 3,
    problems.draw_small_norm,
    *[problems.draw_other_norm] * 2,
    problems.draw_forked_norm,
    problems.draw_pool,
]
SHARES = {"implicit-gemm": 7, "wgmma": 8, "depthwise": 2, "cudnn": 2, "reference": 1}
MOST_PRODUCTS = 2e8 if ON_GPU else 2e6  # The CPU's reference kernel is slow.


def draw_case(rng, draws):
    draw = draws[rng.integers(len(draws))]
    while True:
        case = draw(rng)
        if not hasattr(case, "w"):
            return case
        if math.prod(case.x[:-1]) * math.prod(case.w) > MOST_PRODUCTS:
            continue
        with contextlib.suppress(ValueError):  # A padding may crop more than there is.
            is_left = min(case.x[1 + i] + sum(pair) for i, pair in enumerate(case.pads)) > 0
            if is_left and case.exact(**case.inputs())[0].size:
                return case


def examples_of(case, count, shared):
    """The inputs, dy and exact results of each example. They share the parameters, or not."""
    examples, first = [], case.inputs()
    for i in range(count):
        inputs = {
            name: array if shared and name != "x" else np.roll(array, 5 * i)
            for name, array in first.items()
        }
        y, pullback = case.exact(**inputs)
        dy = normal(99 + i, y.shape, case.result_dtype or case.dtype)
        case.avoid_kinks(inputs, dy)
        examples.append((inputs, dy, {"y": y, **pullback(dy)}))
    return examples


def reached_by(case, inputs, dy, name, index):
    """Where one element of x or dy must show in each result, and where it may."""
    groups, mixes_samples = case.groups, getattr(case, "kind", "") == "batch"

    def same_group(array, per_sample):
        mask = np.zeros(array.shape, bool)
        width, group = array.shape[-1] // groups, index[-1] * groups // spoilt.shape[-1]
        mask[index[0] if per_sample else slice(None)][..., group * width : (group + 1) * width] = (
            True
        )
        return mask

    spoilt = np.zeros((dy if name == "dy" else inputs["x"]).shape)
    spoilt[index] = 1
    if isinstance(case, Conv):  # With ones elsewhere, no padding or inserted zero can meet it.
        ones = {key: np.ones(array.shape) for key, array in inputs.items() if key in ("x", "w")}
        y, pullback = case.exact(**ones | ({"x": spoilt} if name == "x" else {}))
        results = {"y": y, **pullback(spoilt if name == "dy" else np.ones(dy.shape))}
        names = ("y", "w") if name == "x" else ("x", "w", "bias", "residual")
        must = {key: results[key] != 0 for key in names}
    else:
        y, pullback = case.exact(**inputs)
        must = {key: ~np.isfinite(array) for key, array in {"y": y, **pullback(dy)}.items()}
    per_sample = lambda key, array: key != "w" and array.ndim > 1 and not mixes_samples
    return must, {key: same_group(array, per_sample(key, array)) for key, array in must.items()}


def largest_of(name, exact):
    """A gradient of one or two long sums may be small by chance, unlike their rounding errors."""
    size = exact[name].size
    return max(np.abs(exact[name]).max(), math.sqrt(exact["y"].size / size) if size <= 2 else 0)


def run_native(function, *args):
    with jaxconv.options(implementation="native", autotune=False):
        return jax.jit(function)(*args)


@contextlib.contextmanager
def drawn_plans(rng, case, features):
    """Forces an engine and a rank, and may displace the buffers. Adds what ran to `features`."""

    def plan_call(*call, real=native.plan):
        plan = real(*call)
        features.update(
            e for e in plan.engines if e not in ("wgmma", "implicit-gemm", "cudnn", "reference")
        )
        return plan

    known = native.module.conv_plan_count()
    prefix = rng.choice([name for name, share in SHARES.items() for _ in range(share)])
    if getattr(case, "residual", False) and rng.random() < 0.7:
        prefix = "cudnn fused"
    displacement = int(rng.integers(1, 2**31)) if rng.random() < 1 / 3 else 0
    features.update(["displaced"] * bool(displacement), ["two dtypes"] * bool(case.result_dtype))
    with (
        displaced(displacement),
        mock.patch.object(native, "plan", plan_call),
        forced(str(prefix), int(rng.integers(3)), 0),
    ):
        yield
    for _, plan, _, rejected in native.module.conv_plans(known):
        features.update(["with a rejected plan"] * bool(rejected))
        features.add(" ".join(plan.split()[: 1 + plan.startswith("cudnn fused")]))


def check_hostile(rng, case):
    """Values lie too far apart for one scale, so each element is judged by its own products."""
    inputs, features = case.inputs(), {"hostile"}
    dy = normal(99, case.exact(**inputs)[0].shape)
    inputs["x"], inputs["w"], dy = hostile(rng.choice(HOSTILE), inputs["x"], inputs["w"], dy)
    with drawn_plans(rng, case, features):
        ours = jax.device_get(run_native(with_gradients(case.ours, tuple(inputs)), inputs, dy))
    case.assert_as_good_as_tf32(ours, inputs, dy)
    return features


def check_programmed(rng, case):
    return check(rng, case) | case.fused()


def check(rng, case):
    """Returns the engines and the features that took part."""
    instances = rng.choice(["shared", "per-example", "ensemble"], p=[0.7, 0.2, 0.1])
    examples = examples_of(case, 1 if instances == "shared" else 3, instances != "ensemble")
    inputs, dy, _ = examples[0]
    wanted = problems.wanted_of(case, rng) or tuple(inputs)
    features = {str(instances), case.dtype}

    must = may = {}
    if not case.activation and not isinstance(case, Gathered | Programmed) and rng.random() < 0.4:
        name, array = [("x", inputs["x"]), ("dy", dy)][rng.integers(2)]
        index = tuple(rng.integers(array.shape))
        array[index] = rng.choice([np.nan, np.inf, -np.inf])
        with np.errstate(invalid="ignore"):
            must, may = reached_by(case, inputs, dy, name, index)
        features.add("non-finite")

    def run(layer, runner):
        function = with_gradients(layer, wanted)
        if instances == "shared":
            return jax.tree.map(lambda a: np.asarray(a)[None], runner(function, inputs, dy))
        mapped = {name: 0 if name == "x" or instances == "ensemble" else None for name in inputs}
        stacked = {
            name: inputs[name] if axis is None else np.stack([e[0][name] for e in examples])
            for name, axis in mapped.items()
        }
        dys = np.stack([example[1] for example in examples])
        return jax.tree.map(np.asarray, runner(jax.vmap(function, (mapped, 0)), stacked, dys))

    with drawn_plans(rng, case, features):
        ours = run(case.ours, run_native)
    assert set(ours) == {"y", *wanted}

    def compare(plain):
        for i, (_, _, exact) in enumerate(examples):
            for name, array in ours.items():
                spared = ~may[name] if i == 0 and name in may else np.True_
                if i == 0 and name in must:
                    assert not np.isfinite(wide(array[0]))[must[name]].any(), f"{name} lacks a NaN"
                pick = lambda a, name=name, spared=spared: {
                    name: np.where(spared, a, np.zeros_like(a))
                }
                peer = plain and pick(
                    np.where(np.isfinite(wide(plain[name][i])), plain[name][i], array.dtype.type(0))
                )
                if np.any(spared):  # The largest value sets the scale, even if it is left out.
                    scale = largest_of(name, exact) / (np.abs(pick(exact[name])[name]).max() or 1)
                    rounding = (
                        max(case.rounding or 0, float(jax.numpy.finfo(array.dtype).eps)) * scale
                    )
                    assert_accurate(pick(array[i]), pick(exact[name]), peer, rounding)

    try:
        compare(None)
    except AssertionError:  # Plain JAX's error counts too, but it is slow to find.
        if not case.lax_is_right:
            raise
        is_tf32 = getattr(case, "is_tf32", False)  # which plain JAX rounds to only on a GPU
        compare(run(case.plain, (lambda f, *args: jax.jit(f)(*args)) if is_tf32 else run_plain))
    return features


KINDS = [
    *[(DRAWS, check)] * 3,
    ([problems.draw_programmed], check_programmed),
    ([problems.draw_for_hostile_data], check_hostile),
]


def attempt(seed):
    rng, (draws, judge) = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    case = draw_case(rng, draws)
    try:
        return judge(rng, case)
    except Exception:
        print(f"seed {seed} FAILED: {case}\n{traceback.format_exc(limit=-1)[:1500]}", flush=True)
        return {"FAILED"}
    finally:
        if seed % 100 == 0:
            jax.clear_caches()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=5000, help="of problems")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of a range")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    arguments = parser.parse_args()
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    tally = collections.Counter()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for done, future in enumerate([pool.submit(attempt, seed) for seed in seeds], 1):
            if future.exception():
                return f"A process died, at seed {seeds[done - 1]} or a little after it."
            tally.update(future.result())
            if done % 500 == 0 or done == len(seeds):
                print(
                    f"{done} problems:",
                    ", ".join(f"{n} {name}" for name, n in sorted(tally.items())),
                    flush=True,
                )
    return "FAILED" in tally


if __name__ == "__main__":
    sys.exit(main())
