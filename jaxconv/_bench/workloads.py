"""Reads and filters lists of rows."""

import dataclasses
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from jaxconv._bench.rows import NORMS, Row
from jaxconv._stages.activations import ACTIVATIONS

_FAMILIES = (*NORMS, "depthwise", "grouped", "dense", "transposed", "per_example")
_WINDOW = ("kernel", "stride", "dilation")
_OF_CONVS = (*_WINDOW, "padding", "transposed", "per_example", "bias")
_CPU_INPUT_BYTES = {**dict.fromkeys(NORMS, 22_000_000), "depthwise": 10_000_000}

Rule = tuple[str, Callable[[Any], bool]]  # what a value must be, and the test of that


def _one_of(*choices: Any) -> Rule:
    names = ", ".join(map(json.dumps, choices))
    return f"one of {names}", lambda v: any(type(v) is type(c) and v == c for c in choices)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


_COUNT: Rule = "a positive integer", _is_count
_COUNTS: Rule = (
    "a list of positive integers",
    lambda value: isinstance(value, list) and all(map(_is_count, value)),
)
_RULES: dict[str, Rule] = {
    "name": ("some text", lambda value: isinstance(value, str) and bool(value.strip())),
    "family": _one_of(*_FAMILIES),
    "dtype": _one_of("bfloat16", "float16", "float32", "float64"),
    "channels": _one_of("first", "last"),
    "activation": _one_of(None, *ACTIVATIONS),
    "padding": _one_of("SAME", "SAME_LOWER", "VALID", "CAUSAL"),
    "grads": _one_of("xw", "wx", "w", ""),
    **dict.fromkeys(("transposed", "per_example", "bias", "far_apart"), _one_of(True, False)),
    **dict.fromkeys(("batch", "groups", "copies_allowed"), _COUNT),
    **dict.fromkeys(("features", "features_in", "features_out"), _COUNT),
    **dict.fromkeys(("spatial", *_WINDOW), _COUNTS),
}


def _row(entry: Any) -> Row:
    if not isinstance(entry, dict):
        raise ValueError(f"must be an object, got {json.dumps(entry)}")
    for field, value in entry.items():
        if field not in _RULES:
            raise ValueError(f'unknown field "{field}"; there are {", ".join(_RULES)}')
        expected, holds = _RULES[field]
        if not holds(value):
            raise ValueError(f'"{field}" must be {expected}, got {json.dumps(value)}')
    fields: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in entry.items()}
    if features := fields.pop("features", None):
        for side in ("features_in", "features_out"):
            if fields.setdefault(side, features) != features:
                raise ValueError(f'"features" is {features}, but "{side}" is {fields[side]}')
    needed = [f.name for f in dataclasses.fields(Row) if f.default is dataclasses.MISSING]
    needed += ["groups"] * (fields.get("family") not in NORMS[1:])
    for field in (*needed, *_WINDOW * (fields.get("family") not in NORMS)):
        if field not in fields:
            raise ValueError(f'"{field}" is missing')
    row = Row(**fields)
    _check_together(row)
    return row


def _check_together(row: Row) -> None:
    if row.features_in % row.groups or row.features_out % row.groups:
        features = f"{row.features_in} and {row.features_out} features"
        raise ValueError(f'"groups" must divide the {features}, got {row.groups}')
    if row.far_apart and row.dtype != "float32":
        raise ValueError(f'"far_apart" needs the "dtype" "float32", got "{row.dtype}"')
    if row.is_norm:
        if row.features_in != row.features_out:
            raise ValueError(f'"features_out" must be {row.features_in}, got {row.features_out}')
        if row.family != "group_norm" and row.groups != 1:
            raise ValueError(f'a {row.family} has no "groups", got {row.groups}')
        if row.family in ("layer_norm", "rms_norm") and row.channels != "last":
            raise ValueError(f'"channels" must be "last" for a {row.family}, got "{row.channels}"')
        for field in _OF_CONVS:
            if field != "per_example" and getattr(row, field) != getattr(Row, field):
                raise ValueError(f'a norm has no "{field}"')
        return
    if not 1 <= len(row.spatial) <= 3:
        raise ValueError(f'"spatial" must have 1 to 3 sizes, got {list(row.spatial)}')
    for field in _WINDOW:
        if len(sizes := list(getattr(row, field))) != len(row.spatial):
            raise ValueError(f'"{field}" must have {len(row.spatial)} sizes, got {sizes}')
    for field in ("transposed", "per_example"):
        if row.family == field and not getattr(row, field):
            raise ValueError(f'"{field}" must be true in the family of that name')
    if row.transposed and row.groups != 1:
        raise ValueError(f'"groups" must be 1 if it is transposed, got {row.groups}')
    if row.transposed and row.padding not in ("SAME", "VALID"):
        raise ValueError(f'"padding" must be "SAME" or "VALID" if transposed, got "{row.padding}"')
    if min(row.out_spatial) < 1:
        raise ValueError(f'"kernel" spans {row.windows}, but the input only {list(row.spatial)}')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for field, value in pairs:
        if value is not fields[field] and value != fields[field]:
            raise ValueError(f'"{field}" is given twice in the row {fields.get("name")!r}')
    return fields


def _number(text: str) -> int | float:
    """Tables that pass through pandas or a spreadsheet write 64 as 64.0."""
    return int(value) if (value := float(text)).is_integer() else value


def load(path: pathlib.Path | None = None) -> list[Row]:
    path = path or pathlib.Path(__file__).with_name("workloads.json")
    try:
        entries = json.loads(
            path.read_bytes(), object_pairs_hook=_without_repeats, parse_float=_number
        )
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(entries, list) or not entries:
        found = "an object; put [ ] around it" if isinstance(entries, dict) else json.dumps(entries)
        raise ValueError(f"{path} must hold a list of one or more rows, got {found}")
    rows: dict[str, Row] = {}
    for number, entry in enumerate(entries, 1):
        try:
            row = _row(entry)
            if row.name in rows:
                raise ValueError(f'"name" is also that of row {list(rows).index(row.name) + 1}')
        except ValueError as error:
            name = f" ({entry['name']})" if isinstance(entry, dict) and entry.get("name") else ""
            raise ValueError(f"{path}, row {number}{name}: {error}") from None
        rows[row.name] = row
    return list(rows.values())


def for_cpu(rows: list[Row]) -> list[Row]:
    """The rows that jaxconv has CPU kernels for, in float32 and at a smaller batch."""

    def smaller(row: Row) -> Row:
        row = dataclasses.replace(row, dtype="float32")
        samples = _CPU_INPUT_BYTES[row.family] * row.batch // row.bytes_of(row.x_shape)
        return dataclasses.replace(
            row, batch=min(max(samples, 1), row.batch), copies_allowed=2 if samples else 1
        )

    return [smaller(row) for row in rows if row.family in _CPU_INPUT_BYTES]


def matching(rows: list[Row], patterns: Sequence[str]) -> list[Row]:
    """The rows whose name contains a pattern, or whose family is one. No pattern matches all."""

    def matches(row: Row, pattern: str) -> bool:
        return pattern in row.name or pattern == row.family

    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            raise ValueError(
                f"no row matches {pattern!r}; there are {', '.join(row.name for row in rows)}"
            )
    return [row for row in rows if not patterns or any(matches(row, p) for p in patterns)]
