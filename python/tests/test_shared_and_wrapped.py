"""Parameters that share their memory, and those that have none of their own."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from shards import mesh_of
from support import build, constant_param, noise, same_bits, set_grads, step_with, train
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import optim8

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with dup")
SHAPE = (32, 256)


def weight():
    return nn.Parameter(noise(SHAPE, 0))


@pytest.mark.parametrize("gaps", [False, True])
def test_a_parameter_listed_twice_is_stepped_once(device, gaps):
    param = nn.Parameter(noise(SHAPE, 0).repeat_interleave(2, 1)[:, ::2]) if gaps else weight()
    twice, once = build("AdamW", [param, param]), build("AdamW", [single := weight()])
    for step in range(3):
        set_grads([param], step)
        twice.step()
        twice.load_state_dict(twice.state_dict())
    train(once, 3)
    assert same_bits([param], [single])


def test_so_it_is_in_backward():
    param = constant_param()
    with optim8.step_in_backward(optim8.SGD([param, param], lr=1)):
        param.sum().backward()
    assert (param == -1).all()


@pytest.mark.parametrize("view", [lambda each: each, torch.t, torch.flatten])
def test_parameters_that_share_all_their_memory_are_one_weight(device, view):
    def loss(one, other, step):
        uses = [(each * noise(each.shape, step + i)).sum() for i, each in enumerate((one, other))]
        return (sum(uses), *uses)[step % 3]

    first, single = weight(), weight()
    second = nn.Parameter(view(first.data))
    tied = build("AdamW", [{"params": [first]}, {"params": [second]}], zero_grad=True)
    reference = build("AdamW", [single])
    for step in range(6):
        for optimizer, params in ((tied, (first, second)), (reference, (single, view(single)))):
            optimizer.zero_grad()
            loss(*params, step).backward()
            optimizer.step()
        assert not any(each.grad.any() for each in (first, second) if each.grad is not None)
    assert same_bits([first], [single])
    assert list(tied.state) == [first]


def test_a_gradient_that_they_share_counts_once():
    second = nn.Parameter((first := constant_param()).data)
    first.grad = second.grad = torch.ones_like(first)
    optim8.SGD([first, second], lr=1).step()
    assert (first == -1).all()


def test_they_may_be_tied_and_untied_during_a_run():
    first, second = constant_param(), constant_param()
    step_with(optimizer := optim8.SGD([first, second], lr=1), 0.5, steps=2)
    second.data = first.data
    step_with(optimizer, 1)
    second.data = second.data.clone()
    step_with(optimizer, 1)
    assert (torch.stack([first, second]) == -4).all()


def test_their_groups_must_agree():
    second = nn.Parameter((first := constant_param()).data)
    optimizer = optim8.SGD([{"params": [first]}, {"params": [second], "weight_decay": 0.1}])
    with pytest.raises(ValueError, match=r"group 1 shares its memory.*same options"):
        step_with(optimizer, 1)
    assert not first.any()


def float8_layer():
    torch.manual_seed(0)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    layer = convert_to_float8_training(nn.Linear(256, 32, bias=False), config=config)
    assert layer.weight.data_ptr() == 0
    return layer


@pytest.mark.parametrize("bits", [8, 32])
def test_torchaos_float8_weight_steps_and_resumes_like_a_plain_one(bits):
    layer = float8_layer()
    plain = nn.Parameter(layer.weight._tensor.detach().clone())
    wrapped, reference = (build("AdamW", [each], optim_bits=bits) for each in (layer.weight, plain))
    for step in range(4):
        wrapped.zero_grad()
        layer(noise((16, 256), step)).square().sum().backward()
        plain.grad = layer.weight.grad + 0
        wrapped.step()
        reference.step()
        if step == 1:
            wrapped.load_state_dict(wrapped.state_dict())
    assert same_bits([layer.weight._tensor], [plain])
    assert wrapped.state[layer.weight]["step"] == 4


class Halved(torch.Tensor):
    """It stores half of each value, so its inner tensor is not what should be stepped."""

    def __new__(cls, half):
        return torch.Tensor._make_wrapper_subclass(cls, half.shape)

    def __init__(self, half):
        self.half_of = half

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Halved(args[0].half_of)
        values = [2 * each.half_of if isinstance(each, Halved) else each for each in args]
        result = func(*values, **kwargs or {})
        if func is torch.ops.aten.copy_.default and isinstance(args[0], Halved):
            args[0].half_of.copy_(result / 2)
            return args[0]
        return result


def test_a_wrapper_is_read_and_written_through_its_own_operators():
    param = nn.Parameter(Halved(torch.ones(4096)))
    param.grad = Halved(torch.ones(4096))
    optimizer = optim8.SGD([param], lr=0.5)
    for _ in range(3):
        optimizer.step()
    assert (param.half_of == -0.5).all()


def _step_wrapped_shards():
    mesh, results = mesh_of(2), []
    part = float8_layer().weight.detach()
    for local in (part._tensor.clone(), part):
        param = nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]))
        optimizer = optim8.AdamW8bit([param], max_grad_norm=1)
        for step in range(3):
            grad = noise(SHAPE, step + 10 * dist.get_rank())
            param.grad = DTensor.from_local(grad, mesh, [Shard(0)])
            optimizer.step()
        results.append(param.to_local().detach() + 0)
    return results


def test_shards_of_such_a_weight_step_like_plain_ones():
    for plain, wrapped in on_ranks(2, _step_wrapped_shards):
        assert same_bits([wrapped], [plain])
