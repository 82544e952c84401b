"""One optimizer over parameters on several devices, as device_map="auto" leaves them."""

import math

import pytest
import torch
from support import noise, random_params, relative_error

import optim8
from optim8 import _batch


@pytest.fixture(
    params=[
        "two CPUs",
        pytest.param(("cuda:0", "cpu"), marks=pytest.mark.gpu, id="GPU and CPU"),
        pytest.param(("cuda:0", "cuda:1"), marks=pytest.mark.gpu, id="two GPUs"),
    ]
)
def params(request, monkeypatch):
    """Each is on another device than its neighbours."""
    made = random_params()
    if request.param == "two CPUs":
        bind = _batch.Binding.__init__

        def bind_apart(binding, *arguments):
            bind(binding, *arguments)
            binding.device = torch.device("cpu:1" if binding.position % 2 else "cpu")

        monkeypatch.setattr(_batch.Binding, "__init__", bind_apart)
        return made
    if "cuda:1" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return [
        torch.nn.Parameter(each.detach().to(request.param[i % 2])) for i, each in enumerate(made)
    ]


def _set_grads(params, step, scale=1.0):
    for index, param in enumerate(params):
        grad = noise(param.shape, 100 * step + index) * (1 + 9 * index) * (1 + step % 3)
        param.grad = (grad * scale).to(param.device)


def _on_cpu(params):
    return [each.detach().cpu().clone() for each in params]


def test_clipping_goes_by_the_norm_over_all_devices(params):
    start, expected = _on_cpu(params), random_params()
    ours = optim8.SGD(params, lr=1, momentum=0.9, max_grad_norm=5)
    theirs = torch.optim.SGD(expected, lr=1, momentum=0.9)
    for step in range(5):
        _set_grads(params, step)
        _set_grads(expected, step)
        norm = torch.nn.utils.clip_grad_norm_(expected, 5)
        ours.step()
        theirs.step()
        assert float(ours.grad_norm) == pytest.approx(float(norm), rel=1e-5)
    assert len(ours._stepper.devices) == 2
    assert relative_error(_on_cpu(params), expected, start) < 1e-5


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_overflow_on_one_device_skips_the_step_on_all(params, culprit):
    optimizer, start = optim8.AdamW8bit(params, skip_nonfinite=True), _on_cpu(params)
    _set_grads(params, 0)
    params[culprit].grad.view(-1)[7] = math.nan
    optimizer.step()
    assert all(map(torch.equal, _on_cpu(params), start))
    assert optimizer.skipped_steps == 1


def test_one_loss_scale_serves_all_devices_as_grad_scaler_would(params):
    """Also while a device has no gradients, and through a load."""
    start, expected = _on_cpu(params), random_params()
    options = {"lr": 1e-2, "dynamic_loss_scale": True, "loss_scale": 256, "growth_interval": 2}
    ours, theirs = optim8.SGD(params, **options), torch.optim.SGD(expected, lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)
    scaler.scale(torch.ones(()))
    idle, overflows = {3: 0, 4: 0, 6: 1, 7: 1}, {1: 1, 4: 1, 9: 0}
    for step in range(14):
        if step == 11:
            saved, ours = ours.state_dict(), optim8.SGD(params, lr=1)
            ours.load_state_dict(saved)
        assert ours.loss_scale == scaler.get_scale(), step
        for each in params, expected:
            _set_grads(each, step, scaler.get_scale())
            if step in overflows:
                each[overflows[step]].grad.view(-1)[0] = math.inf
            for param in each[idle[step] :: 2] if step in idle else ():
                param.grad = None
        ours.step()
        scaler.step(theirs)
        scaler.update()
    assert ours.skipped_steps == 3
    assert relative_error(_on_cpu(params), expected, start) < 1e-5


@pytest.mark.gpu
def test_a_step_over_two_gpus_never_waits():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = [torch.nn.Parameter(torch.ones(16, 256, device=f"cuda:{i}")) for i in range(2)]
    optimizer = optim8.AdamW8bit(params, max_grad_norm=1, dynamic_loss_scale=True)
    _set_grads(params, 0)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [optimizer.state[each]["step"] for each in params] == [2, 2]


@pytest.mark.filterwarnings("error")
def test_steps_that_were_skipped_before_a_load_raise_no_alarm_on_another_device(params):
    optimizer = optim8.SGD(params, lr=1e-3, skip_nonfinite=True)
    for step in range(80):
        _set_grads(params, 0, math.inf if step % 2 else 1.0)
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    _set_grads(params, 0)
    for _ in range(3):
        optimizer.step()
    assert optimizer.skipped_steps == 40
