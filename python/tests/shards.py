"""Models that can be sharded, gradients that no world size changes, and comparisons by name."""

import math
import warnings

import torch
import torch.distributed as dist
from support import same_bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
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


def groups_with_exact_cuts(model):
    """Short rows get 32 bits, as small tensors do, so that no cut between rows changes a result."""
    groups = [{"params": [], "optim_bits": bits} for bits in (8, 32)]
    for param in model.parameters():
        has_32_bits = math.prod(param.shape[1:]) < 256 or param.numel() < 4096
        groups[has_32_bits]["params"].append(param)
    return groups


def age_32_bit_state(model, optimizer):
    """In a tensor's first 1024 steps, a 16-bit weight's rounding depends on its whole block."""
    set_gradients(model, 0)
    group = optimizer.param_groups[1]
    lr, group["lr"] = group["lr"], 0.0
    optimizer.step()
    group["lr"] = lr
    for param in group["params"]:
        optimizer.state[param]["step"].fill_(1024)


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


def _located(tensor):
    place = tensor.shape, tensor.device_mesh, tensor.placements
    sizes, starts = compute_local_shape_and_global_offset(*place)
    box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    return box, tensor.to_local()


def gathered(tree):
    """A copy with whole tensors. One collective serves all, which is far quicker than one each."""
    leaves, structure = pytree.tree_flatten(tree)
    leaves = [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, DTensor)]
    if places:
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, [_located(leaves[index]) for index in places])
        for index, shards in zip(places, zip(*parts, strict=True), strict=True):
            whole = torch.empty(leaves[index].shape, dtype=leaves[index].dtype)
            for rank in leaves[index].device_mesh.mesh.flatten().tolist():
                box, values = shards[rank]
                whole[box] = values
            leaves[index] = whole
    return pytree.tree_unflatten(leaves, structure)


def weights_of(model):
    return gathered(dict(model.named_parameters()))


def states_of(model, optimizer):
    return gathered({name: optimizer.state[param] for name, param in model.named_parameters()})


def moments_of(model, optimizer):
    """Decoded and whole."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    is_ours = hasattr(optimizer, "export_state_dict")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the state dict for torch leaves out")
        saved = optimizer.export_state_dict("torch") if is_ours else optimizer.state_dict()
    states = saved["state"]
    by_id = {id(params[number]): state for number, state in states.items()}
    return gathered({name: by_id[id(param)] for name, param in model.named_parameters()})


def assert_moments_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, state in expected.items():
        assert actual[name].keys() == state.keys()
        for key, right in state.items():
            error = (actual[name][key] - right).norm() / right.norm()
            assert error <= tolerance * (key != "step"), f"{key} of {name} is off by {error:.2g}"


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
