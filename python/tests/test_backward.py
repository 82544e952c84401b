"""Stepping in backward."""

import pytest
import torch
from support import build, loss_of, same_bits, small_model, snapshot

import optim8

pytestmark = pytest.mark.usefixtures("device")


def prepared(rule="AdamW", **options):
    model = small_model()
    model[2].bias.requires_grad_(False)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.01}]
    return model, build(rule, groups, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", ["AdamW", "LAMB", "SGD"])
def test_it_gives_the_bits_of_ordinary_steps(rule):
    results = []
    for in_backward in (True, False):
        model, optimizer = prepared(rule, percentile_clipping=5)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        if in_backward:
            optim8.step_in_backward(optimizer)
        for _ in range(5):
            loss_of(model).backward()
            if not in_backward:
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
        results.append(snapshot(optimizer))
    assert same_bits(*results)


def test_one_gradient_exists_at_a_time():
    model, optimizer = prepared()
    alive = []
    for param in (model[0].weight, model[0].bias, model[2].weight):
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(each.grad is not None for each in model.parameters()))
        )
    with optim8.step_in_backward(optimizer):
        loss_of(model).backward()
    assert alive == [1, 1, 1]
    assert all(param.grad is None for param in model.parameters())


def test_a_step_afterwards_does_nothing_and_leaving_restores_ordinary_steps():
    model, optimizer = prepared()
    with optim8.step_in_backward(optimizer):
        loss_of(model).backward()
        before = snapshot(optimizer)
        optimizer.step()
    loss_of(model).backward()
    assert same_bits(snapshot(optimizer), before)
    optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 2


def test_it_goes_on_after_a_load():
    model, optimizer = prepared()
    with optim8.step_in_backward(optimizer):
        loss_of(model).backward()
        optimizer.load_state_dict(optimizer.state_dict())
        for group in optimizer.param_groups:
            group["lr"] = 0
        before = model[0].weight.detach().clone()
        loss_of(model).backward()
    assert same_bits([model[0].weight], [before])
    assert optimizer.state[model[0].weight]["step"] == 2


@pytest.mark.parametrize("key", ["max_grad_norm", "skip_nonfinite", "loss_scale"])
def test_options_that_need_all_gradients_are_refused(key):
    with pytest.raises(ValueError, match=key):
        optim8.step_in_backward(prepared(**{key: 1})[1])


def test_a_parameter_swapped_afterwards_is_not_passed_over_in_silence():
    model, optimizer = prepared()
    optim8.step_in_backward(optimizer)
    optimizer.param_groups[0]["params"].reverse()
    with pytest.raises(RuntimeError, match="step_in_backward"):
        loss_of(model).backward()
