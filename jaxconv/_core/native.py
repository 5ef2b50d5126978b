"""Loads the native module and registers its handlers. Nothing here initialises CUDA."""

import atexit
import functools
import importlib
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax

# NVIDIA's first driver for each version of CUDA.
_FIRST_DRIVERS = {
    **{12000: 525, 12050: 555, 12060: 560, 12080: 570, 12090: 575},
    **{13000: 580, 13010: 590},
}


class CallPlan(NamedTuple):
    """What would run a call; see csrc/runtime/target.h."""

    engines: Sequence[str]  # empty if nothing takes it
    reason: str  # why no tuned engine does; empty if one does
    fixed_bytes: int = 0  # of workspace
    bytes_per_sample: int = 0
    absorbs_stages: bool = True
    is_captured: bool = True
    kernels: Sequence[Any] = ()  # to compile at run time


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def kernel_cache() -> str:
    """The folder of the kernels that are compiled at run time, and of the tuned plans."""
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.abspath(
        os.path.expanduser(os.environ.get("JAXCONV_CACHE_DIR") or f"{root}/jaxconv")
    )


def _jax_cuda_major() -> int:
    """Of the plugin that JAX has; without one, the newest."""
    return 12 if find_spec("jax_cuda12_plugin") and not find_spec("jax_cuda13_plugin") else 13


def _nvrtc_paths() -> Iterator[str]:
    """Either major version compiles every kernel. JAX's own is the one that its driver can load."""
    for major in sorted((12, 13), key=lambda major: major != _jax_cuda_major()):
        name, folder = f"libnvrtc.so.{major}", "cuda_nvrtc" if major == 12 else f"cu{major}"
        yield from (os.path.join(entry, "nvidia", folder, "lib", name) for entry in sys.path)
        yield name


def _cached_plans() -> int:
    """0 for the default."""
    text = os.environ.get("JAXCONV_CACHED_PLANS", "").strip()
    if text and not (text.isdecimal() and 0 < int(text) < 2**31):
        raise ValueError(f"JAXCONV_CACHED_PLANS must be a positive integer, got {text!r}")
    return int(text or 0)


def _retunes() -> bool:
    text = os.environ.get("JAXCONV_RETUNE", "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"JAXCONV_RETUNE must be 0 or 1, got {text!r}")
    return text == "1"


def _dump_folder() -> str:
    """Empty unless kernels are to be dumped."""
    if not (given := os.environ.get("JAXCONV_DUMP_DIR")):
        return ""
    folder = os.path.abspath(os.path.expanduser(given))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ValueError(f"JAXCONV_DUMP_DIR must be a folder, got {given!r}: {error}") from None
    return folder


def _load() -> tuple[Any, str]:
    """The module, or None and what to do about it."""
    try:
        module = importlib.import_module("jaxconv._native")
    except ImportError as error:
        return None, f"jaxconv's native module cannot be loaded ({error}); reinstall jaxconv"
    # One handler that is too new would stop the whole backend from starting.
    built, installed = module.ffi_version, _jaxlib_ffi_version()
    if built > installed:
        return None, (
            f"jaxconv was built for FFI version {built}, but jaxlib has {installed};"
            " upgrade jaxlib or rebuild jaxconv"
        )
    module.look_for_nvrtc(list(_nvrtc_paths()))
    module.use_cache_folder(os.fsencode(kernel_cache()))
    if _retunes():
        module.ignore_kept_plans()
    module.dump_kernels_to(os.fsencode(_dump_folder()))
    module.limit_cached_plans(_cached_plans())
    atexit.register(module.stop_compiling)
    name, registration = module.handler_state()
    for platform in ("cpu", "CUDA"):
        jax.ffi.register_ffi_type(name, registration, platform=platform)
    for target, platforms in module.handlers().items():
        for platform, stages in platforms.items():
            jax.ffi.register_ffi_target(target, stages, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return module, ""


module, load_error = _load()


def gpus() -> list[Any]:
    try:
        return jax.devices("cuda")
    except RuntimeError:
        return []


def load_cudnn() -> int:
    """cuDNN's version, or 0. JAX's copy is preferred, as it is already in the process."""
    wheels = [pathlib.Path(entry, "nvidia/cudnn/lib/libcudnn.so.9") for entry in sys.path]
    return module.load_cudnn(["libcudnn.so.9", *(str(path) for path in wheels if path.exists())])


def compiler_error() -> str:
    """Why no kernel can be compiled for this machine's GPUs; empty if they can."""
    return next(filter(None, map(module.check_compiler, architectures())), "")


def driver_needed(architecture: int) -> int:
    """The least CUDA version of a driver, as 1000 * major + 10 * minor, for a GPU such as 90.

    Machine code runs on any driver of its major version. PTX needs the minor too.
    """
    has_machine_code = any(
        built // 10 == architecture // 10 and built <= architecture
        for built in module.cuda_architectures
    )
    return module.cuda_built // 1000 * 1000 if has_machine_code else module.cuda_built


def named_driver(version: int) -> str:
    number = _FIRST_DRIVERS.get(version)
    return f"CUDA {version // 1000}.{version % 1000 // 10}" + f" ({number} or newer)" * bool(number)


def architectures() -> list[int]:
    return [round(10 * float(device.compute_capability)) for device in gpus()]


def _gpu_lack() -> str:
    """What keeps all CUDA kernels from running on this machine's GPUs, and the cure."""
    if not module.built_with_cuda:
        return "jaxconv was built without CUDA; reinstall it with JAXCONV_CUDA=ON"
    for device in gpus():
        if float(device.compute_capability) < 8:
            return (
                f"jaxconv needs compute capability 8.0, but {device.device_kind} has"
                f" {device.compute_capability}; use an A100 or a later GPU"
            )
    needed, driver = max(map(driver_needed, architectures())), module.cuda_driver()
    if driver < needed:
        is_major = driver // 1000 < needed // 1000
        cure = f"CUDACXX set to an nvcc {driver // 1000}" if is_major else "this GPU in the machine"
        return (
            f"this build of jaxconv needs a driver for {named_driver(needed)}, but this one is for"
            f" CUDA {driver // 1000}.{driver % 1000 // 10};"
            f" update it, or rebuild jaxconv with {cure}"
        )
    return ""


@functools.cache
def refusal(platform: str) -> str:
    """Why no kernel can run on a platform. It warns once of all that this installation lacks.

    Without a GPU, a program lowered for CUDA will run elsewhere, so that machine is taken on trust.
    """
    reason = lack = load_error
    if module is not None and platform == "cuda" and gpus():
        reason = lack = _gpu_lack()
        extra = f"jax[cuda{_jax_cuda_major()}]"
        if not reason and not load_cudnn():
            lack = f'jaxconv cannot find libcudnn.so.9; `pip install "{extra}"` installs it'
        if not reason and (error := compiler_error()):
            cure = f'`pip install -U "{extra}"` installs NVRTC'
            slower = "Until then, some layers take slower kernels, or XLA's."
            warnings.warn(
                f"jaxconv cannot compile kernels ({error}); {cure}. {slower}", stacklevel=1
            )
    if lack:
        warnings.warn(f"{lack}. Until then, XLA runs what is missing.", stacklevel=1)
    return reason


@functools.cache
def _warn_of_fp8(platform: str) -> None:
    warnings.warn(
        f"fp8=True needs a Hopper GPU and NVRTC, so it has no effect on this {platform} device.",
        stacklevel=1,
    )


def has_fp8(platform: str) -> bool:
    """It warns once if not."""
    if not (has := platform == "cuda" and not refusal(platform) and module.gpu_has_fp8()):
        _warn_of_fp8(platform)
    return has


def plan(target: str, platform: str, *call: Any) -> CallPlan:
    """`call` is the rest of the arguments of the native module's `plan`."""
    if platform not in ("cpu", "cuda"):
        return CallPlan([], "jaxconv has kernels for CUDA and the CPU only")
    if reason := refusal(platform):
        return CallPlan([], reason)
    return CallPlan(*module.plan(target, platform, *call))


def start_compiling(plan: CallPlan) -> None:
    """So that all of a program's kernels compile side by side, and beside XLA."""
    for source in plan.kernels if gpus() else ():
        module.start_compiling(source)
