"""The library works on raw addresses, and users change tensors between steps in many ways."""

import sys
import weakref

import pytest
import torch
from support import (
    build,
    constant_param,
    params_of,
    random_params,
    relative_error,
    same_bits,
    snapshot,
    state_tensors,
    step_with,
    train,
)

pytestmark = pytest.mark.usefixtures("device")


def each_state_tensor(optimizer):
    for state in optimizer.state.values():
        yield from ((state, key) for key, value in state.items() if torch.is_tensor(value))


def offload_and_return(optimizer):
    for state, key in each_state_tensor(optimizer):
        state[key] = state[key].to("cpu", copy=True)


def move_through_data(optimizer):
    for state, key in each_state_tensor(optimizer):
        state[key].data = state[key].data.clone()


def replace_the_dicts(optimizer):
    optimizer.state = {param: dict(state) for param, state in optimizer.state.items()}


def replace_one(replaced):
    def replace(optimizer):
        for state, key in each_state_tensor(optimizer):
            if key == replaced:
                state[key] = state[key].clone()

    return replace


def make_the_step_a_number(optimizer):
    for state in optimizer.state.values():
        state["step"] = int(state["step"])


def move_the_weights(optimizer):
    for param in params_of(optimizer):
        param.data = param.data.clone()


def swap_the_parameters(optimizer):
    params = optimizer.param_groups[0]["params"]
    for index, old in enumerate(params):
        params[index] = torch.nn.Parameter(old.detach().clone())
        optimizer.state[params[index]] = optimizer.state.pop(old)


def swap_the_tensors(optimizer):
    for param in params_of(optimizer):
        torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach().clone()))


MOVES = [
    *(offload_and_return, move_through_data, replace_the_dicts, make_the_step_a_number),
    *map(replace_one, ("step", "nonfinite", "ratio_eps_bits", "scales", "exp_avg_codes")),
    *(move_the_weights, swap_the_parameters, swap_the_tensors),
]


@pytest.mark.parametrize("move", MOVES)
def test_moving_things_changes_no_bit(move):
    moved, unmoved = (build("AdamW", random_params()) for _ in range(2))
    for step in range(4):
        train(moved, [step])
        move(moved)
    train(moved, [4])
    train(unmoved, 5)
    assert same_bits(snapshot(moved), snapshot(unmoved))


def test_parameters_swapped_before_the_first_step():
    optimizer = build("AdamW", old := random_params())
    optimizer.param_groups[0]["params"] = random_params()
    assert same_bits(train(optimizer, 2), train(build("AdamW", random_params()), 2))
    assert same_bits(old, random_params())


@pytest.mark.parametrize("forget", [dict.clear, lambda states: [*map(dict.clear, states.values())]])
def test_cleared_state_starts_afresh(forget):
    train(optimizer := build("AdamW", random_params()), 3)
    fresh = build(
        "AdamW", [torch.nn.Parameter(each.detach().clone()) for each in params_of(optimizer)]
    )
    forget(optimizer.state)
    assert same_bits(train(optimizer, 2), train(fresh, 2))


def test_plain_state_can_be_edited_as_in_torch():
    ours, theirs = (
        build("AdamW", random_params(), optim_bits=32),
        torch.optim.AdamW(random_params()),
    )
    for optimizer in (ours, theirs):
        for param in train(optimizer, 3):
            state = optimizer.state[param]
            state["exp_avg"] = torch.ones_like(state["exp_avg"])
            state["exp_avg_sq"].mul_(4)
            state["step"].fill_(100)
    assert relative_error(train(ours, 3), train(theirs, 3), random_params()) < 1e-4


def test_a_model_converted_in_the_middle_of_a_run():
    train(optimizer := build("AdamW", random_params()), 5)
    for param in params_of(optimizer):
        layout = torch.channels_last if param.dim() == 4 else torch.preserve_format
        param.data = param.data.to(torch.float64, memory_format=layout)
    exact = train(torch.optim.AdamW(random_params()), 10)
    assert relative_error(train(optimizer, range(5, 10)), exact, random_params()) < 0.02


def test_an_empty_parameter_that_gets_its_elements_later():
    optimizer = build("Adam", [constant_param(), late := constant_param(shape=(0,))])
    step_with(optimizer, 1, steps=2)
    late.data = torch.zeros(10)
    step_with(optimizer, 1)
    torch.testing.assert_close(late, torch.full_like(late, -1e-3))


@pytest.mark.parametrize("size", [100, 8192])
def test_a_resized_parameter_is_refused_until_its_state_goes(size):
    memory = torch.zeros(8192)
    optimizer = build("Adam", [param := torch.nn.Parameter(memory[:4096])])
    step_with(optimizer, 1)
    param.data = memory[:size]  # at the same address
    with pytest.raises(ValueError, match="parameter 0 of group 0"):
        step_with(optimizer, 1)
    del optimizer.state[param]
    step_with(optimizer, 1)
    assert param.max() < 0
    assert not memory[max(size, 4096) :].any()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda codes: codes[:100],  # at the same address
        lambda codes: codes.resize_(100),
        lambda codes: codes.float(),
        lambda codes: None,
        lambda codes: (codes.untyped_storage().resize_(0), codes)[1],
    ],
    ids=["sliced", "resized", "cast", "none", "freed"],
)
def test_spoilt_state_is_refused(spoil):
    step_with(optimizer := build("Adam", [param := constant_param()]), 1)
    before, state = param.detach().clone(), optimizer.state[param]
    state["exp_avg_codes"] = spoil(state["exp_avg_codes"])
    with pytest.raises(ValueError, match="parameter 0 of group 0"):
        optimizer.step()
    assert same_bits([param], [before])


def test_freed_weights_are_refused():
    step_with(optimizer := build("Adam", [param := constant_param()]), 1)
    param.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="parameter 0 of group 0"):
        optimizer.step()


def test_tensors_that_sit_out_a_step_are_checked_when_they_return():
    step_with(optimizer := build("Adam", [constant_param(), idle := constant_param()]), 1)
    idle.grad = None
    optimizer.state[idle]["exp_avg_codes"].untyped_storage().resize_(0)
    optimizer.step()
    with pytest.raises(ValueError, match="parameter 1 of group 0"):
        step_with(optimizer, 1)


def test_one_state_that_two_parameters_need_in_two_widths_is_refused():
    params = [constant_param(), constant_param()]
    optimizer = build("Adam", [{"params": params[:1]}, {"params": params[1:], "optim_bits": 32}])
    optimizer.state[params[0]] = optimizer.state[params[1]]
    with pytest.raises(RuntimeError, match="changed while the step was set up"):
        step_with(optimizer, 1)
    assert not any(param.any() for param in params)


def test_the_optimizer_keeps_no_gradient_or_dropped_state_alive():
    params = train(optimizer := build("AdamW", random_params()), 2)
    tensors = [param.grad for param in params] + state_tensors(optimizer)
    storages = [weakref.ref(each.untyped_storage()) for each in tensors]
    del tensors
    optimizer.zero_grad()
    optimizer.state.clear()
    assert not any(each() is not None for each in storages)


@pytest.mark.parametrize("freed", ["data", "grad"])
def test_a_view_of_a_freed_flat_buffer_is_refused(freed):
    optimizer = build("Adam", [param := constant_param()])
    param.grad = torch.ones_like(param)
    flat = torch.ones(2**20 + param.numel())
    setattr(param, freed, flat[2**20 :].view_as(param))
    optimizer.step()
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        optimizer.step()


def test_a_framework_keeps_its_own_keys_in_the_state():
    step_with(optimizer := build("Adam", [param := constant_param()], optim_bits=8), 1)
    optimizer.state[param]["ema"] = torch.arange(3)
    optimizer.param_groups[0]["optim_bits"] = 32
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[param]["ema"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("key", ["step", "nonfinite", "ratio_eps_bits", "scales"])
def test_one_tensor_moved_through_data_changes_no_bit(device, key):
    moved, unmoved = (build("AdamW", random_params(shapes=[(16, 300)])) for _ in range(2))
    (param,) = train(moved, 2)
    moved.state[param][key].data = moved.state[param][key].clone()
    for optimizer in (moved, unmoved):
        train(optimizer, range(2, 4) if optimizer is moved else 4)
        torch.get_device_module(device).synchronize()  # no count is fetched while one is under way
        optimizer.param_groups[0]["eps"] = 1e-3
        with pytest.warns(RuntimeWarning):
            step_with(optimizer, torch.tensor([torch.nan, 1] * 150))
            torch.get_device_module(device).synchronize()
            step_with(optimizer, 1)  # a GPU's count arrives in time for the next step
    assert same_bits(snapshot(moved), snapshot(unmoved))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda grad: grad.to_sparse(), "sparse gradient"),
        (lambda grad: grad.to("meta"), "on meta"),
        (lambda grad: grad.int(), "torch.int32"),
        (lambda grad: grad[None], r"\(1, 4096\)"),
        (lambda grad: grad[:100], r"\(100,\)"),
        (
            lambda grad: torch._efficientzerotensor(grad.shape, device=grad.device),
            "no memory of its own",
        ),
    ],
    ids=["sparse", "meta", "integer", "more dimensions", "shorter", "no memory"],
)
def test_a_gradient_that_turns_bad_is_refused(spoil, message):
    step_with(optimizer := build("Adam", [good := constant_param(), bad := constant_param()]), 1)
    before = snapshot(optimizer)
    bad.main_grad = spoil(good.grad)
    with pytest.raises(ValueError, match=f"parameter 1 of group 0.*{message}"):
        optimizer.step()
    assert same_bits(snapshot(optimizer), before)


def test_a_main_grad_that_is_no_tensor_is_refused():
    step_with(optimizer := build("Adam", [param := constant_param()]), 1)
    param.main_grad = param.grad.tolist()
    with pytest.raises(TypeError, match="parameter 0 of group 0 has a main_grad of type list"):
        optimizer.step()


@pytest.mark.parametrize("conjugates", [(True, False), (False, True)])
def test_a_gradient_that_autograd_leaves_as_a_negative_view_keeps_its_sign(conjugates):
    optimizer = build("SGD", [param := constant_param(shape=())], lr=1, momentum=0)
    for conjugate in conjugates:
        number = torch.complex(torch.ones(()), param)
        optimizer.zero_grad()
        (3j * (number.conj() if conjugate else number)).real.backward()
        assert param.grad.is_neg() == conjugate
        expected = (param - param.grad).item()
        optimizer.step()
        assert param.item() == expected


@pytest.mark.parametrize("shape", [(64, 64), (4,) * 6])
def test_a_gradient_with_new_strides_at_the_old_address_is_followed(shape):
    viewed, copied = (build("Adam", random_params(shapes=[shape])) for _ in range(2))
    for optimizer in (viewed, copied):
        (param,) = train(optimizer, 2)
        param.grad = param.grad.mT if optimizer is viewed else param.grad.mT.contiguous()
        optimizer.step()
    assert same_bits(snapshot(viewed), snapshot(copied))


def test_subclasses_step_like_plain_tensors():
    class Tagged(torch.Tensor):
        pass

    tagged = [torch.nn.Parameter(each.detach().as_subclass(Tagged)) for each in random_params()]
    assert same_bits(train(build("AdamW", tagged), 3), train(build("AdamW", random_params()), 3))


def test_states_in_another_order_stay_with_their_parameters():
    turned, kept = (build("AdamW", random_params(shapes=[(4096,)] * 3)) for _ in range(2))
    train(turned, 2)
    turned.state = dict(reversed(turned.state.items()))
    assert same_bits(train(turned, range(2, 4)), train(kept, 4))


def test_steps_leak_no_reference():
    (param,) = train(optimizer := build("AdamW", [constant_param()]), 2)
    objects = [param, param.grad, optimizer.state[param], *state_tensors(optimizer)]
    before = list(map(sys.getrefcount, objects))
    optimizer.step()
    assert list(map(sys.getrefcount, objects)) == before
