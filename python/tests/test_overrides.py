"""Options for single parameters, beside groups that have them and beside bitsandbytes."""

import copy
import gc
import pickle
import weakref

import bitsandbytes
import pytest
import torch
from support import (
    params_of,
    random_params,
    relative_error,
    same_bits,
    set_grads,
    through_file,
    train,
)
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import optim8

LIBRARIES = {"optim8": (optim8, optim8.nn), "bitsandbytes": (bitsandbytes.optim, bitsandbytes.nn)}
SHAPES = [(16, 300)] * 3
CONFIG = {"optim_bits": 32, "lr": 0.01, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3}


@pytest.fixture(autouse=True)
def _without_overrides():
    managers = [optim.GlobalOptimManager.get_instance() for optim, _ in LIBRARIES.values()]
    for manager in managers:
        manager.initialize()
    yield
    for manager in managers:
        manager.initialize()


@pytest.fixture(params=LIBRARIES)
def library(request):
    return request.param


@pytest.fixture
def manager(library):
    return LIBRARIES[library][0].GlobalOptimManager.get_instance()


def new_params():
    return random_params(shapes=SHAPES)


def as_a_group(config, steps=4):
    """The weights after a run in which the middle parameter's group has these options."""
    first, middle, last = new_params()
    groups = [{"params": [first]}, {"params": [middle], **config}, {"params": [last]}]
    return train(optim8.AdamW8bit(groups), steps)


def have_codes(optimizer):
    return ["scales" in optimizer.state[each] for each in params_of(optimizer)]


@pytest.mark.parametrize("is_before", [False, True])
def test_an_override_does_what_a_group_does(manager, is_before):
    params = new_params()
    if is_before:
        manager.override_config(params[1], key_value_dict=dict(CONFIG))
    optimizer = optim8.AdamW8bit(params)
    if not is_before:
        manager.register_parameters(params)
        for key, value in CONFIG.items():
            manager.override_config([params[1]], key, value)
    assert same_bits(train(optimizer, 4), as_a_group(CONFIG))
    assert len(optimizer.param_groups) == 1


def test_it_steps_as_bitsandbytes_does_under_a_schedule():
    manager, runs = bitsandbytes.optim.GlobalOptimManager.get_instance(), []
    for kind in (optim8.AdamW32bit, bitsandbytes.optim.AdamW32bit):
        optimizer = kind(params := new_params(), lr=3e-3)
        manager.override_config(params[0], "eps", 1.0)
        manager.override_config(params[1], "lr", 1e-3)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(4):
            train(optimizer, [step])
            schedule.step()
        runs.append(params)
    assert relative_error(*runs, new_params()) < 1e-3


def test_an_override_may_change_between_steps(manager):
    optimizer = optim8.AdamW8bit(params := new_params())
    train(optimizer, 2)
    manager.override_config(params[1], key_value_dict={"lr": 0.0, "optim_bits": 32})
    before = params[1].detach().clone()
    assert same_bits(train(optimizer, 2)[1:2], [before])
    assert have_codes(optimizer) == [True, False, True]
    manager.initialize()
    assert not same_bits(train(optimizer, 1)[1:2], [before])
    assert have_codes(optimizer) == [True] * 3


def test_it_holds_when_stepping_in_backward(manager):
    optimizer = optim8.AdamW8bit(params := new_params())
    manager.override_config(params[1], key_value_dict=dict(CONFIG))
    with optim8.step_in_backward(optimizer):
        for step in range(4):
            set_grads(stand_ins := new_params(), step)
            torch.autograd.backward(params, [each.grad for each in stand_ins])
    assert same_bits(params, as_a_group(CONFIG))


def test_clipping_covers_overridden_parameters_too(manager):
    first, middle, last = new_params()
    groups = [{"params": [first]}, {"params": [middle], **CONFIG}, {"params": [last]}]
    expected = train(optim8.AdamW8bit(groups, max_grad_norm=0.1), 4)
    manager.override_config((params := new_params())[1], key_value_dict=dict(CONFIG))
    assert same_bits(train(optim8.AdamW8bit(params, max_grad_norm=0.1), 4), expected)


def test_a_run_resumes_exactly(manager):
    def built(params):
        manager.override_config(params[1], key_value_dict=dict(CONFIG))
        return optim8.AdamW8bit(params)

    params = train(optimizer := built(new_params()), 2)
    (resumed := built(copy.deepcopy(params))).load_state_dict(through_file(optimizer.state_dict()))
    assert have_codes(resumed) == [True, False, True]
    assert same_bits(train(resumed, range(2, 4)), as_a_group(CONFIG))


def test_32_bit_state_goes_to_and_from_bitsandbytes_unrounded():
    params = new_params()
    bitsandbytes.optim.GlobalOptimManager.get_instance().override_config(
        params[1], "optim_bits", 32
    )
    train(theirs := bitsandbytes.optim.AdamW8bit(params), 2)
    (ours := optim8.AdamW8bit(params)).load_state_dict(theirs.state_dict())
    assert have_codes(ours) == [True, False, True]
    (back := bitsandbytes.optim.AdamW8bit(params)).load_state_dict(
        ours.export_state_dict("bitsandbytes")
    )
    expected = theirs.state[params[1]]["state2"]
    assert same_bits([back.state[params[1]]["state2"]], [expected])


def test_a_modules_override_follows_a_replaced_parameter_and_yields_to_its_own(manager):
    layer = torch.nn.Linear(300, 16, bias=False)
    manager.register_module_override(layer, "weight", CONFIG | {"lr": 7.0})
    first, layer.weight, last = new_params()
    manager.override_config(layer.weight, "lr", CONFIG["lr"])
    assert same_bits(train(optim8.AdamW8bit([first, layer.weight, last]), 4), as_a_group(CONFIG))


def test_registered_parameters_pass_overrides_on_to_those_that_replace_them(manager):
    old, new = new_params(), new_params()
    manager.override_config(old[1], key_value_dict=dict(CONFIG))
    manager.register_parameters(old)
    old.append(old.pop(1))  # it keeps its override in another place, and leaves none behind
    train(optimizer := optim8.AdamW8bit(old), 1)
    assert have_codes(optimizer) == [True, True, False]
    del old, optimizer
    gc.collect()
    train(optimizer := optim8.AdamW8bit(new), 1)
    assert have_codes(optimizer) == [True, False, True]


@pytest.mark.parametrize(
    "config",
    [
        {"is_sparse": True},
        {"max_unorm": 1.0},
        {"skip_zeros": True},
        {"block_wise": False},
        {"max_grad_norm": 1.0},
        {"momentum": 0.9},
        {"optim_bit": 32},
        {"optim_bits": 16},
        {"lr": "fast"},
    ],
    ids=str,
)
def test_an_override_without_a_meaning_is_refused_by_name(manager, config):
    optimizer = optim8.AdamW8bit(params := new_params())
    manager.override_config(params[2], key_value_dict=config)
    with pytest.raises((TypeError, ValueError), match=next(iter(config))):
        train(optimizer, 1)
    assert same_bits(params, new_params())


def test_keys_that_ask_for_nothing_are_accepted(manager):
    params = new_params()
    manager.override_config(params, key_value_dict={"max_unorm": 0.0, "skip_zeros": False})
    assert same_bits(train(optim8.AdamW8bit(params), 4), as_a_group({}))


@pytest.mark.parametrize("name", ["Embedding", "StableEmbedding"])
def test_an_embedding_keeps_32_bit_state(library, name):
    embedding = getattr(LIBRARIES[library][1], name)(100, 64)
    train(optimizer := optim8.AdamW8bit([embedding.weight, *new_params()]), 1)
    assert have_codes(optimizer) == [False, True, True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Embedding", "StableEmbedding"])
def test_an_embedding_has_the_weights_and_outputs_of_its_namesake(name, dtype):
    def built(nn):
        torch.manual_seed(0)
        return getattr(nn, name)(100, 64, padding_idx=3)

    ours, theirs = built(optim8.nn), built(bitsandbytes.nn)
    for each in (ours, theirs):
        each.weight.data = each.weight.data.to(dtype)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert same_bits([ours(torch.arange(8))], [theirs(torch.arange(8))])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_embedding_keeps_32_bit_state(duplicate):
    embedding = duplicate(optim8.nn.Embedding(100, 64))
    train(optimizer := optim8.AdamW8bit(embedding.parameters()), 1)
    assert have_codes(optimizer) == [False]


def test_the_manager_keeps_no_model_alive():
    manager, embedding = optim8.GlobalOptimManager.get_instance(), optim8.nn.Embedding(100, 64)
    manager.override_config(embedding.weight, "lr", 0.1)
    manager.register_parameters(embedding.parameters())
    weight = weakref.ref(embedding.weight)
    del embedding
    assert weight() is None


def test_a_mistaken_registration_is_refused():
    manager, layer = optim8.GlobalOptimManager.get_instance(), torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="weights"):
        manager.register_module_override(layer, "weights", {"lr": 0.1})
    with pytest.raises(TypeError, match="key_value_dict"):
        manager.override_config(layer.weight)
    with pytest.raises(TypeError, match="tuple"):
        manager.override_config(layer.named_parameters(), "lr", 0.1)


def test_an_overridden_rate_moves_no_weight_while_torch_sets_up_the_state(manager):
    model = torch.nn.Linear(64, 64)
    manager.override_config(model.weight, "lr", 0.1)
    before = [copy.deepcopy(model.weight)]
    optimizer = optim8.AdamW8bit(model.parameters(), weight_decay=0.5)
    assert get_optimizer_state_dict(model, optimizer)["state"]
    assert same_bits([model.weight], before)
