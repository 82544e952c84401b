"""What has to stay the same about tensors for their bindings to hold.

Looking at it is most of what a tensor costs in Python. So it is taken a property at a time, for all
tensors at once: the loops then run in C, and each goes over little memory.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, repeat
from operator import attrgetter, eq, itemgetter, mul, ne
from typing import NamedTuple

import torch

from ._state import HEADER, ParamState

_address = torch.Tensor.data_ptr
_offset = torch.Tensor.storage_offset
_size = attrgetter("nbytes")
_itemsize = attrgetter("itemsize")
_header = itemgetter(*HEADER)
_FORM = (attrgetter("shape"), torch.Tensor.stride, attrgetter("dtype"), torch.Tensor.get_device)


class Tensors(NamedTuple):
    weights: list[torch.Tensor]
    grads: list[torch.Tensor]
    states: list[ParamState]


class Addresses(NamedTuple):
    """Of weights and gradients, which may move from step to step."""

    weights: list[int]
    grads: list[int]


def _local_parts(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def _have_memory(tensors: list[torch.Tensor], addresses: list[int]) -> Iterable[bool]:
    """Once its storage is freed, a tensor's address is its bare offset, which is under 1 TB."""
    if min(addresses, default=0) >= 1 << 40:
        return repeat(True, len(tensors))
    return map(ne, addresses, map(mul, map(_offset, tensors), map(_itemsize, tensors)))


@functools.lru_cache(maxsize=4096, typed=True)
def _shared(value: Hashable) -> Hashable:
    """One object for equal values, which then stays in the processor's cache."""
    return value


class Footprint:
    def __init__(self, array_keys: list[tuple[str, ...]], any_spread: bool) -> None:
        self._array_keys = array_keys
        self._any_spread = any_spread
        self._columns: list[list[Hashable]] = []

    @staticmethod
    def of_one(tensors: Tensors, array_keys: tuple[str, ...], is_spread: bool) -> "Footprint":
        footprint = Footprint([array_keys], is_spread)
        columns = footprint._look_at(tensors, Addresses([], []))
        footprint._columns = [list(map(_shared, column)) for column in columns]
        return footprint

    @staticmethod
    def joined(parts: list["Footprint"]) -> "Footprint":
        footprint = Footprint(
            [keys for part in parts for keys in part._array_keys],
            any(part._any_spread for part in parts),
        )
        columns = zip(*[part._columns for part in parts], strict=True)
        footprint._columns = [list(chain.from_iterable(column)) for column in columns]
        return footprint

    def _look_at(self, tensors: Tensors, found: Addresses) -> Iterator[Iterable[Hashable]]:
        weights, grads, states = tensors
        pairs = zip(states, self._array_keys, strict=True)
        arrays = [state[key] for state, keys in pairs for key in keys]
        if self._any_spread:
            yield map(getattr, grads, repeat("placements"), repeat(None))
            weights, grads, arrays = map(_local_parts, (weights, grads, arrays))
        else:
            yield repeat(None, len(grads))
        for each, addresses in zip((weights, grads), found, strict=True):
            for property_of in _FORM:
                yield map(property_of, each)
            addresses += map(_address, each)
            yield _have_memory(each, addresses)
        yield map(len, states)
        yield map(_address, arrays)
        yield map(_size, arrays)  # a smaller tensor may have been given the same address
        yield map(_address, chain.from_iterable(map(_header, states)))

    def match(self, tensors: Tensors) -> Addresses | None:
        """None if anything but those addresses has changed."""
        found = Addresses([], [])
        try:
            for now, known in zip(self._look_at(tensors, found), self._columns, strict=True):
                if not all(map(eq, now, known)):
                    return None
        except (KeyError, TypeError, RuntimeError):  # binding anew will say what is wrong
            return None
        return found
