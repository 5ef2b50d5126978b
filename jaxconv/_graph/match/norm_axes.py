"""Gives each axis of a found norm its part in the op: batch, positions or channels."""

import math
from typing import NamedTuple

from jaxconv._graph.match import strides
from jaxconv._graph.match.norms import Norm
from jaxconv._norm.problem import Kind


class Axes(NamedTuple):
    """Of the norm's result. The kept part of the channels, which is the groups, comes first."""

    batch: list[int]
    positions: list[int]
    channels: list[int]
    groups: int
    kind: Kind


def _channels(norm: Norm) -> list[int]:
    """Parameters tell, since they cannot vary along positions. If not, the cheapest choice."""
    kept, reduced, varied = norm.kept_axes, norm.reduced_axes, norm.parameter_axes
    if axes := sorted((kept | varied) & reduced):
        before = axes[0] - 1
        return [before] * (before > 0 and axes[0] not in kept and before in kept & varied) + axes
    inner = (kept & varied) - {0} or {axis for axis in kept if axis > min(reduced)}
    return [max(inner or kept | reduced)]


def as_of_a_kernel(norm: Norm) -> Axes | None:
    """Standardised weights are a batch norm in any layout, whose channels are the outputs."""
    kept, reduced = norm.kept_axes, norm.reduced_axes
    if len(kept) != 1 or kept & reduced or not reduced or not norm.deviation.is_centred:
        return None
    (outputs,) = kept
    axes = Axes([], sorted(reduced), [outputs], norm.result.aval.shape[outputs], "batch norm")
    return axes if norm.parameter_axes <= kept else None


def axes_of(norm: Norm) -> Axes | None:
    """None if the op cannot express the norm's groups."""
    if not norm.reduced_axes:
        return None
    channels, shape = _channels(norm), norm.result.aval.shape
    others = [axis for axis in range(len(shape)) if axis not in channels]
    positions = [axis for axis in others if axis in norm.reduced_axes]
    # An axis of size 1 is dropped, unless it is likely to be a batch of one.
    batch = [axis for axis in others if axis in norm.kept_axes or (axis == 0 and shape[0] == 1)]
    is_kept = [bool(run.stride) for run in strides.joined(norm.statistics[i] for i in channels)]
    if is_kept != sorted(is_kept, reverse=True):
        return None
    groups = math.prod(run.size for i in channels for run in norm.statistics[i] if run.stride)
    kind: Kind = "group norm"
    if not norm.deviation.is_centred:
        kind = "RMS norm"
    elif groups == 1 and not positions:
        kind = "layer norm"
    elif not batch and not norm.reduced_axes & set(channels):
        kind = "batch norm"
    return Axes(batch, positions, channels, groups, kind)
