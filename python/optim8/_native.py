"""The package's own C, which is linked into its library. The structs mirror native/footprint.c."""

import ctypes
from ctypes import POINTER, PYFUNCTYPE, c_bool, c_char_p, c_size_t, c_ssize_t, c_void_p, py_object

import torch

from . import _library as lib


class Slot(ctypes.Structure):
    _fields_ = (
        ("key", py_object),
        ("unwrap", py_object),
        ("is_wrapper", c_bool),
        ("address", c_void_p),
        ("storage_ref", py_object),
        ("storage_bytes", c_ssize_t),
        ("object", c_void_p),
        ("impl", c_void_p),
        ("storage_object", c_void_p),
        ("storage", c_void_p),
    )


class Footprint(ctypes.Structure):
    _fields_ = (
        ("dlpack", c_void_p),
        ("untyped_storage", py_object),
        ("nbytes", py_object),
        ("storage_offset", py_object),
        ("none", py_object),
        ("slots", c_void_p),
        ("slot_count", c_size_t),
        ("words", c_void_p),
        ("word_count", c_size_t),
        ("weight_moved", c_bool),
    )


def _exchange_api() -> int:
    """PyTorch's table of C functions for DLPack."""
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise ImportError(f"optim8 needs PyTorch 2.10 or later, and this is {torch.__version__}")
    unpack = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    address: int = unpack(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    if (major := ctypes.c_uint32.from_address(address).value) != 1:
        raise ImportError(f"this PyTorch has DLPack {major}, and optim8 knows only DLPack 1")
    return address


DLPACK = _exchange_api()

# A function of this kind keeps the GIL, and raises the exception that it leaves set.
read_footprint = PYFUNCTYPE(
    c_bool, POINTER(Footprint), py_object, py_object, py_object, POINTER(lib.Tensor)
)(("o8_python_read_footprint", lib.c))
