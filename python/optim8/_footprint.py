"""What has to stay the same about tensors for their bindings to hold.

Looking at it in Python would cost more than stepping a small tensor, so native/footprint.c does.
"""

import ctypes
import weakref
from itertools import repeat

import torch

from . import _library as lib
from . import _native
from ._entries import HEADER, ParamState
from ._geometry import is_wrapper, local
from ._native import Slot

Tensors = list[torch.Tensor]

_LOCAL_PART = "_local_tensor"
_WORD = 8


def _address_of(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Footprint:
    """Of some parameters: each tensor's dtype, device, shape and strides, the state's addresses and
    number of entries, and the placements of gradients that are DTensors."""

    def __init__(self, slots: bytes, known: bytes, owner: object, placements: list[object]) -> None:
        self._slots, self._known, self._found = bytearray(slots), known, bytearray(len(known))
        self._owner = owner  # of the Python objects that the slots point at
        self._placements = placements
        self._any_spread = any(placements)
        self._record = _native.Footprint(
            dlpack=_native.DLPACK,
            untyped_storage="untyped_storage",
            nbytes="nbytes",
            storage_offset="storage_offset",
            none=None,
            slots=_address_of(self._slots),
            slot_count=len(slots) // ctypes.sizeof(Slot),
            words=_address_of(self._found),
            word_count=len(known) // _WORD,
        )

    @staticmethod
    def of_one(
        weight: torch.Tensor, grad: torch.Tensor, state: ParamState, keys: tuple[str, ...]
    ) -> "Footprint":
        tensors = [weight, grad, *map(state.__getitem__, keys)]
        slots = (Slot * len(tensors))(Slot(), Slot(), *map(Slot, keys))
        for slot, slot_key, tensor in zip(slots, (None, None, *keys), tensors, strict=True):
            if (part := local(tensor)) is not tensor:
                slot.unwrap = _LOCAL_PART
            slot.is_wrapper = is_wrapper(part)
            slot.object, slot.impl = id(part), part._cdata
            slot.address, storage = part.data_ptr(), part.untyped_storage()
            if slot_key not in HEADER[1:]:  # they lie behind step
                slot.storage_ref, slot.storage_bytes = weakref.ref(storage), storage.nbytes()
            slot.storage_object, slot.storage = id(storage), storage._cdata
        layouts = sum(2 + 2 * local(each).dim() for each in tensors)
        blank = bytes(_WORD * (layouts + 1 + len(keys)))  # with the state's size and addresses
        footprint = Footprint(bytes(slots), blank, slots, [getattr(grad, "placements", None)])
        _native.read_footprint(footprint._record, [weight], [grad], [state], lib.Tensor())
        footprint._known = bytes(footprint._found)
        return footprint

    @staticmethod
    def joined(parts: list["Footprint"]) -> "Footprint":
        return Footprint(
            b"".join([part._slots for part in parts]),
            b"".join([part._known for part in parts]),
            [part._owner for part in parts],
            [part._placements[0] for part in parts],
        )

    @property
    def weight_moved(self) -> bool:
        """Whether the latest match found one elsewhere than where it was bound."""
        return bool(self._record.weight_moved)

    def match(
        self,
        weights: Tensors,
        grads: Tensors,
        states: list[ParamState],
        tensors: "lib.Tensor | ctypes.Array[lib.Tensor]",
    ) -> bool:
        """Points `tensors` at the weights and gradients, which may move from step to step. False if
        anything else has changed, or a storage has shrunk."""
        if self._any_spread:
            placements = map(getattr, grads, repeat("placements"), repeat(None))
            if list(placements) != self._placements:
                return False
        try:
            is_read = _native.read_footprint(self._record, weights, grads, states, tensors)
        except (AttributeError, KeyError, TypeError, RuntimeError):
            return False  # binding anew will say what is wrong
        return is_read and self._found == self._known
