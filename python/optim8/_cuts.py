"""Which elements of a tensor a shard holds. This is arithmetic alone, and needs no other rank."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Cut(NamedTuple):
    """Splits a dimension into `groups`, and each of those into `chunks` as torch.chunk does.
    `kept` numbers the chunk that is held of each. Only a strided shard has several groups."""

    dim: int
    groups: int
    chunks: int
    kept: int


Cuts = tuple[Cut, ...]  # applied in turn
Runs = list[range]  # the indices held along one dimension, in the shard's order
Box = tuple[slice, ...]


def in_order_made(cuts: Cuts) -> Cuts:
    """A strided cut says that FSDP came after the later cuts that take its groups apart. In the
    mesh's order, those would move the boundary between uneven groups. Shards with gaps stay."""
    made: list[Cut] = []
    for cut in reversed(cuts):
        shards = (each.chunks if each.dim == cut.dim else 1 for each in made)
        groups = list(itertools.accumulate(shards, operator.mul, initial=1))
        if cut.groups not in groups:
            return cuts
        made.insert(groups.index(cut.groups), cut._replace(groups=1))
    return tuple(made)


def _chunk(indices: range, count: int, index: int) -> range:
    size = math.ceil(len(indices) / count)
    return indices[size * index : size * (index + 1)]


def _starts(runs: Runs) -> Iterator[tuple[int, range]]:
    """Each run, after the place in the shard where it starts."""
    return zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False)


def runs_of(shape: Sequence[int], cuts: Cuts) -> list[Runs]:
    held = [[range(size)] for size in shape]
    for dim, groups, count, index in cuts:
        places = range(sum(map(len, held[dim])))
        kept = (_chunk(_chunk(places, groups, group), count, index) for group in range(groups))
        parts = (
            run[max(chunk.start - start, 0) : max(chunk.stop - start, 0)]
            for chunk in kept
            for start, run in _starts(held[dim])
        )
        held[dim] = list(filter(None, parts))
    return held


def shape_of(shape: Sequence[int], cuts: Cuts) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in runs_of(shape, cuts))


def grid_of(dims: int, cuts: Cuts) -> tuple[int, ...]:
    """The number of shards along each dimension."""
    return tuple(math.prod(cut.chunks for cut in cuts if cut.dim == dim) for dim in range(dims))


def largest(cuts: Cuts) -> Cuts:
    return tuple(cut._replace(kept=0) for cut in cuts)


def _common_slices(ours: Runs, theirs: Runs) -> Iterator[tuple[slice, slice]]:
    for (here, one), (there, other) in itertools.product(_starts(ours), _starts(theirs)):
        first, end = max(one.start, other.start), min(one.stop, other.stop)
        if first < end:
            shifts = here - one.start, there - other.start
            yield (
                slice(first + shifts[0], end + shifts[0]),
                slice(first + shifts[1], end + shifts[1]),
            )


def overlaps(shape: Sequence[int], ours: Cuts, theirs: Cuts) -> list[tuple[Box, Box]]:
    """What two shards of a tensor both hold, as boxes in the one and in the other."""
    by_dim = map(_common_slices, runs_of(shape, ours), runs_of(shape, theirs))
    return [
        (tuple(here for here, _ in pairs), tuple(there for _, there in pairs))
        for pairs in itertools.product(*by_dim)
    ]


def label_of(cuts: Cuts) -> list[int]:
    return [len(cuts), *itertools.chain.from_iterable(cuts)]


def read_label(words: list[int], shape: Sequence[int]) -> Cuts | None:
    """From the start of `words`. None if they are no label for that shape."""
    width = len(Cut._fields)
    if not (words and 0 < words[0] * width < len(words)):
        return None
    cuts = tuple(Cut(*words[1 + width * i :][:width]) for i in range(words[0]))
    is_sound = all(
        0 <= cut.dim < len(shape) and 0 < cut.groups <= 2**16 and 0 <= cut.kept < cut.chunks
        for cut in cuts
    )
    return cuts if is_sound else None
