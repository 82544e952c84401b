"""The C library, through ctypes. The structs mirror <optim8/optim8.h>, and the library checks
their sizes."""

import ctypes
import functools
import sys
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from pathlib import Path

# Imported first, so that the library finds PyTorch's OpenMP runtime and does not start a second.
import torch

BLOCK_SIZE = 256
MAX_STATES = 3
RULES = (
    "adam",
    "adamw",
    "rmsprop",
    "sgd",
    "stable_adamw",
    "lion",
    "adagrad",
    "ademamix",
    "lamb",
    "lars",
)
CODECS = ("adaptive", "dynamic")
ROUNDINGS = ("stochastic", "nearest", "residual8", "residual16")
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}

AllReduce = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)


class Device(Structure):
    _fields_ = (("kind", c_int), ("index", c_int), ("threads", c_int), ("isa", c_int))


class Options(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rule", c_int),
        ("lr", c_double),
        ("lr_pointer", c_void_p),
        ("weight_decay", c_double),
        ("decoupled_weight_decay", c_bool),
        ("maximize", c_bool),
        ("beta1", c_double),
        ("beta2", c_double),
        ("eps", c_double),
        ("amsgrad", c_bool),
        ("alpha", c_double),
        ("centered", c_bool),
        ("momentum", c_double),
        ("dampening", c_double),
        ("nesterov", c_bool),
        ("clip_thresh", c_double),
        ("lr_decay", c_double),
        ("initial_accumulator", c_double),
        ("beta3", c_double),
        ("alpha_warmup", c_int64),
        ("beta3_warmup", c_int64),
        ("trust_coefficient", c_double),
        ("percentile_clipping", c_int),
        ("state_bits", c_int),
        ("min_8bit_size", c_int64),
        ("codec", c_int),
        ("rounding", c_int),
        ("negate_lr", c_bool),
    )


class Config(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device", Device),
        ("seed", c_uint64),
        ("max_grad_norm", c_double),
        ("skip_nonfinite", c_bool),
        ("zero_grad", c_bool),
        ("loss_scale", c_double),
        ("dynamic_loss_scale", c_bool),
        ("growth_factor", c_double),
        ("backoff_factor", c_double),
        ("growth_interval", c_int64),
        ("grad_scale_pointer", c_void_p),
        ("skip_pointer", c_void_p),
        ("all_reduce", AllReduce),
        ("all_reduce_context", c_void_p),
    )


class StepState(Structure):
    _fields_ = (
        ("grad_norm", c_double),
        ("skipped_steps", c_int64),
        ("nonfinite", c_uint64),
        ("finite_streak", c_int64),
        ("loss_scale", c_float),
        ("last_skipped", c_int32),
    )


class Tensor(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("weight", c_void_p),
        ("grad", c_void_p),
        ("master", c_void_p),
        ("dtype", c_int),
        ("grad_dtype", c_int),
        ("rows", c_int64),
        ("row_length", c_int64),
        ("state_bits", c_int),
        ("id", c_uint64),
        ("first_row", c_int64),
        ("global_rows", c_int64),
    )


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class State(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("bits", c_int),
        ("codec", c_int),
        ("rows", c_int64),
        ("row_length", c_int64),
        ("count", c_int),
        ("names", c_char_p * MAX_STATES),
        ("total_bytes", c_size_t),
        ("header", Buffer),
        ("values", Buffer * MAX_STATES),
        ("scales", Buffer),
        ("residual", Buffer),
        ("history", Buffer),
    )


class Param(Structure):
    _fields_ = (
        ("tensor", POINTER(Tensor)),
        ("options", POINTER(Options)),
        ("state", POINTER(State)),
    )


class Workspace(Structure):
    _fields_ = (("host", Buffer), ("device", Buffer))


class Quantized(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("codec", c_int),
        ("is_signed", c_bool),
        ("size", c_int64),
        ("codes", c_void_p),
        ("scales", c_void_p),
    )


Arrays = c_void_p * MAX_STATES


def _load() -> ctypes.CDLL:
    # An editable install spreads the package over two folders.
    for folder in sys.modules[__name__.rpartition(".")[0]].__path__:
        if (path := Path(folder, "liboptim8.so")).exists():
            return ctypes.CDLL(str(path))
    raise ImportError("optim8's library has not been built: install the package with pip")


c = _load()
c.o8_version.restype = c.o8_last_error.restype = c_char_p
c.o8_options_init.restype = c.o8_config_init.restype = None
c.o8_options_init.argtypes = (POINTER(Options), c_size_t, c_int)
c.o8_config_init.argtypes = (POINTER(Config), c_size_t)
c.o8_state_init.argtypes = (POINTER(State), c_size_t, POINTER(Tensor), POINTER(Options))
c.o8_workspace_describe.argtypes = (POINTER(Workspace), POINTER(Param), c_size_t)
c.o8_step.argtypes = (
    POINTER(Config),
    POINTER(Param),
    c_size_t,
    c_void_p,
    POINTER(Workspace),
    c_void_p,
)
c.o8_state_check.argtypes = (Device, POINTER(Param), c_void_p)
c.o8_step_state_check.argtypes = (POINTER(StepState),)
c.o8_state_to_f32.argtypes = (Device, POINTER(Param), Arrays, c_void_p)
c.o8_state_from_f32.argtypes = (Device, POINTER(Param), Arrays, c_int64, c_void_p)
c.o8_optimizer_create.argtypes = (POINTER(c_void_p), POINTER(Options), POINTER(Config))
c.o8_optimizer_step_state.argtypes = c.o8_optimizer_destroy.argtypes = (c_void_p,)
c.o8_optimizer_step_state.restype = POINTER(StepState)
c.o8_optimizer_destroy.restype = None
c.o8_quantize.argtypes = (Device, c_void_p, c_int, POINTER(Quantized), c_void_p, c_void_p)
c.o8_dequantize.argtypes = (Device, POINTER(Quantized), c_void_p, c_int, c_void_p)

_ERRORS: dict[int, type[Exception]] = {1: ValueError, 2: MemoryError}


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, RuntimeError)(c.o8_last_error().decode(errors="replace"))


def default_options(rule: str) -> Options:
    options = Options()
    c.o8_options_init(options, ctypes.sizeof(options), RULES.index(rule))
    return options


def default_config() -> Config:
    config = Config()
    c.o8_config_init(config, ctypes.sizeof(config))
    return config


@functools.cache
def first_dynamic_scale() -> float:
    """The one that stands in for a loss_scale of 0. Only a handle tells it before a step."""
    config, handle = default_config(), c_void_p()
    config.dynamic_loss_scale = True
    check(c.o8_optimizer_create(handle, default_options("sgd"), config))
    scale: float = c.o8_optimizer_step_state(handle).contents.loss_scale
    c.o8_optimizer_destroy(handle)
    return scale


def describe_state(tensor: Tensor, options: Options) -> State:
    state = State()
    check(c.o8_state_init(state, ctypes.sizeof(state), tensor, options))
    return state


def names_in(state: State) -> list[str]:
    return [name.decode() for name in state.names[: state.count]]


def make_param(tensor: Tensor, options: Options, state: State) -> Param:
    return Param(ctypes.pointer(tensor), ctypes.pointer(options), ctypes.pointer(state))


def device_and_stream(device: torch.device) -> tuple[Device, int | None]:
    if device.type == "cpu":
        return Device(threads=torch.get_num_threads()), None
    return Device(kind=1, index=device.index), torch.cuda.current_stream(device).cuda_stream
