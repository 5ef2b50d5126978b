"""Finds values in Python's objects, whatever their types, and puts others in their places."""

import collections
import contextlib
import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr

# They hold none of a call's data, or lead to the whole program.
_OPAQUE = (type, types.ModuleType, types.CodeType, types.FrameType, jax.Array, Jaxpr)
# Changing one of their items takes a new one.
_FROZEN = (tuple, types.MethodType)


def _contents(holder: Any) -> list[Any]:
    if type(holder) is types.FunctionType:  # Without its module's globals.
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, holder.__dict__]
    return gc.get_referents(holder)


def reachable(root: Any, contents: Callable[[Any], Iterable[Any]] = _contents) -> Iterator[Any]:
    """`root` and all that it holds at any depth, as far as that can hold anything itself."""
    waiting, seen = [root], {id(root): root}
    while waiting:
        holder = waiting.pop()
        yield holder
        if not issubclass(type(holder), (*_OPAQUE, jax.core.Tracer)):
            new = {id(item): item for item in filter(gc.is_tracked, contents(holder))}
            waiting += (item for key, item in new.items() if key not in seen)
            seen |= new


def with_named_globals(holder: Any) -> list[Any]:
    """For `reachable`: also the global variables that a function names, unless they are code."""
    if type(holder) is not types.FunctionType:
        return _contents(holder)
    named = map(holder.__globals__.get, holder.__code__.co_names)
    return [*_contents(holder), *(v for v in named if type(v) is not types.FunctionType)]


def holding(values: list[Any]) -> list[Any]:
    """The objects in which `values` can be replaced. It searches the whole heap, which is slow."""
    found, level = [], values
    while level:
        wanted = tuple(level)
        own = {id(values), id(level), id(wanted)}
        referrers = [holder for holder in gc.get_referrers(*wanted) if id(holder) not in own]
        level = [holder for holder in referrers if issubclass(type(holder), _FROZEN)]
        found += [holder for holder in referrers if not issubclass(type(holder), _FROZEN)]
        del referrers, wanted
    return found


class Replacement:
    """Puts new values in place of old ones, which it knows by their identity."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._pairs = {id(old): (old, new) for old, new in pairs}

    def apply(self, holders: Iterable[Any]) -> None:
        """Changes them in place, past their own setters, which have seen the values already."""
        for holder in holders:
            if issubclass(type(holder), (*_OPAQUE, *_FROZEN, jax.core.Tracer)):
                continue
            if any(self._renewed(item) is not item for item in _contents(holder)):
                self._edit(holder)

    def _renewed(self, value: Any) -> Any:
        if id(value) not in self._pairs and issubclass(type(value), _FROZEN):
            old = (value.__func__, value.__self__) if callable(value) else value
            items = [self._renewed(item) for item in old]
            new = value
            if any(a is not b for a, b in zip(items, old, strict=True)):
                is_method = type(value) is types.MethodType
                new = types.MethodType(*items) if is_method else tuple.__new__(type(value), items)
            self._pairs[id(value)] = value, new
        return self._pairs.get(id(value), (value, value))[1]

    def _edit(self, holder: Any) -> None:
        kind = type(holder)
        base: Any = next((b for b in (dict, list, collections.deque) if issubclass(kind, b)), None)
        if base:
            items = dict.items(holder) if base is dict else enumerate(base.__iter__(holder))
            for key, item in list(items):
                base.__setitem__(holder, key, self._renewed(item))
        if kind is types.CellType:
            holder.cell_contents = self._renewed(holder.cell_contents)
        elif kind is types.FunctionType:
            holder.__defaults__ = self._renewed(holder.__defaults__)
        elif issubclass(kind, functools.partial):
            parts = (self._renewed(holder.func), self._renewed(holder.args), holder.keywords)
            functools.partial.__setstate__(holder, (*parts, vars(holder)))  # type: ignore[attr-defined]
        for slot in (v for cls in kind.__mro__ for v in vars(cls).values()):
            with contextlib.suppress(AttributeError):  # It may be unset, or read-only.
                if type(slot) is types.MemberDescriptorType:
                    old = slot.__get__(holder)
                    if self._renewed(old) is not old:
                        slot.__set__(holder, self._renewed(old))
        with contextlib.suppress(AttributeError):
            self.apply([object.__getattribute__(holder, "__dict__")])
