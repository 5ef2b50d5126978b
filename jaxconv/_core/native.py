"""Loads the native module and registers its handlers. Nothing here initialises CUDA."""

import atexit
import functools
import importlib
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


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
    """The folder of the kernels that are compiled at run time."""
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.abspath(
        os.path.expanduser(os.environ.get("JAXCONV_CACHE_DIR") or f"{root}/jaxconv")
    )


def _nvrtc_paths(major: int) -> list[str]:
    """JAX's copy is preferred, as it is already in the process."""
    name, folder = f"libnvrtc.so.{major}", "cuda_nvrtc" if major == 12 else f"cu{major}"
    return [name, *(os.path.join(entry, "nvidia", folder, "lib", name) for entry in sys.path)]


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
    module.configure_compiler(_nvrtc_paths(module.cuda_built // 1000), os.fsencode(kernel_cache()))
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
    architectures = (round(10 * float(device.compute_capability)) for device in gpus())
    return next(filter(None, map(module.check_compiler, architectures)), "")


def _gpu_lack() -> str:
    """What keeps all CUDA kernels from running on this machine's GPUs, and the cure."""
    if not module.built_with_cuda:
        return "jaxconv was built without CUDA; reinstall it with JAXCONV_CUDA=ON"
    built, driver = module.cuda_built // 1000, module.cuda_driver() // 1000
    if driver < built:
        return (
            f"jaxconv was built with CUDA {built}, but the driver supports CUDA {driver};"
            f" update the driver, or reinstall jaxconv with CUDACXX set to an nvcc {driver}"
        )
    for device in gpus():
        if float(device.compute_capability) < 8:
            return (
                f"jaxconv needs compute capability 8.0, but {device.device_kind} has"
                f" {device.compute_capability}; use an A100 or a later GPU"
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
        if not reason and not load_cudnn():
            lack = 'jaxconv cannot find libcudnn.so.9; `pip install "jax[cuda13]"` installs it'
        if not reason and (error := compiler_error()):
            cure = '`pip install -U "jax[cuda13]"` installs NVRTC'
            slower = "Until then, some layers take slower kernels, or XLA's."
            warnings.warn(
                f"jaxconv cannot compile kernels ({error}); {cure}. {slower}", stacklevel=1
            )
    if lack:
        warnings.warn(f"{lack}. Until then, XLA runs what is missing.", stacklevel=1)
    return reason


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
