"""What has to stay the same about tensors for their bindings to hold.

Looking at it is most of what a tensor costs in Python. So it is taken a property at a time, for all
tensors at once: the loops then run in C, and each goes over little memory.
"""

import functools
from collections.abc import Hashable, Iterable
from itertools import chain, compress, repeat
from operator import attrgetter, eq, itemgetter, mul

import torch

from ._geometry import local
from ._state import HEADER, ParamState

_flat = chain.from_iterable
_address = torch.Tensor.data_ptr
_offset = torch.Tensor.storage_offset
_size = attrgetter("nbytes")
_itemsize = attrgetter("itemsize")
_header = itemgetter(*HEADER)
_shape = attrgetter("shape")
_dtype = attrgetter("dtype")
_stride = torch.Tensor.stride
_device = torch.Tensor.get_device

Tensors = list[torch.Tensor]
Column = tuple[Hashable, ...]


def _local_parts(tensors: Tensors) -> Tensors:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def _any_freed(tensors: Tensors, addresses: list[int]) -> bool:
    """Once its storage is freed, a tensor's address is its bare offset, which is under 1 TB."""
    if min(addresses) >= 1 << 40:
        return False
    offsets = map(mul, map(_offset, tensors), map(_itemsize, tensors))
    return any(map(torch.Tensor.numel, compress(tensors, map(eq, addresses, offsets))))


@functools.lru_cache(maxsize=4096)
def _shared(column: Column) -> Column:
    """One object for equal columns, which then stays in the processor's cache."""
    return column


class Footprint:
    def __init__(self, array_keys: list[tuple[str, ...]], any_spread: bool) -> None:
        self._array_keys = array_keys
        self._any_spread = any_spread
        self._columns: list[Column] = []  # of one tensor, to be joined with others'
        self._known: list[Hashable] = []  # the columns of all tensors, end to end

    @staticmethod
    def of_one(
        weight: torch.Tensor, grad: torch.Tensor, state: ParamState, array_keys: tuple[str, ...]
    ) -> "Footprint":
        is_spread = any(local(each) is not each for each in (weight, grad, *state.values()))
        footprint = Footprint([array_keys], is_spread)
        _, columns = footprint._look_at([weight], [grad], [state])
        footprint._columns = [_shared(tuple(column)) for column in columns]
        footprint._known = list(_flat(footprint._columns))
        return footprint

    @staticmethod
    def joined(parts: list["Footprint"]) -> "Footprint":
        footprint = Footprint(
            [keys for part in parts for keys in part._array_keys],
            any(part._any_spread for part in parts),
        )
        footprint._known = list(_flat(_flat(zip(*[part._columns for part in parts], strict=True))))
        return footprint

    def _look_at(
        self, weights: Tensors, grads: Tensors, states: list[ParamState]
    ) -> tuple[Tensors, list[Iterable[Hashable]]]:
        """This rank's weights followed by its gradients, and a column for each property."""
        pairs = zip(states, self._array_keys, strict=True)
        arrays = [state[key] for state, keys in pairs for key in keys]
        placements: Iterable[Hashable] = repeat(None, len(grads))
        if self._any_spread:
            placements = map(getattr, grads, repeat("placements"), repeat(None))
            weights, grads, arrays = map(_local_parts, (weights, grads, arrays))
        return weights + grads, [
            *(map(_shape, weights), map(_stride, weights)),
            *(map(_dtype, weights), map(_device, weights)),
            *(map(_shape, grads), map(_stride, grads)),
            *(map(_dtype, grads), map(_device, grads)),
            placements,
            map(len, states),
            map(_address, arrays),
            map(_size, arrays),  # a smaller tensor may have been given the same address
            map(_address, _flat(map(_header, states))),
        ]

    def match(self, weights: Tensors, grads: Tensors, states: list[ParamState]) -> list[int] | None:
        """The addresses of the weights and then of the gradients, which may move from step to step.
        None if anything else has changed."""
        try:
            tensors, columns = self._look_at(weights, grads, states)
            if not all(map(eq, _flat(columns), self._known)):
                return None
            addresses = list(map(_address, tensors))
        except (KeyError, TypeError, RuntimeError):  # binding anew will say what is wrong
            return None
        return None if _any_freed(tensors, addresses) else addresses
