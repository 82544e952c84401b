"""State dicts, copies and pickles of one process."""

import copy
import pickle

import pytest
import torch
from support import (
    DTYPES,
    RULES,
    build,
    constant_param,
    params_of,
    random_params,
    same_bits,
    snapshot,
    step_with,
    through_file,
    train,
)

import optim8

pytestmark = pytest.mark.usefixtures("device")


def resumed(rule, optimizer, **options):
    params = [torch.nn.Parameter(each.detach().clone()) for each in params_of(optimizer)]
    other = build(rule, params, **options)
    other.load_state_dict(through_file(optimizer.state_dict(), map_location="cpu"))
    return other


def assert_continue_alike(one, other):
    train(one, range(5, 10))
    train(other, range(5, 10))
    assert same_bits(snapshot(one), snapshot(other))


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", RULES)
def test_resuming_is_bit_exact(rule, dtype, bits):
    train(optimizer := build(rule, random_params(dtype), optim_bits=bits), 5)
    assert_continue_alike(resumed(rule, optimizer), optimizer)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("AdamW", {"betas": (0.9, 0.95)}),
        ("AdamW", {"lr": torch.tensor(0.01)}),
        ("AdamW", {"codec": "dynamic"}),
        ("AdamW", {"amsgrad": True}),
        ("AdamW", {"rounding": "residual8"}),
        ("AdamW", {"rounding": "residual16"}),
        ("AdamW", {"percentile_clipping": 5, "max_grad_norm": 70.0, "seed": 2**63 + 1}),
        ("AdamW", {"dynamic_loss_scale": True, "growth_interval": 3}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("SGD", {"momentum": 0}),
    ],
)
def test_the_saved_options_win(rule, options):
    train(optimizer := build(rule, random_params(torch.bfloat16), **options), 5)
    other = resumed(rule, optimizer, optim_bits=32)
    assert_continue_alike(other, optimizer)
    assert other.loss_scale == optimizer.loss_scale


def test_a_loaded_state_is_converted_on_request():
    train(optimizer := build("AdamW", random_params()), 5)
    other = resumed("AdamW", optimizer)
    other.param_groups[0]["optim_bits"] = 32
    state = other.state[train(other, [5])[0]]
    assert (state["exp_avg"].dtype, state["step"]) == (torch.float32, 6)


def test_the_state_dict_stays_8_bit():
    param = constant_param(shape=(256, 1024), dtype=torch.bfloat16)
    step_with(optimizer := build("AdamW", [param]), 1)
    state = resumed("AdamW", optimizer).state_dict()["state"][0]
    assert state["exp_avg_codes"].dtype == state["exp_avg_sq_codes"].dtype == torch.uint8
    assert sum(each.nbytes for each in state.values() if torch.is_tensor(each)) < 2.04 * 2**18


@pytest.mark.parametrize("step", [257, 2**24 + 1])
def test_the_step_count_stays_exact(step):
    step_with(optimizer := build("AdamW", [constant_param(dtype=torch.bfloat16)]), 1)
    optimizer.state[params_of(optimizer)[0]]["step"].fill_(step)
    step_with(other := resumed("AdamW", optimizer), 1)
    assert other.state[params_of(other)[0]]["step"].item() == step + 1


def test_a_loaded_dict_is_not_written_to():
    train(optimizer := build("AdamW", random_params()), 2)
    saved = through_file(optimizer.state_dict())
    before = copy.deepcopy(saved)
    optimizer.load_state_dict(saved)
    train(optimizer, 2)
    assert same_bits([saved["state"][0]["scales"]], [before["state"][0]["scales"]])
    assert saved["state"][0]["step"] == 2


def test_loading_rolls_a_running_optimizer_back():
    train(optimizer := build("AdamW", random_params()), 5)
    other, saved = resumed("AdamW", optimizer), through_file(optimizer.state_dict())
    train(optimizer, 3)
    optimizer.load_state_dict(saved)
    for param, earlier in zip(params_of(optimizer), params_of(other), strict=True):
        param.data.copy_(earlier)
    assert_continue_alike(optimizer, other)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: state.update(scales=state["scales"][:, 1:]), "scales"),
        (lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].flatten()), "shape"),
        (lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].float()), "cast"),
        (lambda state: state.update(format=3), "format 3"),
        (lambda state: state.pop("step"), "step"),
    ],
    ids=["truncated", "another shape", "cast", "newer", "incomplete"],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(spoil, cause):
    train(optimizer := build("AdamW", random_params()), 2)
    saved = through_file(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    spoil(saved["state"][2])
    train(optimizer, range(2, 5))
    other = resumed("AdamW", optimizer)
    with pytest.raises(ValueError, match=f"parameter 2 of group 0.*{cause}"):
        optimizer.load_state_dict(saved)
    assert_continue_alike(optimizer, other)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
@pytest.mark.parametrize("kind", [optim8.Adam8bit, optim8.LAMB])
def test_a_copy_goes_on_alike_and_on_its_own(kind, duplicate):
    optimizer = kind(random_params(torch.bfloat16), dynamic_loss_scale=True, growth_interval=3)
    assert type(duplicate(optimizer)) is kind  # before there is any state
    train(optimizer, 5)
    other, before = duplicate(optimizer), snapshot(optimizer)
    train(duplicate(optimizer), 1)
    assert same_bits(snapshot(optimizer), before)
    assert_continue_alike(other, optimizer)
    assert other.loss_scale == optimizer.loss_scale


def test_the_training_loop_keeps_zero_grad_and_can_add_groups():
    params = [torch.nn.Parameter(torch.ones(4))]
    optimizer = optim8.SGD(params, zero_grad=True)
    optimizer.load_state_dict(optim8.SGD(params, seed=3).state_dict())
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(4))]})
    assert [(each["seed"], each["zero_grad"]) for each in optimizer.param_groups] == [(3, True)] * 2


@pytest.mark.parametrize("key", ["residual", "history"])
def test_a_part_that_a_loader_passed_over_is_missed(key):
    param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = optim8.AdamW8bit([param], rounding="residual16", percentile_clipping=5)
    optimizer.step()
    saved = optimizer.state_dict()
    del saved["state"][0][key]
    with pytest.raises(ValueError, match=f"saved {key} did not arrive"):
        optimizer.load_state_dict(saved)


def test_exchange_with_torch_keeps_adamw_decoupled_and_fused():
    params = [torch.nn.Parameter(torch.ones(4))]
    optimizer = optim8.AdamW(params, fused=True)
    assert optimizer.export_state_dict("torch")["param_groups"][0]["fused"]
    optimizer.load_state_dict(torch.optim.Adam(params, weight_decay=0.5).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_a_state_dict_may_be_stepped_before_it_is_saved():
    param = constant_param()
    param.grad = torch.randn(4096)
    (optimizer := optim8.AdamW8bit([param])).step()
    live = optimizer.state_dict()
    optimizer.step()
    (resumed := optim8.AdamW8bit([param])).load_state_dict(live)
    assert resumed.state[param]["step"] == 2
