"""What PyTorch expects of an optimizer, and what a step may cost."""

import importlib

import pytest
import torch
from support import (
    RULES,
    allocated_in,
    build,
    constant_param,
    loss_of,
    random_params,
    same_bits,
    set_grads,
    small_model,
    step_with,
    train,
)

import optim8


def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned(device):
    model = small_model()
    optimizer = build("AdamW", model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    expected = loss_of(model)
    with torch.no_grad():
        assert optimizer.step(closure) == expected
    assert loss_of(model) < expected
    assert optimizer.step() is None


def test_hooks_run_once_and_in_order():
    optimizer, calls = build("AdamW", [param := constant_param()]), []

    def note(name):
        return lambda *_: calls.append((name, bool(param.any()), param in optimizer.state))

    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{kind}_{when}_hook")(note(f"{when} {kind}"))
    step_with(optimizer, 1)
    saved = optimizer.state_dict()
    optimizer.state.clear()
    optimizer.load_state_dict(saved)
    assert calls == [
        ("pre step", False, False),
        ("post step", True, True),
        ("pre state_dict", True, True),
        ("post state_dict", True, True),
        ("pre load_state_dict", True, False),
        ("post load_state_dict", True, True),
    ]


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_each_kind_of_step_hook_runs_when_it_is_the_only_one(when, is_global):
    step_with(optimizer := build("AdamW", [constant_param()]), 1)
    if is_global:
        module = importlib.import_module("torch.optim.optimizer")
        register = getattr(module, f"register_optimizer_step_{when}_hook")
    else:
        register = getattr(optimizer, f"register_step_{when}_hook")
    calls = []
    with register(lambda stepped, *_: calls.append(stepped)):
        optimizer.step()
    optimizer.step()
    assert calls == [optimizer]


def test_the_profiler_sees_the_step():
    step_with(optimizer := build("AdamW", [constant_param()]), 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]


def test_hooks_may_wrap_and_unwrap_the_whole_state_dict():
    optimizer = build("AdamW", [constant_param()], dynamic_loss_scale=True)
    step_with(optimizer, torch.inf)
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    other = build("AdamW", [constant_param()])
    other.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    other.load_state_dict(optimizer.state_dict())
    assert other.loss_scale == 32768


def test_a_subclass_that_extends_step_runs_hooks_as_in_torch():
    counts = []
    for kind in (optim8.AdamW, torch.optim.AdamW):
        kind(random_params())

        class Extended(kind):
            def step(self, closure=None):
                return super().step(closure)

        optimizer, calls = Extended(random_params()), []
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        train(optimizer, 1)
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_autograd_notices_that_a_step_changed_a_weight(device):
    optimizer = build("AdamW", [param := constant_param(1)])
    loss = param.square().sum()
    step_with(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refused_step_leaves_a_pending_backward_pass_valid(device):
    optimizer = build("AdamW", [param := constant_param(1)])
    loss = param.square().sum()
    optimizer.param_groups[0]["lr"] = torch.nan
    with pytest.raises(ValueError, match="lr"):
        step_with(optimizer, 1)
    assert torch.equal(torch.autograd.grad(loss, param)[0], torch.full_like(param, 2))


def test_a_compiled_function_may_call_step():
    optimizer = build("AdamW", params := random_params())
    step = torch.compile(optimizer.step, backend="eager")
    for number in range(3):
        set_grads(params, number)
        step()
    assert same_bits(params, train(build("AdamW", random_params()), 3))


def test_the_default_dtype_does_not_reach_the_state():
    expected = train(build("AdamW", random_params()), 1)
    optimizer = build("AdamW", params := random_params())
    set_grads(params, 0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_bits(params, expected)


def test_the_number_of_threads_changes_no_bit():
    threads, results = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(train(build("LAMB", random_params(shapes=[(512, 1024)])), 2))
        assert torch.get_num_threads() == count
    assert same_bits(results[0], results[1])


@pytest.mark.parametrize("rule", RULES)
def test_a_step_allocates_nothing_that_grows_with_the_parameters(rule):
    params = [
        constant_param(1, (512, 1024), torch.bfloat16),
        torch.nn.Parameter(torch.ones(64, 512, 3, 3).to(memory_format=torch.channels_last)),
    ]
    optimizer = build(rule, params, max_grad_norm=1.0, percentile_clipping=5)
    step_with(optimizer, 1)
    step_with(optimizer, 1, steps=0)  # new gradients
    torch_bytes, python_bytes = allocated_in(optimizer.step)
    assert torch_bytes == 0
    assert python_bytes < 20_000


def test_a_gradient_in_another_layout_costs_one_copy():
    param = torch.nn.Parameter(torch.ones(512, 1024).T)
    train(optimizer := build("AdamW", [param]), 1)
    assert allocated_in(optimizer.step)[0] == param.nbytes
