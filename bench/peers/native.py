"""The contenders that are written in C: optim8's handle, and the C benchmark's bare loop."""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from console.command_line import ROOT
from optim8 import _library as lib

from .cases import LEARNING_RATE, MAX_GRAD_NORM, MOMENTUM, WEIGHT_DECAY, Variant
from .workload import Workload

ISA_AVX2 = 2


@functools.cache
def _bare_loop_library() -> ctypes.CDLL:
    """Compiled here, to go with whichever liboptim8.so the package has loaded."""
    ctypes.CDLL(lib.c._name, ctypes.RTLD_GLOBAL)
    names = ("step/bare_loop.c", "step/traffic.c", "support/fail.c")
    sources = [f"-I{ROOT / 'bench'}", *(ROOT / "bench" / name for name in names)]
    flags = ["-O3", "-fopenmp", "-fPIC", "-shared", f"-I{ROOT / 'include'}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bare_loop.so")
        subprocess.run([os.environ.get("CC", "cc"), *flags, *sources, "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    library.traffic_of.restype = c_void_p
    library.traffic_bytes.restype = c_size_t
    return library


def kernel_name(device: lib.Device) -> str:
    """Raises RuntimeError if this build or machine cannot run there."""
    name = c_char_p()
    lib.check(lib.c.o8_device_check(device, byref(name)))
    return (name.value or b"").decode()


class Handle:
    """An o8_optimizer over the workload, whose step is one foreign call."""

    def __init__(self, workload: Workload, variant: Variant) -> None:
        self._workload = workload
        self._device = workload.device
        options = lib.default_options(variant.rule)
        options.lr, options.weight_decay = LEARNING_RATE, WEIGHT_DECAY
        options.momentum = MOMENTUM if variant.rule == "sgd" else 0
        options.state_bits = 32 if variant.bits == 32 else 0
        options.codec = lib.CODECS.index(variant.codec)
        config = lib.default_config()
        config.device, stream = lib.device_and_stream(self._device)
        config.max_grad_norm = MAX_GRAD_NORM if variant.clips else 0
        self.kernels = kernel_name(config.device)

        self._handle, self._stream = c_void_p(), c_void_p(stream)
        lib.check(lib.c.o8_optimizer_create(byref(self._handle), byref(options), byref(config)))
        weakref.finalize(self, lib.c.o8_optimizer_destroy, self._handle)
        for param, grad in zip(workload.params, workload.grads, strict=True):
            row_length = math.prod(param.shape[1:]) if param.ndim > 1 else len(param)
            tensor = lib.Tensor(
                struct_size=ctypes.sizeof(lib.Tensor),
                weight=param.data_ptr(),
                grad=grad.data_ptr(),
                dtype=lib.DTYPES[param.dtype],
                grad_dtype=lib.DTYPES[grad.dtype],
                rows=param.numel() // row_length,
                row_length=row_length,
            )
            lib.check(lib.c.o8_optimizer_add_tensor(self._handle, c_size_t(0), byref(tensor), None))

        library = _bare_loop_library()
        self._traffic = c_void_p(library.traffic_of(self._handle))
        weakref.finalize(self, library.traffic_free, self._traffic)
        self.bytes_moved: int = library.traffic_bytes(self._traffic)

    def step(self) -> None:
        lib.check(lib.c.o8_optimizer_step(self._handle, self._stream))

    def floors(self) -> list[Callable[[], object]]:
        """Ways to move the step's bytes with no arithmetic. They change nothing."""
        if self._device.type == "cuda":
            # A copy moves each byte twice.
            source = torch.ones(self.bytes_moved // 2, dtype=torch.uint8, device=self._device)
            return [functools.partial(torch.empty_like(source).copy_, source)]
        forms = c_int.in_dll(_bare_loop_library(), "bare_loop_forms").value
        return [functools.partial(self._bare_loop, form) for form in range(forms)]

    def _bare_loop(self, form: int) -> None:
        _bare_loop_library().bare_loop(self._traffic, form, torch.get_num_threads())
