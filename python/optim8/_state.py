"""A parameter's entry in `optimizer.state`: ordinary tensors, which the library works on in place.

step, nonfinite, ratio_eps_bits   int64 views of the library's header
exp_avg and so on                 plain state, shaped like the parameter
exp_avg_codes and so on           8-bit state; other names, so that no code takes them for values
scales, residual, history         as in the library's state
format, codec, order              the version, how the arrays are coded, and their element order
"""

import dataclasses
import sys
from typing import Any

import torch

from . import _library as lib
from ._geometry import Geometry, as_dtensor, local
from ._variants import ARRAY_NAMES, options_for

ParamState = dict[str, Any]
Moments = dict[str, torch.Tensor]  # local, by the library's names for them

FORMAT = 1
HEADER = ("step", "nonfinite", "ratio_eps_bits")
CODES = "_codes"
PLAIN = "none"
_ARRAY_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.float64}
_RESIDUAL_DTYPES = {1: torch.int8, 2: torch.int16}
_NOT_ARRAYS = (*HEADER, "scales", "residual", "history", "format", "codec", "order")


def is_callers(key: str) -> bool:
    """Frameworks keep things of their own in an optimizer's state, and those are carried along."""
    return key not in _NOT_ARRAYS and key.removesuffix(CODES) not in ARRAY_NAMES


@dataclasses.dataclass(frozen=True)
class _Buffer:
    target: lib.Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]  # over all ranks


class Layout:
    """The state that the library wants for one parameter under some options."""

    def __init__(self, geometry: Geometry, options: lib.Options) -> None:
        self.geometry = geometry
        self.options = options
        self.tensor = geometry.describe()
        self.state = state = lib.describe_state(self.tensor, options)
        self.names = lib.names_in(state)
        self.codec = lib.CODECS[state.codec] if state.bits == 8 and state.count else PLAIN

        # An empty shard's sizes say nothing, so they are taken from the whole.
        whole = lib.describe_state(geometry.describe(whole=True), options)
        shape, size = tuple(geometry.param.shape), geometry.param.numel()
        suffix = "" if self.codec == PLAIN else CODES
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

    def fits(self, state: ParamState) -> bool:
        keys = {key for key in state if not is_callers(key)}
        return (
            self.buffers.keys() == keys - {*HEADER, "format", "codec", "order"}
            and (state["codec"], tuple(state["order"])) == (self.codec, self.geometry.order)
            and all(
                getattr(state[key], "dtype", None) == buffer.dtype
                for key, buffer in self.buffers.items()
            )
        )

    def fresh(self) -> ParamState:
        state: ParamState = {"format": FORMAT, "codec": self.codec, "order": self.geometry.order}
        device = self.geometry.weight.device
        state.update(
            zip(HEADER, torch.zeros(len(HEADER), dtype=torch.int64, device=device), strict=True)
        )
        for key, buffer in self.buffers.items():
            if key == "history":
                state[key] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=device)
            elif key == "scales":
                part = torch.zeros(
                    self.state.rows, buffer.shape[1], dtype=buffer.dtype, device=device
                )
                state[key] = self.geometry.spread(part, buffer.shape)
            else:
                state[key] = self.geometry.spread(self.geometry.zeros(buffer.dtype), buffer.shape)
        return state

    def attach(self, state: ParamState) -> None:
        """Points the library at a state that fits. Moves what is elsewhere or out of order."""
        device = self.geometry.weight.device
        for key, buffer in self.buffers.items():
            stored = check_shape(self.geometry, key, state[key], buffer.shape)
            if key in ("scales", "history"):
                part = stored.to(device).contiguous()
            else:
                part = self.geometry.in_order(stored)
            if part.nbytes != buffer.target.bytes:
                raise ValueError(f"{self.geometry.name}: {key} is not sharded like the parameter")
            if part is not stored:
                state[key] = part if key == "history" else self.geometry.spread(part, buffer.shape)
            buffer.target.data = part.data_ptr()
        if not _has_packed_header(state, device):
            header = torch.stack(
                [torch.as_tensor(state[key]).to(device, torch.int64).reshape(()) for key in HEADER]
            )
            state.update(zip(HEADER, header, strict=True))
        self.state.header.data = state["step"].data_ptr()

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


def _has_packed_header(state: ParamState, device: torch.device) -> bool:
    return all(
        isinstance(state[key], torch.Tensor)
        and (state[key].dtype, state[key].device) == (torch.int64, device)
        and state[key].untyped_storage().nbytes() >= 8 * len(HEADER)
        and state[key].data_ptr() == state["step"].data_ptr() + 8 * i
        for i, key in enumerate(HEADER)
    )


def check_shape(
    geometry: Geometry, key: str, value: object, shape: tuple[int, ...]
) -> torch.Tensor:
    """Returns this rank's part."""
    value = geometry.with_shape(key, value, shape)
    spread, like = as_dtensor(value), as_dtensor(geometry.param)
    sharded = key != "history" and geometry.first_row is not None
    if sharded and like is not None and (spread is None or spread.placements != like.placements):
        raise ValueError(f"{geometry.name}: {key} is not sharded like the parameter")
    part = local(value)
    if part.numel() and not part.untyped_storage().nbytes():
        raise ValueError(f"{geometry.name}: {key} has no memory of its own")
    return part


def check_format(state: ParamState, name: str) -> None:
    missing = {*HEADER, "format", "codec", "order"} - state.keys()
    if state.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"{name}: the state has format {state['format']!r}, "
            f"and this optim8 reads format {FORMAT}"
        )
    if missing:
        raise ValueError(f"{name}: the state lacks {', '.join(sorted(missing))}")
    if state["codec"] not in (*lib.CODECS, PLAIN):
        raise ValueError(f"{name}: the state has the unknown codec {state['codec']!r}")


def array_names(state: ParamState) -> set[str]:
    return {key.removesuffix(CODES) for key in state}.intersection(ARRAY_NAMES)


def moments_of(state: ParamState, geometry: Geometry, rule: str) -> Moments:
    """The values that a state stands for, in whatever way it is stored."""
    names = array_names(state)
    if state["codec"] == PLAIN:
        return {
            name: check_shape(geometry, name, state[name], tuple(geometry.param.shape))
            for name in names
        }
    for name in names & state.keys():
        raise ValueError(
            f"{geometry.name}: {name} was set, but this state is kept as {name}{CODES}"
        )
    if sorted(state["order"]) != list(range(geometry.param.dim())):
        raise ValueError(
            f"{geometry.name}: the state is for a tensor of {len(state['order'])} dimensions"
        )
    options = options_for(names, rule, geometry.name)
    options.state_bits = 8
    options.codec = lib.CODECS.index(state["codec"])
    # Only the weight's shape matters, and an f64 one would not be allowed codes.
    stand_in = geometry.param.float() if geometry.param.dtype == torch.float64 else geometry.param
    stored = Layout(
        dataclasses.replace(geometry, param=stand_in, order=tuple(state["order"])), options
    )
    codes = {key: value for key, value in state.items() if key not in ("residual", "history")}
    if not stored.fits(codes):
        raise ValueError(
            f"{geometry.name}: the state is not that of {rule}, "
            "or its codes were cast to another dtype"
        )
    stored.attach(codes)
    return stored.decode()


def state_from(layout: Layout, moments: Moments, step: int) -> ParamState:
    """An attached state that holds these values."""
    state = layout.fresh()
    state["step"].fill_(step)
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


def conformed(state: ParamState, layout: Layout, rule: str) -> ParamState:
    """An attached state: the one given if it fits, or else a fresh or a converted one."""
    if not state:
        state = layout.fresh()
    check_format(state, layout.geometry.name)
    if layout.fits(state):
        layout.attach(state)
        return state
    converted = state_from(layout, moments_of(state, layout.geometry, rule), int(state["step"]))
    converted["nonfinite"].copy_(torch.as_tensor(state["nonfinite"]))
    if "history" in state and "history" in converted:
        converted["history"].copy_(state["history"])
    if "residual" in state and "residual" in converted:
        old, new = local(state["residual"]), local(converted["residual"])
        new.copy_(old.int() * 256**new.itemsize // 256**old.itemsize)
    return converted | {key: value for key, value in state.items() if is_callers(key)}
