"""How a parameter's elements lie in memory and among ranks."""

import ctypes
import dataclasses
import math
import sys
from typing import TYPE_CHECKING, cast

import torch

from . import _library as lib

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def as_dtensor(tensor: torch.Tensor) -> "DTensor | None":
    # Importing the module takes a second, and without it there can be no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return cast("DTensor", tensor) if module and isinstance(tensor, module.DTensor) else None


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. to_local() would go through autograd, and cost more than the step."""
    return getattr(tensor, "_local_tensor", tensor)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """A subclass that holds other tensors. Only its operators know what its values are."""
    has_operators = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return has_operators and not _has_address(tensor)


def _has_address(tensor: torch.Tensor) -> bool:
    """Without memory, a tensor's address is its bare offset."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize


def extent_of(tensor: torch.Tensor) -> int:
    """In elements of its storage, from its first to its last."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in dims)


def check_memory(tensor: torch.Tensor, name: str) -> None:
    """A storage can be freed or shrunk under its tensors."""
    if not tensor.numel() or is_wrapper(tensor):
        return
    if not _has_address(tensor):
        raise ValueError(f"{name} has no memory of its own")
    needed = (tensor.storage_offset() + extent_of(tensor)) * tensor.itemsize
    present = tensor.untyped_storage().nbytes()
    if present < needed:
        raise ValueError(f"{name} needs {needed} bytes, and its storage has shrunk to {present}")


def spread_like(model: torch.Tensor, part: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`part` as this rank's share of a tensor that is placed like `model`."""
    like = as_dtensor(model)
    if like is None:
        return part
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # from_local() would move it to the mesh's device, away from weights that FSDP offloads.
    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), part.dtype)
    spec = DTensorSpec(like.device_mesh, like.placements, tensor_meta=meta)
    return DTensor(part, spec, requires_grad=False)


def _memory_order(weight: torch.Tensor, name: str) -> tuple[int, ...]:
    """The dimensions from outermost to innermost, or as they are if the memory has gaps."""
    natural = tuple(range(weight.dim()))
    if weight.is_contiguous():
        return natural
    if any(
        stride == 0 and size > 1 for stride, size in zip(weight.stride(), weight.shape, strict=True)
    ):
        raise ValueError(f"{name} is an expanded view, whose elements share memory")
    order = tuple(sorted(natural, key=weight.stride, reverse=True))
    return order if weight.permute(order).is_contiguous() else natural


def _first_row(param: "DTensor", name: str) -> int | None:
    """None if every rank has the whole tensor."""
    from torch.distributed.tensor import Shard

    if param.device_mesh.get_coordinate() is None:
        raise ValueError(f"{name} is on a device mesh that this rank is not part of")
    cuts = [(dim, each) for dim, each in enumerate(param.placements) if not each.is_replicate()]
    if not cuts:
        return None
    mesh_dim, placement = cuts[0]
    if len(cuts) > 1 or type(placement) is not Shard or placement.dim != 0:
        raise ValueError(
            f"{name} has the placements {param.placements}. State can be cut only between rows: "
            "Shard(0) on one dimension of the mesh, and Replicate() on the others"
        )
    rows, mesh = param.shape[0], param.device_mesh
    rows_each = math.ceil(rows / mesh.size(mesh_dim))
    first = min(mesh.get_local_rank(mesh_dim) * rows_each, rows)
    if len(local(param)) != min(rows_each, rows - first):
        raise ValueError(f"{name} is not cut as torch.chunk cuts it, which Shard(0) stands for")
    return first


@dataclasses.dataclass(frozen=True)
class Geometry:
    param: torch.Tensor
    name: str
    order: tuple[int, ...]
    first_row: int | None = None

    @staticmethod
    def of(param: torch.Tensor, name: str) -> "Geometry":
        weight = local(param)
        if weight.layout != torch.strided:
            raise ValueError(f"{name} is sparse, and only dense parameters are supported")
        if weight.dtype not in lib.DTYPES:
            raise ValueError(f"{name} is {weight.dtype}, not float32, bfloat16, float16 or float64")
        if weight.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {weight.device}, and only CPU and CUDA are supported")
        if (spread := as_dtensor(param)) is not None:
            return Geometry(param, name, tuple(range(param.dim())), _first_row(spread, name))
        return Geometry(param, name, _memory_order(weight, name))

    @property
    def weight(self) -> torch.Tensor:
        return local(self.param)

    def describe(self, *, whole: bool = False) -> lib.Tensor:
        """This rank's shard, or all shards together."""
        weight = self.weight
        sizes = [(self.param if whole else weight).shape[dim] for dim in self.order]
        by_rows = len(sizes) > 1 or self.first_row is not None
        tensor = lib.Tensor(
            ctypes.sizeof(lib.Tensor),
            name=self.name.encode(errors="replace"),
            weight=weight.data_ptr(),
            dtype=lib.DTYPES[weight.dtype],
            grad_dtype=lib.DTYPES[weight.dtype],
            rows=sizes[0] if by_rows else 1,
            row_length=math.prod(sizes[1:] if by_rows else sizes),
        )
        if self.first_row is not None:
            tensor.first_row, tensor.global_rows = (
                0 if whole else self.first_row,
                self.param.shape[0],
            )
        return tensor

    def is_in_order(self, tensor: torch.Tensor) -> bool:
        """And aligned, which a weight that is mapped from a safetensors file may not be. And not a
        negative view, whose memory holds the opposite of its values, nor a wrapper."""
        if is_wrapper(tensor):
            return False
        is_aligned = tensor.data_ptr() % tensor.itemsize == 0
        return is_aligned and not tensor.is_neg() and tensor.permute(self.order).is_contiguous()

    def zeros(self, dtype: torch.dtype) -> torch.Tensor:
        """One element for each of the local weight's, in this order."""
        weight = self.weight
        return torch.empty_permuted(
            weight.shape, self.order, dtype=dtype, device=weight.device
        ).zero_()

    def in_order(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A local tensor on the weight's device and in this order, copied only if it must be."""
        dtype = dtype or tensor.dtype
        if (
            tensor.dtype == dtype
            and tensor.device == self.weight.device
            and self.is_in_order(tensor)
        ):
            return tensor
        dense = self.zeros(dtype)
        dense.copy_(tensor)  # a wrapper may wrap what this returns
        return dense

    def unsharded(self) -> "Geometry":
        """Of a stand-in for the whole parameter, whose memory is never touched."""
        whole = torch.empty(self.param.shape, dtype=self.param.dtype, device="cpu")
        return Geometry(whole, self.name, self.order)

    def with_shape(self, key: str, value: object, shape: tuple[int, ...]) -> torch.Tensor:
        """The value, if it is a tensor of that shape over all ranks."""
        if not isinstance(value, torch.Tensor) or value.shape != shape:
            found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise ValueError(f"{self.name}: {key} is {found}, and should have the shape {shape}")
        return value

    def part_of(self, tensor: torch.Tensor, key: str) -> torch.Tensor:
        """This rank's rows of a tensor that is whole, or sharded like the parameter."""
        part, spread, like = local(tensor), as_dtensor(tensor), as_dtensor(self.param)
        if spread is None or part.shape == tensor.shape:
            if self.first_row is None or part.dim() == 0:
                return part
            return part[self.first_row : self.first_row + len(self.weight)]
        if like is None or (spread.placements, spread.device_mesh.shape, len(part)) != (
            like.placements,
            like.device_mesh.shape,
            len(self.weight),
        ):
            raise ValueError(
                f"{self.name}: {key} is not sharded like the parameter. "
                "torch.distributed.checkpoint reshards it"
            )
        return part

    def spread(self, part: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """`part` as this rank's rows of a tensor that is placed like the parameter."""
        return spread_like(self.param, part, shape)
