"""All that the package knows of DTensors: how they are cut, their state's form, and their sums."""

import math
import sys
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def as_dtensor(tensor: object) -> "DTensor | None":
    # Importing the module takes a second, and without it there can be no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return cast("DTensor", tensor) if module and isinstance(tensor, module.DTensor) else None


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. to_local() would go through autograd, and cost more than the step."""
    return getattr(tensor, "_local_tensor", tensor)


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (spread := as_dtensor(tensor)) is None else spread.full_tensor()


def is_replica(param: torch.Tensor) -> bool:
    """Whether other ranks have plain copies of it, as under DDP."""
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return has_ranks and as_dtensor(param) is None


def _first_row(param: "DTensor", name: str) -> int | None:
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


class Sharding:
    """How a tensor lies among ranks. A plain tensor has no mesh."""

    def __init__(self, tensor: torch.Tensor | None = None, name: str = "") -> None:
        spread = as_dtensor(tensor)
        self.name = name
        self.mesh = None if spread is None else spread.device_mesh
        self.placements = () if spread is None else spread.placements
        self.first_row = None if spread is None else _first_row(spread, name)  # None if not cut
        self._rows = 0 if spread is None or self.first_row is None else len(local(spread))

    def check_grad(self, grad: torch.Tensor) -> None:
        spread = as_dtensor(grad)
        if self.mesh is not None and spread is not None and spread.placements != self.placements:
            raise ValueError(
                f"{self.name} is placed as {self.placements}, "
                f"and its gradient as {spread.placements}"
            )

    def check_entry(self, key: str, entry: torch.Tensor) -> None:
        if self.first_row is not None and getattr(entry, "placements", ()) != self.placements:
            raise ValueError(f"{self.name}: {key} is not sharded like the parameter")

    def part_of(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor that is whole, or sharded like the parameter."""
        part, spread = local(tensor), as_dtensor(tensor)
        if spread is None or part.shape == tensor.shape:
            if self.first_row is None or part.dim() == 0:
                return part
            return part[self.first_row : self.first_row + self._rows]
        ours = self.mesh is not None and (self.placements, self.mesh.shape, self._rows)
        if (spread.placements, spread.device_mesh.shape, len(part)) != ours:
            raise ValueError(
                f"{self.name}: {key} is not sharded like the parameter. "
                "torch.distributed.checkpoint reshards it"
            )
        return part

    def spread(self, part: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """`part` as this rank's share of a tensor that is placed like the parameter."""
        if self.mesh is None:
            return part
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        # from_local() would move it to the mesh's device, away from weights that FSDP offloads.
        meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), part.dtype)
        spec = DTensorSpec(self.mesh, self.placements, tensor_meta=meta)
        return DTensor(part, spec, requires_grad=False)


class MeshSums:
    """Reduces the sums of all tensors, for clipping, skipping and trust ratios, in one collective.
    Each piece of a tensor is counted on one rank alone, so replicas do not inflate a norm, and all
    ranks get the same bits."""

    def __init__(self, shardings: list[Sharding], device: torch.device) -> None:
        mesh, *others = (
            each.mesh for each in shardings if each.mesh is not None and each.first_row is not None
        )
        if any(other != mesh for other in others):
            raise ValueError(
                "clipping, skipping and trust ratios need all sharded parameters of an optimizer "
                "on one device mesh"
            )
        coordinate = mesh.get_coordinate() or ()

        def counts_elsewhere(sharding: Sharding) -> bool:
            if sharding.first_row is None:
                return any(coordinate)
            pairs = zip(coordinate, sharding.placements, strict=True)
            return any(index for index, placement in pairs if placement.is_replicate())

        # Copying a mask makes a GPU wait, and stepping in backward comes here for each parameter.
        elsewhere = list(map(counts_elsewhere, shardings))
        if len(set(elsewhere)) == 1:
            self._elsewhere = torch.full((1, 1), elsewhere[0], device=device)
        else:
            self._elsewhere = torch.tensor(elsewhere, device=device).unsqueeze(1)
        self._device_type = mesh.device_type
        self._group = dist.group.WORLD
        if mesh.ndim == 1 or mesh.size() != dist.get_world_size():
            self._group = (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()

    def reduce(self, sums: torch.Tensor) -> None:
        own = sums.view(-1, 2).masked_fill_(self._elsewhere, 0)
        is_offloaded = own.device.type != self._device_type  # by FSDP, and NCCL needs a GPU
        staged = own.to(self._device_type) if is_offloaded else own
        dist.all_reduce(staged, group=self._group)
        own.copy_(staged)
