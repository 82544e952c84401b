"""The rules that torch.optim lacks, against their papers in float64.

Each reference takes the weight, the gradient, the step's number, a dict of state and the group,
and returns the new weight.
"""

import collections
import math

import pytest
import torch
from support import build, noise, params_of, random_params, relative_error


def average(state, key, value, beta):
    state[key] = beta * state[key] + (1 - beta) * value
    return state[key]


def adam_moments(g, t, state, group):
    beta1, beta2 = group["betas"][:2]
    m = average(state, "m", g, beta1) / (1 - beta1**t)
    v = average(state, "v", g * g, beta2) / (1 - beta2**t)
    return m, v


def stable_adamw(w, g, t, state, group):
    m, v = adam_moments(g, t, state, group)
    rms = (g * g / v.clamp_min(group["eps"] ** 2)).mean().sqrt()
    lr = group["lr"] / max(1, rms / group["clip_thresh"])
    return w - lr * (m / (v.sqrt() + group["eps"]) + group["weight_decay"] * w)


def lion(w, g, t, state, group):
    beta1, beta2 = group["betas"]
    direction = (beta1 * state["m"] + (1 - beta1) * g).sign()
    average(state, "m", g, beta2)
    return w - group["lr"] * (direction + group["weight_decay"] * w)


def ademamix(w, g, t, state, group):
    alpha, (beta1, _, beta3) = group["alpha"], group["betas"]
    if group["t_alpha"]:
        alpha *= min(1, t / group["t_alpha"])
    if group["t_beta3"] and t < group["t_beta3"]:
        done, start, end = t / group["t_beta3"], math.log(beta1), math.log(beta3)
        beta3 = math.exp(start * end / ((1 - done) * end + done * start))
    m, v = adam_moments(g, t, state, group)
    direction = (m + alpha * average(state, "slow", g, beta3)) / (v.sqrt() + group["eps"])
    return w - group["lr"] * (direction + group["weight_decay"] * w)


def lamb(w, g, t, state, group):
    m, v = adam_moments(g, t, state, group)
    update = m / (v.sqrt() + group["eps"]) + group["weight_decay"] * w
    return w - group["lr"] * w.norm() / update.norm() * update


def lars(w, g, t, state, group):
    decay, momentum = group["weight_decay"], group["momentum"]
    trust = group["trust_coefficient"] * w.norm() / (g.norm() + decay * w.norm())
    g = trust * (g + decay * w)
    state["m"] = momentum * state["m"] + (1 - group["dampening"]) * g if t > 1 else g
    return w - group["lr"] * (g + momentum * state["m"] if group["nesterov"] else state["m"])


COMMON = {"lr": 0.02, "weight_decay": 0.3}
ADAM = COMMON | {"betas": (0.8, 0.95), "eps": 0.1}
CASES = [
    ("StableAdamW", stable_adamw, {}),
    ("StableAdamW", stable_adamw, ADAM | {"clip_thresh": 0.7}),
    ("Lion", lion, {"lr": 0.02}),
    ("Lion", lion, COMMON | {"betas": (0.5, 0.8), "maximize": True}),
    ("AdEMAMix", ademamix, {}),
    ("AdEMAMix", ademamix, ADAM | {"betas": (0.8, 0.9, 0.99), "alpha": 2.5}),
    ("AdEMAMix", ademamix, {"t_alpha": 7, "t_beta3": 11, "betas": (0.8, 0.9, 0.99)}),
    ("LAMB", lamb, {}),
    ("LAMB", lamb, ADAM),
    ("LARS", lars, {}),
    ("LARS", lars, {"momentum": 0, "trust_coefficient": 0.02}),
    ("LARS", lars, {"dampening": 0.4, "weight_decay": 0.3}),
    ("LARS", lars, {"nesterov": True, "weight_decay": 0.3}),
]


@pytest.mark.parametrize(
    ("dtype", "bits", "bound"),
    [(torch.float64, 32, 1e-11), (torch.float32, 32, 1e-4), (torch.float32, 8, 0.06)],
)
@pytest.mark.parametrize(("rule", "reference", "options"), CASES)
def test_rule_follows_its_paper(device, rule, reference, options, dtype, bits, bound):
    optimizer = build(rule, random_params(dtype), optim_bits=bits, **options)
    group = optimizer.param_groups[0] | options
    expected = random_params(torch.float64)
    states = [collections.defaultdict(float) for _ in expected]
    for t in range(1, 31):
        for i, param in enumerate(params_of(optimizer)):
            # The spike is for StableAdamW to clip.
            grad = (noise(param.shape, 100 * t + i) + 0.3) * (10 if t == 9 else 1)
            param.grad = grad.to(dtype)
            g = -grad.double() if group["maximize"] else grad.double()
            expected[i] = reference(expected[i].detach(), g, t, states[i], group)
        optimizer.step()
    assert relative_error(params_of(optimizer), expected, random_params()) < bound


def test_lamb_without_adam_w_mode_adds_the_decay_to_the_gradient():
    optimizer = build("LAMB", random_params(torch.float64, [(50,)]), adam_w_mode=False, **ADAM)
    (param,) = params_of(optimizer)
    start, param.grad = param.detach().clone(), noise((50,), 1).double()
    optimizer.step()
    state, group = collections.defaultdict(float), ADAM | {"weight_decay": 0}
    torch.testing.assert_close(param, lamb(start, param.grad + 0.3 * start, 1, state, group))
