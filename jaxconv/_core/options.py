"""The options, which are part of jit's cache key."""

import contextlib
import contextvars
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import jax

from jaxconv._core.notes import Note, new_note

Implementation = Literal["auto", "native", "xla"]
_DETERMINISM_FLAG = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=\S*)?")


class Options(NamedTuple):
    implementation: Implementation = "auto"
    deterministic: bool = False
    autotune: bool = True
    fp8: bool = False
    note: Note | None = None
    in_model: bool = False  # whether the call comes from a layer or from `accelerate`
    may_be_split: bool = False  # whether `accelerate` sees samples split over an auto mesh
    has_pad: bool = False  # whether `accelerate` has moved a `pad` into the call's padding
    is_named: bool = False  # whether a convolution names its result, for a policy to save
    wide_kernel: bool = False  # whether `accelerate` has moved its cast from float32 into the call

    def lenient(self) -> "Options":
        """For a call that nobody asked to be native, and that may thus fall back to XLA."""
        return self._replace(implementation="auto") if self.implementation == "native" else self

    def copied(self) -> "Options":
        """For another call, which `explain` must tell from this one."""
        return self._replace(note=self.note and dataclasses.replace(self.note))


_CONTEXTS = {
    name: jax.make_user_context(value)
    for name, value in Options()._asdict().items()
    if name in ("implementation", "deterministic", "autotune", "fp8")
}
# Whether `accelerate` is tracing. It then learns of a block's options from its equations' names.
_LEAVES_SCOPES = jax.make_user_context(False)
_SCOPE = re.compile(r"jaxconv\.(\w+)=(\w+)")
_IN_LAYER = contextvars.ContextVar("in_layer", default=False)


def _xla_is_deterministic() -> bool:
    flags = dict(_DETERMINISM_FLAG.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.lower() not in ("=false", "=0") for value in flags.values())


def current_options() -> Options:
    """Call this in a public function only: rules and lowerings run after a context has ended."""
    values = [context.value for context in _CONTEXTS.values()]
    given = Options(*values)._replace(note=new_note(), in_model=_IN_LAYER.get())
    return given._replace(deterministic=True) if _xla_is_deterministic() else given


@contextlib.contextmanager
def in_layer() -> Iterator[None]:
    """For a direct call of a public function. A `jit` between the two would not notice it."""
    token = _IN_LAYER.set(True)
    try:
        yield
    finally:
        _IN_LAYER.reset(token)


def _checked(**values: Any) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        if name == "implementation":
            if value not in get_args(Implementation):
                raise ValueError(f"implementation must be 'auto', 'native' or 'xla', got {value!r}")
        elif not isinstance(value, bool):
            raise TypeError(f"{name} must be True, False or None, got {value!r}")
    return given


@contextlib.contextmanager
def options(
    implementation: Implementation | None = None,
    deterministic: bool | None = None,
    autotune: bool | None = None,
    fp8: bool | None = None,
) -> Iterator[None]:
    """Sets options for the calls that this thread makes or traces in a `with` block.

    Args:
      implementation: `"auto"` takes the fastest right path and may hand a case to XLA. `"native"`
        runs jaxconv's custom calls, or raises `NotImplementedError` with the reason. `"xla"` runs
        plain JAX.
      deterministic: whether results must be bit-identical from run to run. It also turns off
        autotuning. The determinism flags in `XLA_FLAGS` turn it on.
      autotune: whether to time a convolution's plans at its first call, and keep the fastest.
      fp8: whether wide convolutions may round their operands to FP8, for y and dx. That costs a
        layer about 4% of error; see docs/numerics.md.

    `None` keeps an option's current value.
    """
    given = _checked(
        implementation=implementation, deterministic=deterministic, autotune=autotune, fp8=fp8
    )
    with contextlib.ExitStack() as stack:
        for name, value in given.items():
            stack.enter_context(_CONTEXTS[name](value))
            if _LEAVES_SCOPES.value:
                stack.enter_context(jax.named_scope(f"jaxconv.{name}={value}"))
        yield


@contextlib.contextmanager
def resumed(kept: Options) -> Iterator[None]:
    """For what `accelerate` traces, which may be long after its call."""
    with contextlib.ExitStack() as stack:
        for name, context in _CONTEXTS.items():
            stack.enter_context(context(getattr(kept, name)))
        stack.enter_context(_LEAVES_SCOPES(True))
        yield


def options_in(name_stack: str) -> dict[str, Any]:
    """Those of the `options` blocks that an equation was traced in, under `resumed`."""
    flags = {"True": True, "False": False}
    found = {name: flags.get(value, value) for name, value in _SCOPE.findall(name_stack)}
    return found | ({"deterministic": True} if found and _xla_is_deterministic() else {})


def without_options(name_stack: str) -> str:
    return _SCOPE.sub("", name_stack)


def set_options(
    implementation: Implementation | None = None,
    deterministic: bool | None = None,
    autotune: bool | None = None,
    fp8: bool | None = None,
) -> None:
    """Sets the process-wide defaults of `options`: at first `"auto"`, False, True and False."""
    given = _checked(
        implementation=implementation, deterministic=deterministic, autotune=autotune, fp8=fp8
    )
    for name, value in given.items():
        _CONTEXTS[name].set_global(value)
