"""State dicts to and from the real bitsandbytes."""

import contextlib
import copy

import pytest
import torch
from shards import Tensors, assert_moved_alike, assert_same, train, weights_of
from torch import nn

import optim8

bitsandbytes = pytest.importorskip("bitsandbytes")

RULES = {
    "Adam": {"lr": 3e-3, "weight_decay": 0.1},
    "AdamW": {"lr": 3e-3, "betas": (0.9, 0.95)},
    "AdEMAMix": {"lr": 2e-3, "betas": (0.9, 0.999, 0.99), "t_alpha": 50, "t_beta3": 50},
    "Lion": {"lr": 2e-3, "weight_decay": 0.1},
    "RMSprop": {"lr": 2e-3, "alpha": 0.9, "weight_decay": 1e-3},
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-3},
    "Adagrad": {"lr": 5e-3, "weight_decay": 1e-3},
    "LAMB": {"lr": 2e-2, "weight_decay": 0.01},
    "LARS": {"lr": 0.5, "momentum": 0.9},
}
OTHER_RULE = ("LAMB", "LARS")
SAME_RULE = [name for name in RULES if name not in OTHER_RULE]
WRAPPED = "__bnb_optimizer_quant_state__"
TURN, END = 40, 60


def _built(library, model, name, bits):
    like_theirs = {"decoupled_weight_decay": True} if (library, name) == (optim8, "Adam") else {}
    return getattr(library, f"{name}{bits}bit")(model.parameters(), **RULES[name], **like_theirs)


def _taken_over(optimizer, model, name, bits):
    """The other library's optimizer, with none of the run's options but those that it loads."""
    required = {"lr": 7.0} | ({"momentum": 0.5} if name in ("SGD", "LARS") else {})
    is_ours = isinstance(optimizer, optim8.Optimizer)
    library = bitsandbytes.optim if is_ours else optim8
    successor = getattr(library, f"{name}{bits}bit")(model.parameters(), **required)
    with pytest.warns(match="trust ratio") if name in OTHER_RULE else contextlib.nullcontext():
        saved = optimizer.export_state_dict("bitsandbytes") if is_ours else optimizer.state_dict()
        successor.load_state_dict(saved)
    return successor


def _inputs_and_labels(count, seed):
    teacher = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    inputs = torch.randn(count, 256, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs @ teacher).argmax(1)


def _learn(model, optimizer, steps):
    """The held-out loss after each step."""
    held_out, answers = _inputs_and_labels(512, 1)
    losses = []
    for step in steps:
        inputs, labels = _inputs_and_labels(128, 2 + step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        with torch.no_grad():
            losses.append(nn.functional.cross_entropy(model(held_out), answers))
    return torch.stack(losses)


@pytest.mark.parametrize("first", [bitsandbytes.optim, optim8], ids=["import", "export"])
@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("name", RULES)
def test_training_goes_on_with_no_jump_in_loss(name, bits, first, request):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(256, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)
    )
    optimizer = _built(first, model, name, bits)
    before = _learn(model, optimizer, range(TURN))
    moved, restarted = copy.deepcopy(model), copy.deepcopy(model)
    after = _learn(moved, _taken_over(optimizer, moved, name, bits), range(TURN, END))
    if name in OTHER_RULE:
        if (name, bits, first) == ("LAMB", 8, optim8):
            reason = "bitsandbytes' LAMB8bit has no trust ratio, so this lr is far too high for it"
            request.applymarker(
                pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError)
            )
        assert after.max() < 1.05 * before[-1]
        assert after[-1] < before[-1]
        return
    unbroken = _learn(model, optimizer, range(TURN, END))
    without_state = _learn(restarted, _built(first, restarted, name, bits), range(TURN, END))
    gap, gap_without_state = ((each / unbroken - 1).abs().max() for each in (after, without_state))
    assert unbroken[-1] < 0.8 * before[0]
    is_coarse = bits == 8 or name == "Lion"  # a last bit can flip the sign of Lion's update
    assert gap < min(0.005 if is_coarse else 1e-5, gap_without_state / 10)


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        ("SGD", {"dampening": 0.5}),
        ("SGD", {"nesterov": True}),
        ("RMSprop", {"momentum": 0.9}),
        ("Adam", {"amsgrad": True, "betas": (0.9, 0.5)}),
    ],
    ids=str,
)
def test_options_that_bitsandbytes_ignores_stay_off(name, ignored):
    model = Tensors()
    theirs = getattr(bitsandbytes.optim, name)(model.parameters(), **RULES[name] | ignored)
    train(model, theirs, range(3))
    start, moved = weights_of(model), copy.deepcopy(model)
    train(moved, _taken_over(theirs, moved, name, 32), range(3, 8))
    train(model, theirs, range(3, 8))
    assert_moved_alike(weights_of(moved), weights_of(model), start, 1e-3)


@pytest.mark.parametrize("name", SAME_RULE)
def test_a_state_dict_from_before_the_first_step_carries_the_options(name):
    model, moved = Tensors(), Tensors()
    theirs = getattr(bitsandbytes.optim, name)(model.parameters(), **RULES[name])
    train(moved, _taken_over(theirs, moved, name, 32), range(3))
    train(model, theirs, range(3))
    assert_moved_alike(weights_of(moved), weights_of(model), weights_of(Tensors()), 1e-3)


def _stored(values, number, block_size):
    """One array as bitsandbytes stores it, and the values that it then stands for. Without a block
    size, as block_wise=False did."""
    qmap = bitsandbytes.functional.create_dynamic_map(signed=number == 1)
    blocks = values.flatten().split(block_size or values.numel())
    absmax = torch.stack([block.abs().max() for block in blocks])
    scales = torch.cat([top.expand(len(block)) for top, block in zip(absmax, blocks, strict=True)])
    codes = ((values.flatten() / scales)[:, None] - qmap).abs().argmin(1)
    entries = {f"state{number}": codes.byte().view(values.shape), f"qmap{number}": qmap}
    if block_size:
        entries[f"absmax{number}"] = absmax
    else:
        entries |= {f"max{number}": absmax, f"new_max{number}": torch.zeros(1)}
    return entries, (qmap[codes] * scales).view(values.shape)


def _adam_state_dict(state):
    group = {"params": [0], "lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    return {"state": {0: state}, "param_groups": [group]}


@pytest.mark.parametrize(
    ("block_size", "wrapped"), [(2048, False), (None, False), (256, False), (256, True)]
)
def test_each_releases_layout_decodes_exactly(block_size, wrapped):
    generator = torch.Generator().manual_seed(0)
    grad = torch.randn(17, 300, generator=generator) * torch.linspace(1, 3, 17)[:, None]
    first, exp_avg = _stored(grad / 10, 1, block_size)
    second, exp_avg_sq = _stored(grad**2 + 1, 2, block_size)
    entries = first | second | {"gnorm_vec": torch.ones(100)}
    saved = _adam_state_dict({"step": 123} | ({WRAPPED: entries} if wrapped else entries))
    param = nn.Parameter(torch.zeros_like(grad))
    ours = optim8.Adam32bit([param])
    ours.load_state_dict(saved)
    expected = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "step": torch.tensor(123)}
    assert_same({key: ours.state[param][key] for key in expected}, expected)


def _ademamix_state(averages, squares, on_gpu):
    """The GPU kernel finds the scale of the slow average's element i at (n + i) // 256."""
    size, blocks = squares.numel(), -(-squares.numel() // 256)
    qmap = bitsandbytes.functional.create_dynamic_map()
    block = torch.arange(size) // 256
    words = torch.cat([block, block + (size // 256 if on_gpu else blocks)])
    values = averages.flatten()
    absmax = torch.zeros(2 * blocks).scatter_reduce(0, words, values.abs(), "amax")
    codes = ((values / absmax[words]).nan_to_num()[:, None] - qmap).abs().argmin(1)
    first = {"state1": codes.byte().view_as(averages), "qmap1": qmap, "absmax1": absmax.view(2, -1)}
    state = {"step": 9} | first | _stored(squares, 2, 256)[0]
    return state, (qmap[codes] * absmax[words]).view_as(averages)


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("unused_rows", [0, 3])
@pytest.mark.parametrize("shape", [(101, 250), (100, 256), (4097, 1)])
def test_ademamix_scales_are_found_where_either_kernel_keeps_them(shape, unused_rows, on_gpu):
    sizes = torch.rand(shape[0], 1).mul(4).exp()
    sizes[len(sizes) - unused_rows :] = 0
    averages = torch.randn(2, *shape) * sizes
    state, expected = _ademamix_state(averages, sizes.expand(shape) ** 2, on_gpu)
    saved = _adam_state_dict(state)
    saved["param_groups"][0]["betas"] += (0.9999,)
    ours = optim8.AdEMAMix32bit([param := nn.Parameter(torch.zeros(shape))])
    ours.load_state_dict(saved)
    assert_same([ours.state[param][key] for key in ("exp_avg", "exp_avg_slow")], list(expected))

    ours.param_groups[0]["optim_bits"] = 8
    exported = ours.export_state_dict("bitsandbytes")["state"][0]
    values = exported["state1"]
    if values.dtype == torch.uint8:  # read as the GPU kernel does
        index = torch.arange(values.numel())
        assert param.numel() % 256 == 0
        values = (
            exported["qmap1"][values.flatten().int()] * exported["absmax1"].flatten()[index >> 8]
        )
    assert (values.flatten() - expected.flatten()).norm() < 0.03 * expected.norm()


def test_a_second_moment_that_was_rounded_to_zero_causes_no_spike():
    grad = torch.full((4096,), 1e-4).index_fill(0, torch.arange(0, 4096, 256), 1)
    (first, _), (second, exp_avg_sq) = _stored(grad / 10, 1, 256), _stored(grad**2 / 1000, 2, 256)
    assert exp_avg_sq[1] == 0
    param = nn.Parameter(torch.zeros(4096))
    ours = optim8.AdamW8bit([param])
    ours.load_state_dict(_adam_state_dict({"step": 1} | first | second))
    param.grad = torch.zeros(4096)
    ours.step()
    assert param.abs().max() < 2e-3


def test_the_raw_momentum_of_lars_causes_no_spike():
    model = Tensors()
    theirs = bitsandbytes.optim.LARS32bit(model.parameters(), lr=1, momentum=0.9)
    train(model, theirs, range(5))
    start = weights_of(model)
    train(model, _taken_over(theirs, model, "LARS", 32), range(1))
    for name, weight in weights_of(model).items():
        assert 0 < (weight - start[name]).norm() < 0.02 * start[name].norm()


@pytest.mark.parametrize("bits", [8, 32])
def test_each_element_of_a_channels_last_weight_keeps_its_state(bits):
    def parameter():
        return nn.Parameter(torch.zeros(16, 32, 3, 3).to(memory_format=torch.channels_last))

    param, grad = parameter(), torch.linspace(1, 9, 4608).view(16, 32, 3, 3)
    param.grad = grad
    theirs = bitsandbytes.optim.SGD([param], 0.1, 0.9, optim_bits=bits)
    theirs.step()
    ours = optim8.SGD([parameter()], optim_bits=bits)
    with pytest.warns(match="non-contiguous"):
        ours.load_state_dict(theirs.state_dict())
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = torch.zeros_like(grad)
    theirs = bitsandbytes.optim.SGD([param], 0.1, 0.9, optim_bits=bits)
    theirs.load_state_dict(ours.export_state_dict("bitsandbytes"))
    theirs.step()
    torch.testing.assert_close(param.data, -0.09 * grad, rtol=0.05, atol=0)


@pytest.mark.parametrize("name", RULES)
def test_an_export_has_the_entries_that_bitsandbytes_makes(name):
    def outline(optimizer):
        return [
            {
                key: (value.shape, value.dtype) if torch.is_tensor(value) else value
                for key, value in optimizer.state[param].items()
            }
            for param in model.parameters()
        ]

    model = Tensors(torch.bfloat16)
    theirs, ours = (_built(library, model, name, 8) for library in (bitsandbytes.optim, optim8))
    train(model, theirs, range(2))
    train(model, ours, range(2))
    successor = _taken_over(ours, model, name, 8)
    for param, exported, made in zip(
        model.parameters(), outline(successor), outline(theirs), strict=True
    ):
        if name == "AdEMAMix" and param.numel() % 256:
            made = {key: made[key] for key in ("step", "state1", "state2")}
            made |= {key: (made[key][0], torch.float32) for key in ("state1", "state2")}
        assert exported == made
    qmaps = [each.state[model.even]["qmap1"] for each in (successor, theirs)]
    torch.testing.assert_close(*qmaps, rtol=4 * torch.finfo().eps, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "lacking"),
    [
        ("Adam", {"amsgrad": True}, "amsgrad"),
        ("Adam", {"maximize": True}, "maximize"),
        ("Adam", {"weight_decay": 0.1}, "decoupled_weight_decay=False"),
        ("RMSprop", {"momentum": 0.9}, "momentum"),
        ("RMSprop", {"centered": True}, "centered"),
        ("SGD", {}, "sgd without momentum"),
        ("SGD", {"momentum": 0.9, "nesterov": True}, "nesterov"),
        ("SGD", {"momentum": 0.9, "dampening": 0.1}, "dampening"),
        ("Adagrad", {"lr_decay": 0.1}, "lr_decay"),
        ("Adagrad", {"initial_accumulator_value": 0.1}, "initial_accumulator_value"),
    ],
    ids=str,
)
def test_what_bitsandbytes_lacks_is_not_exported(name, options, lacking):
    ours = getattr(optim8, name)(Tensors().parameters(), **options)
    with pytest.raises(ValueError, match=f"bitsandbytes has no {lacking}"):
        ours.export_state_dict("bitsandbytes")
