"""Stepping shards, against the same run on whole tensors."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from shards import (
    WIDE,
    Tensors,
    age_32_bit_state,
    assert_moved_alike,
    assert_same,
    groups_with_exact_cuts,
    loss_on_batch,
    mesh_of,
    network,
    set_gradients,
    sharded,
    states_of,
    train,
    weights_of,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import optim8

# The class, its options, the weights' dtype, and the rounds of sums in a step.
ELEMENTWISE = [
    ("AdamW", {}, torch.float32, 0),
    ("AdamW", {}, torch.bfloat16, 0),
    ("AdamW", {"rounding": "residual8", "codec": "dynamic"}, torch.float16, 0),
    ("Adam", {"amsgrad": True, "rounding": "residual16"}, torch.bfloat16, 0),
    ("Adam", {}, torch.float64, 0),
    ("RMSprop", {"centered": True, "momentum": 0.9}, torch.float32, 0),
    ("SGD", {"momentum": 0.9}, torch.float32, 0),
    ("SGD", {}, torch.bfloat16, 0),
    ("Lion", {}, torch.float32, 0),
    ("Adagrad", {}, torch.float32, 0),
    ("AdEMAMix", {}, torch.float32, 0),
]
WITH_SUMS = [
    ("SGD", {"momentum": 0.9, "max_grad_norm": 20}, torch.float32, 1),
    ("SGD", {"momentum": 0.9, "percentile_clipping": 5}, torch.float32, 1),
    ("AdamW", {"dynamic_loss_scale": True, "growth_interval": 2}, torch.float32, 1),
    ("LAMB", {"weight_decay": 0.1}, torch.float32, 1),
    ("LARS", {"momentum": 0.9, "trust_coefficient": 1}, torch.float32, 1),
    ("StableAdamW", {}, torch.float32, 1),
    ("LAMB", {"max_grad_norm": 20, "percentile_clipping": 5}, torch.float32, 2),
    ("StableAdamW", {"max_grad_norm": 400}, torch.float32, 2),
]
STEPS = 6


class CollectiveCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "c10d" in function.namespace
        return function(*args, **kwargs or {})


def _run(case, mesh):
    name, options, dtype, rounds = case
    model = Tensors(dtype) if mesh is None else sharded(Tensors(dtype), mesh)
    # A tensor that FSDP was told to ignore: whole, and the same on all ranks.
    model.register_parameter("ignored", nn.Parameter(torch.ones(16, 512, dtype=dtype)))
    start = weights_of(model)
    params = groups_with_exact_cuts(model)
    optimizer = getattr(optim8, name)(params, lr=1e-2, optim_bits=8, **options)
    if dtype.itemsize == 2 and options.get("rounding") != "residual16":
        age_32_bit_state(model, optimizer)
    train(model, optimizer, range(STEPS - 1))
    set_gradients(model, STEPS, float(optimizer.loss_scale))
    with CollectiveCount() as collectives:
        optimizer.step()
    assert collectives.count == (0 if mesh is None else rounds), case
    return {
        "start": start,
        "weights": weights_of(model),
        "states": states_of(model, optimizer),
        "grad_norm": optimizer.grad_norm,
    }


def _run_all(cases, shape):
    mesh = mesh_of(*shape)
    return [_run(case, mesh) for case in cases]


@pytest.mark.parametrize("shape", [(1,), (2,), (4,), (2, 2)], ids=str)
def test_shards_get_the_bits_of_the_unsharded_run(shape):
    expected = [_run(case, None) for case in ELEMENTWISE]
    for results in on_ranks(math.prod(shape), _run_all, ELEMENTWISE, shape):
        assert_same(results, expected)


# The last is a mesh of two dimensions that spans only part of the world.
@pytest.mark.parametrize("shape", [(4,), (2, 2), (2, 1, 2)], ids=str)
def test_sums_take_one_collective_a_round_and_agree_with_the_unsharded_run(shape):
    first, *others = on_ranks(math.prod(shape), _run_all, WITH_SUMS, shape)
    for other in others:
        assert_same(other, first)
    for case, result in zip(WITH_SUMS, first, strict=True):
        expected = _run(case, None)
        assert_moved_alike(result["weights"], expected["weights"], expected["start"], 1e-5)
        torch.testing.assert_close(result["grad_norm"], expected["grad_norm"], rtol=1e-12, atol=0)


def _check_state_layout():
    model = sharded(Tensors(torch.bfloat16), mesh_of(4))
    optimizer = optim8.AdamW8bit(model.parameters(), rounding="residual8")
    train(model, optimizer, range(1))
    for name, param in model.named_parameters():
        state = optimizer.state[param]
        keys = ["exp_avg"] if name in ("small", "tiny") else ["exp_avg_codes"]
        for key in [*keys, "residual", *["scales"] * (name in WIDE)]:
            assert state[key].placements == (Shard(0),)
            assert len(state[key].to_local()) == len(param.to_local())
        assert state[keys[0]].dtype == (torch.uint8 if param.numel() >= 4096 else torch.float32)
    return len(optimizer.state[model.uneven]["scales"].to_local())


def test_state_is_sharded_like_its_parameter():
    assert on_ranks(4, _check_state_layout) == [3, 3, 3, 0]


def _overflow_on_one_rank():
    model = sharded(Tensors(), mesh_of(2, 2))
    optimizer = optim8.AdamW8bit(model.parameters(), loss_scale=1024, dynamic_loss_scale=True)
    train(model, optimizer, range(1))
    before = [weights_of(model), states_of(model, optimizer)]
    set_gradients(model, 1)
    if model.even.device_mesh.get_local_rank("shard") == 1:
        model.even.grad.to_local()[0, 0] = math.inf
    optimizer.step()
    assert_same([weights_of(model), states_of(model, optimizer)], before)
    return int(optimizer.skipped_steps), float(optimizer.loss_scale)


def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    assert on_ranks(4, _overflow_on_one_rank) == [(1, 512)] * 4


def _train_network(shape, how):
    model = network()
    if how == "swapped":
        optimizer = optim8.LAMB8bit(model.parameters(), 1e-2)
    sharded(model, mesh_of(*shape))
    if how == "swapped":  # as Accelerate does after sharding
        optimizer.param_groups[0]["params"] = list(model.parameters())
    else:
        optimizer = optim8.LAMB8bit(model.parameters(), 1e-2)
    if how == "in backward":
        optim8.step_in_backward(optimizer)
    for step in range(STEPS):
        loss_on_batch(model, step, dist.get_rank()).backward()
        if how == "in backward":
            assert all(param.grad is None for param in model.parameters())
        else:
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def _train_network_each_way(shape):
    return [_train_network(shape, how) for how in ("plainly", "swapped", "in backward")]


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_a_network_trains_as_it_does_in_one_process(shape):
    ranks = math.prod(shape)
    model = network()
    optimizer = optim8.LAMB8bit(groups_with_exact_cuts(model), 1e-2)
    for step in range(STEPS):
        for rank in range(ranks):
            (loss_on_batch(model, step, rank) / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    results = on_ranks(ranks, _train_network_each_way, shape)
    assert_moved_alike(results[0][0], weights_of(model), weights_of(network()), 1e-3)
    for result in results:
        assert_same(result, [results[0][0]] * 3)


def _parameter(tensor, grad=None):
    param = nn.Parameter(tensor)
    param.grad = torch.ones_like(tensor) if grad is None else grad
    return param


def _check_refusals():
    line = mesh_of(4)
    whole = torch.ones(16, 512)

    def placed(mesh, *placements):
        return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)

    def refuse(message, param, **options):
        sound = _parameter(placed(line, Shard(0)))
        optimizer = optim8.AdamW8bit([("sound", sound), ("odd", param)], **options)
        with pytest.raises(ValueError, match=message):
            optimizer.step()
        assert sound.to_local().eq(1).all()

    partial = DTensor.from_local(whole, line, [Partial()])
    refuse("odd has the placements", _parameter(partial))
    rows = (7, 3, 3, 3)[dist.get_rank()]
    lopsided = DTensor.from_local(
        whole[:rows], line, [Shard(0)], shape=whole.shape, stride=(512, 1)
    )
    refuse("odd is not cut as torch.chunk", _parameter(lopsided, lopsided.clone()))
    pair = DeviceMesh("cpu", [0, 1])
    if dist.get_rank() > 1:
        refuse("odd is on a device mesh that this rank", _parameter(placed(pair, Shard(0))))


def test_placements_that_cannot_work_are_refused_at_the_first_step():
    on_ranks(4, _check_refusals)


def _step_away_from_the_mesh():
    mesh = mesh_of(2)
    model = sharded(Tensors(), mesh)
    optimizer = optim8.AdamW8bit(model.parameters())
    set_gradients(model, 0)
    with mock.patch.object(DeviceMesh, "device_type", "meta"):
        optimizer.step()
    assert optimizer.state[model.even]["exp_avg_codes"].to_local().any()


def _step_in_backward_before_the_copy_ends():
    """As FSDP of torch 2.10 calls the hook, with a stream that stands in for the GPU's."""
    param = _parameter(distribute_tensor(torch.zeros(16, 512), mesh_of(2), [Shard(0)]))
    grad = param.grad.to_local().fill_(-1)
    optim8.step_in_backward(optim8.SGD([param], lr=1))
    stream = mock.Mock(synchronize=lambda: grad.fill_(3))
    with (
        mock.patch.object(DeviceMesh, "device_type", "cuda"),
        mock.patch.object(torch.cuda, "current_stream", lambda: stream),
    ):
        for hook in param._post_accumulate_grad_hooks.values():
            hook(param)
    assert param.to_local().eq(-3).all()


def test_step_in_backward_waits_for_a_gradient_that_is_being_offloaded():
    on_ranks(2, _step_in_backward_before_the_copy_ends)


def test_state_stays_with_weights_that_are_offloaded_from_the_mesh():
    on_ranks(2, _step_away_from_the_mesh)
