from collections.abc import Mapping, Sequence
from typing import Any

built_with_cuda: bool
cuda_built: int  # CUDA's version, as 1000 * major + 10 * minor
cuda_architectures: list[int]  # that it has machine code for, as 90 for sm_90
ffi_version: tuple[int, int]

_Buffers = Sequence[tuple[str, str, Sequence[int]]]

def cpu_isa() -> str:
    """The instruction set of the CPU kernels."""

def handlers() -> dict[str, dict[str, dict[str, Any]]]:
    """Capsules by target, platform and execution stage."""

def handler_state() -> tuple[str, Any]:
    """The name and the registration of the type that the handlers keep for each call."""

def plan(
    target: str,
    platform: str,
    in_model: bool,
    operands: _Buffers,
    results: _Buffers,
    attributes: Mapping[str, Any],
) -> tuple[list[str], str, int, int, bool, bool, list[Any]]:
    """The fields of `native.CallPlan`, for one shard. Buffers are (name, dtype, shape)."""

def cost(
    target: str, operands: _Buffers, results: _Buffers, attributes: Mapping[str, Any]
) -> float:
    """A GPU's microseconds for a convolution's or a norm's call."""

def conv_form(
    forward: tuple[Any, ...], platform: str, in_model: bool
) -> tuple[str, list[int], int, int, str, bool, bool, bool, list[str], bool, bool]:
    """The fields of `Form` in `_conv/problem.py`."""

def conv_takes_fp8(forward: tuple[Any, ...], is_backward: bool, platform: str) -> bool: ...
def gpu_has_fp8() -> bool: ...
def conv_cost(forward: tuple[Any, ...], adds_residual: bool) -> float:
    """This and the next give microseconds; see csrc/conv/costs.h."""

def cost_of_moving(size: float) -> float: ...
def load_cudnn(paths: Sequence[str]) -> int:
    """Loads the first path that works, and returns cuDNN's version or 0."""

def cuda_driver() -> int: ...
def dump_kernels_to(folder: bytes) -> None: ...
def use_cache_folder(folder: bytes) -> None: ...
def look_for_nvrtc(paths: Sequence[str]) -> None:
    """This and the next six are described in csrc/runtime/jit."""

def check_compiler(architecture: int) -> str: ...
def compiler_version() -> str: ...
def compile_kernel(source: Any, architecture: int) -> bytes: ...
def start_compiling(source: Any) -> None: ...
def stop_compiling() -> None: ...
def kernel_module_count() -> int: ...
def limit_cached_plans(count: int) -> None:
    """0 leaves the default."""

def ignore_kept_plans() -> None:
    """Plans are tuned afresh, and replace those on disk."""

def conv_plan_count() -> int:
    """How many plans have been chosen."""

def conv_plans(start: int) -> list[tuple[str, str, list[tuple[str, float]], list[str]]]:
    """The recent choices from that one on: pass, plan, timed plans' µs, and rejected plans."""

def set_compiler_available(is_so: bool, /) -> None: ...
def withhold_memory(is_withheld: bool) -> None:
    """For tests: while set, there is no memory to time or audit plans in."""

def may_be_timed(choices: Sequence[tuple[int, int]]) -> list[bool]:
    """For tests: which of a program's choices may time plans, from the seconds that each spans."""

def engines_with_plans(operands: Any, results: Any, attributes: Any) -> list[str]:
    """For tests: for each pass of a convolution, the first engine of ours whose plan fits the GPU.

    That is "none" if there is none. cuDNN is taken to have no plan at all.
    """

def hold_plans(operands: Any, results: Any, attributes: Any) -> list[str]:
    """For tests: keeps a GPU plan of each of our engines for each pass, and names the engines."""

def is_executing() -> bool:
    """For tests: whether this thread is in a handler's execute stage. It needs JAXCONV_POISON."""

def force_plans(prefix: str, rank: int) -> None:
    """For tests: runs a plan whose name starts so, wherever there is one. "" ends that."""

def launched_kernels() -> set[str]:
    """For tests: the symbols of our CUDA kernels that were launched since the last call."""

def displace_buffers(seed: int) -> None:
    """For tests: misaligns every call's buffers, and overlaps results with operands. 0 ends it."""
