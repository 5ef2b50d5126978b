"""Runs drawn wide layers on the emulated wgmma kernels, and judges each element by float64.

It needs no GPU. Most float32 layers get hostile data, and every array borders on forbidden memory.
"""

import argparse
import collections
import dataclasses
import functools
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax.numpy as jnp
import numpy as np
from helpers import fp8, problems
from helpers.emulated import emulated
from helpers.geometries.wgmma import HOSTILE, hostile
from helpers.oracle import wide
from helpers.support import normal

# With fewer, the planner seldom takes this engine. More take the emulator long.
LEAST_PRODUCTS, MOST_PRODUCTS = 3e7, 5e8
SEEDS_PER_POOL = 20 * os.cpu_count()


def draw_case(rng, in_fp8):
    while True:
        case = (problems.draw_for_fp8 if in_fp8 else problems.draw_wide)(rng)
        stages = rng.integers(3)
        case = dataclasses.replace(
            case,
            x=(int(rng.choice([1, 2, 5, 9, 16])), *case.x[1:]),
            dtype=str(rng.choice(["float32", "float32", "bfloat16", "float16"])),
            bias="float32" if stages else None,
            residual=stages == 2,
            activation=None,
        )
        products = math.prod(case.x[:-1] + case.w) / math.prod(case.each(case.stride))
        is_sized = case.lhs_dilation == 1 and LEAST_PRODUCTS < products < MOST_PRODUCTS
        if is_sized and case.exact(**case.inputs())[0].size:
            return case


def check(in_fp8, seed):
    """Returns what it has run, and found wrong."""
    rng = np.random.default_rng(seed)
    case = draw_case(rng, in_fp8)
    inputs = case.inputs()
    dy = normal(5, case.exact(**inputs)[0].shape, case.dtype)
    is_hostile = case.dtype == "float32" and case.groups == 1 and rng.random() < 0.8
    if is_hostile:
        inputs["x"], inputs["w"], dy = hostile(rng.choice(HOSTILE), inputs["x"], inputs["w"], dy)
    if in_fp8:
        exact, magnitudes = (fp8.exact_results(case, inputs, dy, which) for which in (False, True))
        share = fp8.HOPPERS_SUMS["mixed signs"]
    else:
        exact, magnitudes = case.exact_results(inputs, dy), case.magnitudes(inputs, dy)
        share = 2.0**-9 if case.dtype == "float32" else 1e-5
    found, types = [], jnp.finfo(case.dtype)
    for name, value in emulated(case, inputs, dy, rng, "yx" if in_fp8 else "yxw", in_fp8).items():
        limit = magnitudes[name] * share
        limit += float(types.eps) * np.abs(exact[name]) + float(types.smallest_subnormal)
        found += [name, *["hostile"] * is_hostile]
        if not (np.abs(wide(value) - exact[name]) <= limit).all():
            print(f"seed {seed} FAILED in {name}: {case}", flush=True)
            found.append("FAILED")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--fp8", action="store_true", help="judge by the rounded operands")
    first, count, in_fp8 = vars(parser.parse_args()).values()
    tally, context = collections.Counter(), multiprocessing.get_context("spawn")
    # A process keeps each kernel that it has loaded, with its fibers' stacks, so pools are renewed.
    seeds = range(first, first + count)
    for start in range(0, count, SEEDS_PER_POOL):
        with ProcessPoolExecutor(mp_context=context) as pool:
            own = seeds[start : start + SEEDS_PER_POOL]
            for seed, found in zip(
                own, pool.map(functools.partial(check, in_fp8), own), strict=True
            ):
                tally.update(found)
                print(f"up to seed {seed}: {dict(tally)}", flush=True)
    return "FAILED" in tally


if __name__ == "__main__":
    sys.exit(main())
