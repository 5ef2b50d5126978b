"""Reads the kernels that a compiled program launches, from its text."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.S | re.M)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.M)
_TELLING = {"concatenate", "copy", "dot", "gather", "pad", "reduce", "scatter", "transpose"}
_TELLING |= {"dynamic-slice", "dynamic-update-slice", "reduce-window"}


class Instruction(NamedTuple):
    size: int  # in bytes
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, name):
        found = re.search(rf'\b{name}=[%"]([^",\s]+)', self.attributes)
        return found[1] if found else ""


class Launch(NamedTuple):
    kind: str  # a custom call's target, or what a kernel of XLA's does besides arithmetic
    source: str  # in JAX's name stack
    moved: int  # bytes, if it is one of XLA's own kernels


def _size(types):
    def of_array(dtype, shape):
        bits = re.search(r"\d+|$", dtype)[0] or 8
        return math.prod(map(int, re.findall(r"\d+", shape))) * int(bits) // 8

    return sum(of_array(*array) for array in re.findall(r"(\w+)\[([\d,]*)\]", types))


def _read_of(name, body):
    """The bytes of a value that a fusion reads. It updates an array in place."""

    def by(user, instruction):
        if instruction.opcode == "dynamic-update-slice" and instruction.operands[0] == name:
            return 0
        if instruction.opcode == "bitcast" and user != next(reversed(body)):
            return _read_of(user, body)
        return (instruction if instruction.opcode.endswith("slice") else body[name]).size

    return min(sum(by(*item) for item in body.items() if name in item[1].operands), body[name].size)


def _moved_by(body):
    updates = (i for i in body.values() if i.opcode == "dynamic-update-slice")
    written = body[next(reversed(body))].size - sum(
        i.size - body[i.operands[1]].size for i in updates
    )
    return written + sum(
        _read_of(name, body) for name, i in body.items() if i.opcode == "parameter"
    )


def launches(compiled):
    """In order, with each trip of a loop whose length is known."""
    found = _COMPUTATION.findall(compiled.as_text())
    computations = {
        title: {
            name: Instruction(_size(types), opcode, re.findall(r"%([\w.-]+)", operands), rest)
            for name, types, opcode, operands, rest in _INSTRUCTION.findall(text)
        }
        for _, title, text in found
    }

    def within(title):
        for one in computations[title].values():
            source = one.attribute("op_name")
            if one.opcode == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', one.attributes)
                yield from list(within(one.attribute("body"))) * (int(trips[1]) if trips else 1)
            elif one.opcode == "call":
                yield from within(one.attribute("to_apply"))
            elif one.opcode == "custom-call":
                yield Launch(one.attribute("custom_call_target"), source, 0)
            elif one.opcode == "copy":
                yield Launch("copy", source, 2 * one.size)
            elif one.opcode in ("fusion", "fusion-start"):
                body = computations[one.attribute("calls")]
                opcodes = {inner.opcode for inner in body.values()}
                if "custom-call" in opcodes:  # It gets views of larger buffers.
                    yield from within(one.attribute("calls"))
                else:
                    kind = ", ".join(sorted(opcodes & _TELLING)) or "arithmetic"
                    yield Launch(kind, source, _moved_by(body))

    return list(within(next(title for is_entry, title, _ in found if is_entry)))
