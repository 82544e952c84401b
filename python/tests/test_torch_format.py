"""State dicts to and from torch.optim."""

import copy

import pytest
import torch
from shards import Tensors, assert_moved_alike, assert_same, train, weights_of
from support import through_file

import optim8

RULES = [
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
    ("Adam", {"amsgrad": True, "maximize": True, "betas": (0.8, 0.5)}),
    ("AdamW", {"weight_decay": 0.5, "eps": 1e-3}),
    ("RMSprop", {"alpha": 0.9}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 5.0}),
]


def _there_and_back(model, name, options, bits, turns):
    """The second and third optimizer are built with defaults, so the options have to travel too."""
    first = getattr(torch.optim, name)(model.parameters(), lr=0.02, **options)
    train(model, first, range(turns[0]))
    ours = getattr(optim8, name)(model.parameters(), optim_bits=bits)
    ours.load_state_dict(through_file(first.state_dict()))
    train(model, ours, range(*turns))
    last = getattr(torch.optim, name)(model.parameters())
    last.load_state_dict(through_file(ours.export_state_dict("torch")))
    train(model, last, range(turns[1], 15))


@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "bits", "turns", "tolerance"),
    [
        (torch.float32, 32, (5, 10), 1e-4),
        (torch.float32, 8, (5, 10), 0.02),
        (torch.float64, 32, (5, 10), 1e-12),
        (torch.float32, 32, (0, 0), 1e-4),
    ],
    ids=["32-bit", "8-bit", "f64", "before the first step"],
)
def test_a_run_passes_through_unchanged(name, options, dtype, bits, turns, tolerance):
    model, reference = Tensors(dtype), Tensors(dtype)
    train(reference, getattr(torch.optim, name)(reference.parameters(), 0.02, **options), range(15))
    _there_and_back(model, name, options, bits, turns)
    start = weights_of(Tensors(dtype))
    assert_moved_alike(weights_of(model), weights_of(reference), start, tolerance)


def test_ten_steps_on_each_side():
    param = torch.nn.Parameter(torch.zeros(4096))
    param.grad = torch.ones(4096)
    saved = None
    for kind in (torch.optim.AdamW, optim8.AdamW8bit, torch.optim.AdamW):
        optimizer = kind([param], weight_decay=0)
        if saved:
            optimizer.load_state_dict(saved)
        for _ in range(10):
            optimizer.step()
        if kind is optim8.AdamW8bit:
            assert optimizer.state[param]["exp_avg_codes"].dtype == torch.uint8
            saved = optimizer.export_state_dict("torch")
        else:
            saved = optimizer.state_dict()
    assert saved["state"][0]["step"] == 30
    torch.testing.assert_close(param.data, torch.full_like(param, -0.03), rtol=0.01, atol=0)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_bf16_state_is_widened_and_comes_back(name, options):
    model = Tensors(torch.bfloat16)
    first = getattr(torch.optim, name)(model.parameters(), **options)
    train(model, first, range(5))
    ours = getattr(optim8, name)(model.parameters())
    ours.load_state_dict(first.state_dict())
    assert all(
        value.dtype != torch.bfloat16
        for state in ours.state.values()
        for value in state.values()
        if torch.is_tensor(value)
    )
    last = getattr(torch.optim, name)(model.parameters())
    last.load_state_dict(ours.export_state_dict("torch"))
    for param, state in first.state.items():
        assert_same({key: last.state[param][key] for key in state}, state)


def test_each_element_of_a_channels_last_weight_keeps_its_state():
    param = torch.nn.Parameter(torch.zeros(16, 32, 3, 3).to(memory_format=torch.channels_last))
    param.grad = torch.randn(param.shape, generator=torch.Generator().manual_seed(0))
    theirs, ours = torch.optim.Adam([param]), optim8.Adam8bit([param])
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    exported = ours.export_state_dict("torch")["state"][0]
    torch.testing.assert_close(exported["exp_avg"], param.grad / 10, rtol=0.05, atol=1e-6)


def test_neither_side_shares_memory_with_the_other():
    model = Tensors()
    theirs, ours = torch.optim.Adam(model.parameters()), optim8.Adam(model.parameters())
    train(model, theirs, range(2))
    ours.load_state_dict(theirs.state_dict())
    handed_over = [theirs.state_dict(), ours.export_state_dict("torch")]
    before = copy.deepcopy(handed_over)
    train(model, ours, range(2))
    assert_same(handed_over, before)


def test_a_step_count_past_float32_is_exported_exactly():
    model = Tensors()
    ours = optim8.Adam8bit(model.parameters())
    train(model, ours, range(1))
    ours.state[model.even]["step"].fill_(2**24 + 1)
    theirs = torch.optim.Adam(model.parameters())
    theirs.load_state_dict(ours.export_state_dict("torch"))
    train(model, theirs, range(1))
    assert theirs.state[model.even]["step"].item() == 2**24 + 2


def test_what_torch_lacks_is_not_exported():
    ours = optim8.SGD(Tensors().parameters(), weight_decay=0.1, decoupled_weight_decay=True)
    with pytest.raises(ValueError, match="no decoupled_weight_decay for sgd"):
        ours.export_state_dict("torch")
    with pytest.raises(ValueError, match="target='jax'"):
        ours.export_state_dict("jax")


def test_an_export_names_the_options_that_it_leaves_out():
    param = torch.nn.Parameter(torch.ones(4))
    optimizer = optim8.AdamW8bit([param], max_grad_norm=1.0, percentile_clipping=5)
    with pytest.warns(UserWarning, match="leaves out max_grad_norm, percentile_clipping$"):
        optimizer.export_state_dict("torch")


def test_an_empty_parameter_is_exported():
    params = [torch.nn.Parameter(torch.ones(size)) for size in (0, 4)]
    ours, theirs = optim8.Adagrad8bit(params, lr=0.5), torch.optim.Adagrad(params)
    theirs.load_state_dict(ours.export_state_dict("torch"))
    for param in params:
        param.grad = torch.ones_like(param)
    theirs.step()
    assert params[1].tolist() == [0.5] * 4


@pytest.mark.parametrize("bits", [8, 32])
def test_a_square_avg_that_is_assigned_to_centered_rmsprop_is_used(bits):
    params = [torch.nn.Parameter(torch.zeros(4096)) for _ in range(2)]
    ours = optim8.RMSprop(params[:1], centered=True, optim_bits=bits)
    for optimizer, param in zip(
        (ours, torch.optim.RMSprop(params[1:], centered=True)), params, strict=True
    ):
        param.grad = torch.ones(4096)
        optimizer.step()
        optimizer.state[param]["square_avg"] = torch.full((4096,), 100.0)
        optimizer.step()
    torch.testing.assert_close(*params, rtol=1e-3, atol=0)
