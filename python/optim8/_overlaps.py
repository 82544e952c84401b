"""Weights with gaps are stepped through copies, so the library cannot see what they overlap."""

import torch

from ._geometry import Geometry, extent_of, is_wrapper


def _span(weight: torch.Tensor) -> range:
    """Of addresses."""
    return range(weight.data_ptr(), weight.data_ptr() + extent_of(weight) * weight.itemsize)


def _may_overlap_itself(weight: torch.Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(weight.stride(), weight.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False


def _refuse_shared_bytes(cluster: list[Geometry]) -> None:
    start = min(_span(each.weight).start for each in cluster)
    stop = max(_span(each.weight).stop for each in cluster)
    is_taken = torch.zeros(stop - start, dtype=torch.bool, device="cpu")
    taken = 0
    for each in cluster:
        weight, width = each.weight, each.weight.itemsize
        strides = (*(stride * width for stride in weight.stride()), 1)
        is_taken.as_strided((*weight.shape, width), strides, weight.data_ptr() - start).fill_(True)
        taken += weight.numel() * width
        if is_taken.count_nonzero() < taken:
            raise ValueError(f"{each.name} overlaps itself or part of another parameter")


def refuse_overlaps(weights: list[Geometry]) -> None:
    """They are on one device. Views may interleave, so those whose spans meet are marked byte by
    byte."""
    clusters: list[list[Geometry]] = []
    stop = 0
    with_memory = (each for each in weights if each.weight.numel() and not is_wrapper(each.weight))
    for each in sorted(with_memory, key=lambda each: each.weight.data_ptr()):
        span = _span(each.weight)
        if span.start >= stop:
            clusters.append([])
        clusters[-1].append(each)
        stop = max(stop, span.stop)
    for cluster in clusters:
        if len(cluster) > 1 or _may_overlap_itself(cluster[0].weight):
            _refuse_shared_bytes(cluster)
