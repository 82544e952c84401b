"""Models that can be sharded, gradients that no world size changes, and comparisons by name."""

import torch
import torch.distributed as dist
from support import same_bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import _pytree as pytree

WIDE = {
    "even": (64, 256),
    "uneven": (9, 512),  # 3, 3, 3 and 0 rows on four ranks
    "few_rows": (6, 1024),  # each half is under min_8bit_size
    "one_row": (1, 5000),
    "kernel": (11, 16, 5, 5),  # rows end inside a block
}
NARROW = {"narrow": (128, 100), "vector": (5000,), "small": (2, 300), "tiny": (3,)}


class Tensors(nn.Module):
    def __init__(self, dtype=torch.float32, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        for name, shape in (WIDE | NARROW).items():
            values = torch.randn(shape, generator=generator).to(dtype)
            self.register_parameter(name, nn.Parameter(values))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 3))


def loss_on_batch(model, step, rank):
    inputs = torch.randn(16, 256, generator=torch.Generator().manual_seed(100 * step + rank))
    return nn.functional.mse_loss(model(inputs), inputs[:, :3])


def mesh_of(*shape):
    """The last dimension shards, and the one before it replicates."""
    names = ("stage", "replicate", "shard")[-len(shape) :]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    return mesh["replicate", "shard"] if len(shape) == 3 else mesh


def sharded(model, mesh):
    for layer in model.children():
        if list(layer.parameters()):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def groups_as_if_sharded(model):
    """Gives an unsharded model the state widths that sharding would."""
    return [
        {"params": [param], "optim_bits": 8 if param[0].numel() >= 256 else 32}
        for param in model.parameters()
    ]


def set_gradients(model, step, scale=1.0):
    generator = torch.Generator().manual_seed(1000 + step)
    for param in model.parameters():
        noise = torch.randn(param.shape, generator=generator)
        grad = (noise * (1 + step % 3) * scale).to(param.dtype)
        if isinstance(param, DTensor):
            grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
        param.grad = grad


def train(model, optimizer, steps):
    for step in steps:
        set_gradients(model, step, float(getattr(optimizer, "loss_scale", 1)))
        optimizer.step()
    optimizer.zero_grad()


def gathered(tree):
    """A copy with whole tensors. One collective serves all, which is far quicker than one each."""
    leaves, structure = pytree.tree_flatten(tree)
    leaves = [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, DTensor)]
    if places:
        group = leaves[places[0]].device_mesh.get_group("shard")
        parts = [None] * group.size()
        dist.all_gather_object(parts, [leaves[index].to_local() for index in places], group)
        for index, shards in zip(places, zip(*parts, strict=True), strict=True):
            leaves[index] = torch.cat(shards)
    return pytree.tree_unflatten(leaves, structure)


def weights_of(model):
    return gathered(dict(model.named_parameters()))


def states_of(model, optimizer):
    return gathered({name: optimizer.state[param] for name, param in model.named_parameters()})


def assert_same(actual, expected, path=()):
    """Bit for bit, through dicts and lists."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], (*path, key))
    elif isinstance(expected, list):
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)), path)
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype, path
        assert same_bits([actual], [expected]), path
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


def assert_moved_alike(actual, expected, start, tolerance):
    """Each tensor is within this share of the distance that it should have moved."""
    for name in expected:
        moved = (expected[name].double() - start[name].double()).norm()
        error = (actual[name].double() - expected[name].double()).norm()
        assert moved > 0, name
        assert error <= tolerance * moved, f"{name} is off by {error / moved:.2g}"
