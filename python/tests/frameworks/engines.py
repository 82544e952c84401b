"""What the tests of DeepSpeed, FSDP1 and ZeroRedundancyOptimizer share."""

import multiprocessing

import ranks
import torch
import torch.distributed as dist
from support import relative_error
from torch import nn

import optim8

on_ranks = ranks.on_ranks
multiprocessing.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "deepspeed",
        "transformers.trainer",
    ]
)

FIRST, SECOND = range(4), range(4, 8)  # the steps before a checkpoint, and after it

OVER_THE_MODEL = {
    "max_grad_norm": (optim8.AdamW8bit, {"max_grad_norm": 1.0}),
    "skip_nonfinite": (optim8.AdamW8bit, {"skip_nonfinite": True}),
    "loss_scale": (optim8.AdamW8bit, {"loss_scale": 128.0}),
    "dynamic_loss_scale": (optim8.AdamW8bit, {"dynamic_loss_scale": True}),
}
OVER_A_TENSOR = {
    "percentile_clipping": (optim8.AdamW8bit, {"percentile_clipping": 5}),
    "LAMB": (optim8.LAMB8bit, {}),
    "LARS": (optim8.LARS8bit, {"momentum": 0.9}),
    "StableAdamW": (optim8.StableAdamW8bit, {}),
}


def network():
    """No size divides by the ranks or by a block, and cuts fall inside tensors."""
    torch.manual_seed(0)
    first, second = nn.Linear(257, 71), nn.Linear(71, 301)
    return nn.Sequential(first, nn.LayerNorm(71), nn.GELU(), second, nn.Tanh(), nn.Linear(301, 3))


def groups_of(model):
    return [
        {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.5},
        {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0.0},
    ]


def loss_of(model, step):
    """The ranks' mean is the same at any world size."""
    inputs = torch.randn(48, 257, generator=torch.Generator().manual_seed(step))
    if dist.is_initialized():
        inputs = inputs.chunk(dist.get_world_size())[dist.get_rank()]
    outputs = model(inputs.to(next(model.parameters()).dtype))
    return nn.functional.mse_loss(outputs.float(), inputs[:, :3])


def train(model, optimizer, steps, clip=None):
    for step in steps:
        loss_of(model, step).backward()
        if clip:
            clip()
        optimizer.step()
        optimizer.zero_grad()


def copies_of(model):
    return [each.detach().clone() for each in model.parameters()]


def error(weights, expected):
    return relative_error(weights, expected, copies_of(network()))


def bytes_an_element(optimizer):
    """Of the state that this rank holds for tensors of min_8bit_size or more."""
    large = [param for param in optimizer.state if param.numel() >= 4096]
    tensors = (each for param in large for each in optimizer.state[param].values())
    return sum(each.nbytes for each in tensors) / sum(param.numel() for param in large)


def refusal(action, *arguments, **keywords):
    """The message, or None."""
    try:
        action(*arguments, **keywords)
    except ValueError as refused:
        return str(refused)
    return None
