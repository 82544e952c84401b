"""Inputs that break other 8-bit optimizers. The expected values are AdamW's in float64."""

import subprocess
import sys

import pytest
import torch
from support import constant_param, moments, same_bits, step_with

import optim8
from optim8 import _device, _native

pytestmark = pytest.mark.usefixtures("device")


def adamw(param, **options):
    return optim8.AdamW8bit([param], **{"weight_decay": 0} | options)


def is_leader():
    return torch.arange(4096) % 256 == 0


def leaders_and_rest(leaders, rest):
    return torch.where(is_leader(), float(leaders), float(rest))


def movement_of_rest(optimizer, param, grad):
    before = param.detach().clone()
    step_with(optimizer, grad)
    return (before - param.detach())[~is_leader()]


def assert_all_near(values, expected, share):
    assert values.min().item() == pytest.approx(expected, rel=share)
    assert values.max().item() == pytest.approx(expected, rel=share)


def test_a_small_moment_beside_a_large_one_does_not_explode():
    optimizer = adamw(param := constant_param())
    step_with(optimizer, leaders_and_rest(1, 1e-4))
    assert_all_near(movement_of_rest(optimizer, param, 0), 6.7e-4, 0.05)


def test_the_second_moment_does_not_stick():
    optimizer = adamw(param := constant_param())
    step_with(optimizer, 1, steps=1000)
    step_with(optimizer, leaders_and_rest(1, 0), steps=2000)
    assert movement_of_rest(optimizer, param, 1).mean().item() == pytest.approx(3.3e-4, rel=0.05)


def test_weights_without_gradient_keep_their_bits():
    optimizer = adamw(param := constant_param())
    grad = torch.tensor([1, -0.3, 0, 0]).repeat(1024)
    step_with(optimizer, grad, steps=500)
    assert same_bits([param[grad == 0]], [torch.zeros(2048)])
    assert param[grad != 0].abs().min() > 0.4


def test_a_gradient_near_eps():
    step_with(adamw(param := constant_param()), 5e-7, steps=100)
    assert_all_near(param, -0.0980, 0.02)


@pytest.mark.parametrize("grad", [0.0, 1e-20, 1e-40])
def test_vanishing_gradients_leave_all_finite(grad):
    step_with(optimizer := adamw(param := constant_param()), grad, steps=3)
    state = moments(optimizer)
    for values in (param, state["exp_avg"], state["exp_avg_sq"]):
        assert values.isfinite().all()
        assert grad or not values.any()


def test_a_rare_row_beside_a_busy_one():
    optimizer = adamw(param := constant_param(shape=(1024, 64)))
    grad = torch.zeros(1024, 64)
    grad[0], grad[1] = 1, 0.01
    step_with(optimizer, grad)
    grad[1] = 0
    step_with(optimizer, grad, steps=999)
    assert_all_near(param[1], -6.0e-3, 0.05)


@pytest.mark.parametrize(
    ("grad", "options", "mean"),
    [
        (1, {"lr": 1e-4}, 0.900),
        (0, {"weight_decay": 0.1}, 0.9048),
        (1, {"lr": 1e-4, "rounding": "residual8"}, 0.900),
        (1, {"lr": 1e-4, "rounding": "residual16"}, 0.900),
        (1, {"lr": 1e-4, "rounding": "nearest"}, 1),
    ],
)
def test_small_updates_of_bf16_weights_add_up(grad, options, mean):
    param = constant_param(1, dtype=torch.bfloat16)
    step_with(adamw(param, **options), grad, steps=1000)
    assert param.double().mean().item() == pytest.approx(mean, rel=0.003)


@pytest.mark.filterwarnings("ignore::optim8.NonFiniteGradientWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_element_harms_no_other(bad):
    optimizer = adamw(param := constant_param())
    is_bad = torch.arange(4096) == 300
    step_with(optimizer, 0.01, steps=10)
    step_with(optimizer, torch.where(is_bad, bad, 0.01))
    step_with(optimizer, 0.01, steps=9)
    assert param.isfinite().all()
    assert_all_near(param[~is_bad], -0.020, 0.01)
    assert optimizer.state[param]["nonfinite"] == 1


TWO_EQUAL_TENSORS = """
import torch, optim8
params = [torch.ones(4096, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in "ab"]
optimizer = optim8.AdamW8bit(params, weight_decay=0)
for param, grad in zip(params, (1, 1.5)):  # Adam's update is the same for both
    param.grad = torch.full_like(param, grad)
for _ in range(20):
    optimizer.step()
bits = [param.detach().view(torch.int16).tolist() for param in params]
"""


def test_processes_round_alike_and_other_gradients_differently(device):
    here = {"device": device}
    exec(TWO_EQUAL_TENSORS, here)
    program = f"device = {device!r}{TWO_EQUAL_TENSORS}print(bits)"
    elsewhere = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert elsewhere.strip() == str(here["bits"])
    assert here["bits"][0] != here["bits"][1]


@pytest.mark.parametrize("signed", [True, False])
def test_all_codes_of_the_dynamic_map(signed):
    expected = [0.0, 1.0]
    for decade in range(7):
        count = 2 ** (decade + (not signed))
        values = [10 ** (decade - 6) * (0.1 + 0.9 * (k + 0.5) / count) for k in range(count)]
        expected += values + [-value for value in values if signed]

    codes, absmax = torch.arange(256, dtype=torch.uint8), torch.ones(1)
    decoded, on = torch.empty(256), _device.target_of(codes.device)
    _native.recode_dynamic(on, decoded, codes, absmax, signed, False)
    torch.testing.assert_close(decoded, torch.tensor(sorted(expected)), rtol=1e-6, atol=0)
    codes.zero_()
    _native.recode_dynamic(on, decoded, codes, absmax, signed, True)
    assert codes.tolist() == list(range(256))


@pytest.mark.parametrize("how", ["rebuilt every 5 steps", "cleared at each step"])
def test_bf16_training_goes_on_when_the_state_keeps_being_dropped(how):
    weight = torch.nn.Parameter((0.02 * torch.randn(32, 256)).bfloat16())
    inputs = torch.randn(1024, 256)
    targets = inputs @ (weight.detach().float() + 0.003 * torch.randn(32, 256)).T

    def loss(rows=slice(None)):
        return torch.nn.functional.mse_loss(inputs[rows] @ weight.float().T, targets[rows])

    first, optimizer = loss().item(), adamw(weight, lr=3e-6)
    for step in range(3000):
        if how == "cleared at each step":
            optimizer.state.clear()
        elif step % 5 == 0:
            optimizer = adamw(weight, lr=3e-6)
        optimizer.zero_grad()
        loss(torch.randint(1024, (128,))).backward()
        optimizer.step()
    assert loss() < 0.01 * first


def test_equal_weights_with_equal_gradients_stay_equal_at_any_position():
    first, third, *others = (constant_param(0.02, (16, 256), torch.bfloat16) for _ in range(4))
    optimizers = optim8.AdamW8bit([first]), optim8.AdamW8bit([*others, third])
    for _ in range(20):
        grad = 1e-3 * torch.randn(16, 256)
        for optimizer in optimizers:
            step_with(optimizer, grad)
    assert same_bits([first], [third])
    assert len(first.unique()) > 20


@pytest.mark.filterwarnings("ignore::optim8.NonFiniteGradientWarning")
@pytest.mark.parametrize("bits", [8, 32])
def test_steps_of_nothing_but_nan_leave_no_mark(bits):
    grads, moved = 1e-3 * torch.randn(220, 16, 256), []
    for lost_steps in (0, 10_000):
        param = constant_param(shape=(16, 256))
        optimizer = optim8.AdamW([param], weight_decay=0, optim_bits=bits)
        for grad in grads[:200]:
            step_with(optimizer, grad)
        step_with(optimizer, torch.nan, steps=lost_steps)
        before = param.detach().clone()
        for grad in grads[200:]:
            step_with(optimizer, grad)
        moved.append((param - before).norm().item())
        assert optimizer.state[param]["step"] == 220
    assert moved[1] == pytest.approx(moved[0], rel=0.1)
