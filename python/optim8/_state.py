"""A parameter's state as the library wants it: ordinary tensors, which it works on in place."""

import dataclasses
import sys

import torch

from . import _library as lib
from ._entries import (
    CODES,
    DESCRIPTION,
    HEADER,
    ParamState,
    as_pairs,
    as_words,
    coded_names,
    description,
    has_header,
    is_description_zeroed,
    new_header,
    read_description,
    read_header,
    remember_description,
    restore_description,
    split,
)
from ._format_1 import upgraded
from ._geometry import Geometry, as_dtensor, check_memory, local
from ._variants import ARRAY_NAMES, check_arrays, options_for

Moments = dict[str, torch.Tensor]  # local, by the library's names for them

_ARRAY_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.float64}
_RESIDUAL_DTYPES = {1: torch.int8, 2: torch.int16}
_MOMENTUM = "momentum_buffer"


@dataclasses.dataclass(frozen=True)
class _Buffer:
    target: lib.Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]  # over all ranks

    @property
    def is_paired(self) -> bool:
        return self.dtype == torch.int16


class Layout:
    """The state that the library wants for one parameter under some options."""

    def __init__(self, geometry: Geometry, options: lib.Options) -> None:
        self.geometry = geometry
        self.options = options
        self.tensor = geometry.describe()
        self.state = state = lib.describe_state(self.tensor, options)
        self.names = lib.names_in(state)
        self.has_codes = state.bits == 8 and state.count > 0
        self.header_keys = HEADER if self.has_codes else HEADER[:1]

        # An empty shard's sizes say nothing, so they are taken from the whole.
        whole = lib.describe_state(geometry.describe(whole=True), options)
        shape, size = tuple(geometry.param.shape), geometry.param.numel()
        suffix = CODES if self.has_codes else ""
        self.buffers = {  # each step looks these keys up, which is quickest if they are interned
            sys.intern(name + suffix): _Buffer(
                state.values[i], _ARRAY_DTYPES[whole.values[i].bytes // size], shape
            )
            for i, name in enumerate(self.names)
        }
        if whole.residual.bytes:
            self.buffers["residual"] = _Buffer(
                state.residual, _RESIDUAL_DTYPES[whole.residual.bytes // size], shape
            )
        if whole.scales.bytes:
            self.buffers["scales"] = _Buffer(
                state.scales, torch.int32, (whole.rows, whole.scales.bytes // 4 // whole.rows)
            )
        if whole.history.bytes:
            self.buffers["history"] = _Buffer(
                state.history, torch.int64, (whole.history.bytes // 8,)
            )

    def fits(self, own: ParamState) -> bool:
        keys = {*self.buffers, *self.header_keys, *(DESCRIPTION if self.has_codes else ())}
        geometry = self.geometry
        return (
            own.keys() == keys
            and all(
                getattr(own[key], "dtype", None) == (torch.uint8 if each.is_paired else each.dtype)
                for key, each in self.buffers.items()
            )
            and (
                not self.has_codes
                or read_description(own, len(geometry.order), geometry.name)
                == (self.state.codec, geometry.order)
            )
        )

    def _header(self, numbers: list[int]) -> ParamState:
        header = new_header(numbers, self.geometry.weight.device)
        return {key: header[key] for key in self.header_keys}

    def _entry(self, part: torch.Tensor, buffer: _Buffer) -> torch.Tensor:
        whole = self.geometry.spread(part, buffer.shape)
        return as_pairs(whole) if buffer.is_paired else whole

    def fresh(self, step: int = 0, nonfinite: int = 0) -> ParamState:
        state, device = self._header([step, nonfinite, 0]), self.geometry.weight.device
        if self.has_codes:
            state |= description(self.state.codec, self.geometry.order)
        for key, buffer in self.buffers.items():
            if key == "history":
                state[key] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=device)
            elif key == "scales":
                part = torch.zeros(
                    self.state.rows, buffer.shape[1], dtype=buffer.dtype, device=device
                )
                state[key] = self.geometry.spread(part, buffer.shape)
            else:
                state[key] = self._entry(self.geometry.zeros(buffer.dtype), buffer)
        return state

    def attach(self, state: ParamState) -> None:
        """Points the library at a state that fits. Moves what is elsewhere or out of order."""
        device = self.geometry.weight.device
        for key, buffer in self.buffers.items():
            shape = (*buffer.shape, 2) if buffer.is_paired else buffer.shape
            stored = check_shape(self.geometry, key, state[key], shape)
            if key in ("scales", "history"):
                part = stored.to(device).contiguous()
            else:
                part = self.geometry.in_order(as_words(stored) if buffer.is_paired else stored)
            if part.nbytes != buffer.target.bytes:
                raise ValueError(f"{self.geometry.name}: {key} is not sharded like the parameter")
            if (part.data_ptr(), part.device) != (stored.data_ptr(), stored.device):
                state[key] = part if key == "history" else self._entry(part, buffer)
            buffer.target.data = part.data_ptr()
        if not has_header(state, device):
            state |= self._header(read_header(state, self.geometry.name))
        self.state.header.data = state["step"].data_ptr()
        if self.has_codes:
            remember_description(state)

    def check(self) -> None:
        """Refuses an attached state that no step could have written."""
        device, stream = lib.device_and_stream(self.geometry.weight.device)
        lib.check(lib.c.o8_state_check(device, self.param(), stream))

    def encode(self, state: ParamState, moments: Moments) -> None:
        """Fills an attached, fresh state. A moment that is not given stays zero."""
        if self.state.bits == 64:
            for name in moments.keys() & self.names:
                local(state[name]).copy_(moments[name])
            return
        arrays = [
            self.geometry.in_order(moments[name], torch.float32)
            if name in moments
            else self.geometry.zeros(torch.float32)
            for name in self.names
        ]
        device, stream = lib.device_and_stream(self.geometry.weight.device)
        pointers = lib.Arrays(*(array.data_ptr() for array in arrays))
        lib.check(
            lib.c.o8_state_from_f32(device, self.param(), pointers, int(state["step"]), stream)
        )

    def decode(self) -> Moments:
        moments = {name: self.geometry.zeros(torch.float32) for name in self.names}
        device, stream = lib.device_and_stream(self.geometry.weight.device)
        pointers = lib.Arrays(*(array.data_ptr() for array in moments.values()))
        lib.check(lib.c.o8_state_to_f32(device, self.param(), pointers, stream))
        return moments

    def param(self) -> lib.Param:
        return lib.make_param(self.tensor, self.options, self.state)


def check_shape(
    geometry: Geometry, key: str, value: object, shape: tuple[int, ...]
) -> torch.Tensor:
    """Returns this rank's part."""
    value = geometry.with_shape(key, value, shape)
    spread, like = as_dtensor(value), as_dtensor(geometry.param)
    sharded = key != "history" and geometry.first_row is not None
    if sharded and like is not None and (spread is None or spread.placements != like.placements):
        raise ValueError(f"{geometry.name}: {key} is not sharded like the parameter")
    check_memory(local(value), f"{geometry.name}: {key}")
    return local(value)


def _decoded(own: ParamState, geometry: Geometry, rule: str) -> Moments:
    codec, order = read_description(own, geometry.param.dim(), geometry.name)
    options = options_for(coded_names(own), rule, geometry.name)
    options.state_bits, options.codec = 8, codec
    # Only the weight's shape matters, and an f64 one would not be allowed codes.
    stand_in = geometry.param.float() if geometry.param.dtype == torch.float64 else geometry.param
    stored = Layout(dataclasses.replace(geometry, param=stand_in, order=order), options)
    codes = {key: own[key] for key in own.keys() - {*ARRAY_NAMES, "residual", "history"}}
    if not stored.fits(codes):
        raise ValueError(
            f"{geometry.name}: the state is not that of {rule}, "
            "or its codes or scales were cast to another dtype"
        )
    stored.attach(codes)
    stored.check()
    return stored.decode()


def moments_of(own: ParamState, geometry: Geometry, rule: str) -> Moments:
    """The values that a state stands for. Those that were set beside codes replace them."""
    shape = tuple(geometry.param.shape)
    values = {
        name: check_shape(geometry, name, own[name], shape) for name in ARRAY_NAMES & own.keys()
    }
    return values if coded_names(own) <= values.keys() else _decoded(own, geometry, rule) | values


def state_from(layout: Layout, moments: Moments, step: int, nonfinite: int = 0) -> ParamState:
    """An attached state that holds these values."""
    state = layout.fresh(step, nonfinite)
    layout.attach(state)
    layout.encode(state, _renamed_for(layout.names, moments))
    return state


def _renamed_for(names: list[str], moments: Moments) -> Moments:
    """Carries the second moment over when `amsgrad` or `centered` differs."""
    moments = dict(moments)
    if "max_exp_avg_sq" in names and "exp_avg_sq" in moments:
        moments.setdefault("max_exp_avg_sq", moments["exp_avg_sq"])
    if "variance" in names and "square_avg" in moments:
        squares = moments["square_avg"]
        dtype = torch.promote_types(squares.dtype, torch.float32)
        mean_square = moments["grad_avg"].to(dtype).square() if "grad_avg" in moments else 0
        moments["variance"] = (squares - mean_square).clamp_min(0)
    if "square_avg" in names and "variance" in moments:
        moments["square_avg"] = uncentered(moments)
    return moments


def uncentered(moments: Moments) -> torch.Tensor:
    return moments["variance"] + moments["grad_avg"].square()


def _converted(own: ParamState, layout: Layout, rule: str) -> ParamState:
    geometry = layout.geometry
    moments = moments_of(own, geometry, rule)
    check_arrays(set(moments), rule, geometry.name)
    if "step" not in own and "exp_avg_sq" in moments:
        raise ValueError(f"{geometry.name}: the state lacks step, which corrects its bias")
    # torch's SGD keeps no count. Its first step is the one that finds no momentum.
    step, nonfinite, _ = read_header({"step": 1} | own, geometry.name)
    state = state_from(layout, moments, step if moments else 0, nonfinite)
    if _MOMENTUM in moments and _MOMENTUM not in layout.names:
        state[_MOMENTUM] = geometry.spread(moments[_MOMENTUM], tuple(geometry.param.shape))
    if "history" in own and "history" in state:
        shape = tuple(state["history"].shape)
        state["history"].copy_(check_shape(geometry, "history", own["history"], shape))
    if "residual" in own and "residual" in state:
        is_paired = own["residual"].dtype == torch.uint8
        shape = (*geometry.param.shape, *((2,) if is_paired else ()))
        parts = check_shape(geometry, "residual", own["residual"], shape), local(state["residual"])
        old, new = (as_words(each) if each.dtype == torch.uint8 else each for each in parts)
        new.copy_(old.int() * 256**new.itemsize // 256**old.itemsize)
    return state


def conformed(state: ParamState, layout: Layout, rule: str) -> ParamState:
    """An attached state: the entries given if they fit, or else fresh or converted ones. It writes
    to nothing that it is given, but for a description that was zeroed."""
    name = layout.geometry.name
    restore_description(state)
    if is_description_zeroed(state) and "scales" in state and not local(state["scales"]).any():
        state = state | description(layout.state.codec, layout.geometry.order)  # zero in any coding
    own, kept = split(upgraded(state, layout.geometry.param.dim(), name), rule)
    if _MOMENTUM in own and _MOMENTUM not in layout.names:  # as in torch, it waits for its return
        kept[_MOMENTUM] = own.pop(_MOMENTUM)
    own = own or layout.fresh()
    if layout.fits(own):
        layout.attach(own)
    else:
        own = _converted(own, layout, rule)
    for key in own.keys() & kept.keys():
        raise ValueError(
            f"{name}: the state needs the key {key!r}, and that entry is not the optimizer's "
            "or was cast to another dtype"
        )
    return own | kept
