"""Sizes, layouts and dtypes of parameters and gradients."""

import os

import pytest
import torch
from support import (
    DTYPES,
    build,
    constant_param,
    loss_of,
    noise,
    params_of,
    random_params,
    relative_error,
    same_bits,
    set_grads,
    small_model,
    snapshot,
    step_with,
    through_file,
    train,
)

import optim8

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("weight_at", "grad_at"), [(1, 3), (3, 7), (7, 1)])
@pytest.mark.parametrize("size", [0, 1, 255, 257, 4095, 4096, 4097])
def test_unaligned_views_get_the_bits_of_a_copy(size, weight_at, grad_at):
    weights, grads = (noise((size + 16,), seed).bfloat16() for seed in (1, 2))
    expected, grads_before = weights.clone(), grads.clone()
    view = torch.nn.Parameter(weights[weight_at : weight_at + size])
    view.grad = grads[grad_at : grad_at + size]
    copy = torch.nn.Parameter(view.detach().clone())
    copy.grad = view.grad.clone()
    for param in (view, copy):
        optimizer = build("AdamW", [param], lr=0.1)
        for _ in range(3):
            optimizer.step()
        assert ("exp_avg_codes" in optimizer.state[param]) == (size >= 4096)
    expected[weight_at : weight_at + size] = copy.detach()
    assert same_bits([weights, grads], [expected, grads_before])


@pytest.mark.skipif("O8_TEST_HUGE" not in os.environ, reason="takes 13 GB: set O8_TEST_HUGE")
def test_more_than_2_to_the_31_elements():
    param = constant_param(shape=(2**31 + 257,), dtype=torch.bfloat16)
    step_with(build("Adam", [param]), 1)
    for part in (param[:512], param[2**31 - 512 :]):
        torch.testing.assert_close(part, torch.full_like(part, -1e-3), rtol=0.01, atol=0)


LAYOUTS = {
    "contiguous": lambda each: each,
    "channels_last": lambda each: each.contiguous(memory_format=torch.channels_last),
    "transposed": lambda each: each.transpose(0, 1).contiguous().transpose(0, 1),
    "with gaps": lambda each: each.repeat_interleave(2, dim=1)[:, ::2],
}
CONV = (8, 64, 3, 3)


def conv_param(layout):
    return torch.nn.Parameter(LAYOUTS[layout](noise(CONV, 0)))


@pytest.mark.parametrize(("bits", "bound"), [(32, 1e-9), (8, 0.02)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layouts_of_weight_and_gradient(layout, bits, bound):
    param, plain = conv_param(layout), conv_param("contiguous")
    strides = param.stride()
    optimizer = build("AdamW", [param], optim_bits=bits, zero_grad=True)
    reference = build("AdamW", [plain], optim_bits=32)
    for step, grad_layout in enumerate([*LAYOUTS.values()] * 2):
        param.grad, plain.grad = grad_layout(noise(CONV, step)), noise(CONV, step)
        optimizer.step()
        reference.step()
        assert not param.grad.any()
    assert param.stride() == strides
    assert relative_error([param], [plain], [conv_param("contiguous")]) < bound


def test_the_gaps_of_a_view_are_left_alone():
    memory = torch.zeros(64, 256)
    step_with(build("Adam", [torch.nn.Parameter(memory[:, ::2])]), 1, steps=2)
    assert (memory[:, ::2] < -1.9e-3).all()
    assert not memory[:, 1::2].any()


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("layout", ["channels_last", "transposed"])
def test_state_saved_in_one_layout_serves_another(layout, bits):
    train(first := build("AdamW", [conv_param(layout)], optim_bits=bits), 5)
    param = torch.nn.Parameter(params_of(first)[0].detach().contiguous())
    start = param.detach().clone()
    second = build("AdamW", [param])
    second.load_state_dict(through_file(first.state_dict()))
    assert relative_error(train(second, [5]), train(first, [5]), [start]) < 0.02
    assert param.is_contiguous()


def test_an_expanded_gradient():
    param, plain = constant_param(), constant_param()
    param.grad = torch.ones(()).expand(4096)
    build("AdamW", [param]).step()
    step_with(build("AdamW", [plain]), 1)
    assert same_bits([param], [plain])


def test_mixed_dtypes_in_one_group():
    def params():
        return [constant_param(shape=(16, 300), dtype=dtype) for dtype in DTYPES]

    mixed = train(build("AdamW", params()), 10)
    exact = train(
        torch.optim.AdamW([each.detach().double().requires_grad_() for each in params()]), 10
    )
    for param, expected, start, dtype in zip(mixed, exact, params(), DTYPES, strict=True):
        assert param.dtype == dtype
        assert relative_error([param], [expected], [start]) < 0.02


@pytest.mark.parametrize("also_grad", [False, True])
def test_main_grad_is_used_at_full_precision(also_grad):
    param, plain = constant_param(dtype=torch.float16), constant_param()
    param.main_grad = torch.full((4096,), 1e-9)  # zero in fp16
    param.grad = -torch.ones_like(param) if also_grad else None
    plain.grad = torch.ones_like(plain)
    build("Adam", [param, plain], eps=1e-20).step()
    for each in (param, plain):
        torch.testing.assert_close(each, torch.full_like(each, -1e-3), rtol=0.01, atol=0)


def test_a_parameter_without_gradient_is_left_out():
    always, never, late = (constant_param(value) for value in (1, 1, 0))
    never.requires_grad_(False)
    optimizer = build("AdamW", [always, never, late], weight_decay=0.1)
    for step in range(1, 12):
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
        always.grad = torch.ones_like(always)
        late.grad = torch.ones_like(late) if step == 11 else None
        optimizer.step()
    assert same_bits([never], [constant_param(1)])
    assert never not in optimizer.state
    torch.testing.assert_close(late, torch.full_like(late, -1e-3))


def test_the_set_of_gradients_may_change_in_each_step():
    optimizers = [kind(random_params(), lr=0.02) for kind in (optim8.AdamW, torch.optim.AdamW)]
    for optimizer in optimizers:
        for step in range(32):
            set_grads(params := params_of(optimizer), step)
            for index, param in enumerate(params):
                param.grad = param.grad if step >> index & 1 else None
            optimizer.step()
    assert relative_error(*map(params_of, optimizers), random_params()) < 1e-4


def test_tied_weights_are_stepped_once():
    models = [small_model(), small_model()]
    for model, kind in zip(models, (optim8.AdamW, torch.optim.AdamW), strict=True):
        model.extend(torch.nn.Linear(4, 4) for _ in range(2))
        model[3].load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})
        model[4].weight, model[4].bias = model[3].weight, model[3].bias
        optimizer = kind(model.parameters())
        loss_of(model).backward()
        optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_views_that_interleave_are_stepped():
    memory = torch.zeros(64, 256)
    views = (memory[:, :100], memory[:, 100::2], memory[:, 101::2])
    step_with(optim8.SGD(map(torch.nn.Parameter, views), lr=1), 1, steps=2)
    assert (memory == -2).all()


@pytest.mark.parametrize(
    "take_views",
    [
        lambda memory: (memory[:5000], memory[4999:]),
        lambda memory: (memory[::2], memory[::3]),
        lambda memory: (memory[::2], memory[5000:]),
        lambda memory: (memory.unfold(0, 4, 2),),
    ],
    ids=["ranges", "both with gaps", "one with gaps", "itself"],
)
def test_overlap_is_refused_before_anything_is_written(take_views):
    memory = torch.zeros(10_000)
    views = map(torch.nn.Parameter, take_views(memory))
    optimizer = build("AdamW", [first := constant_param(), *views])
    with pytest.raises(ValueError, match=r"parameter [12] of group 0.*overlaps"):
        step_with(optimizer, 1)
    assert not memory.any()
    assert not first.any()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("after_a_step", [False, True])
@pytest.mark.parametrize(
    ("grad", "cause"),
    [
        (lambda: torch.ones(64, 64).to_sparse(), "sparse"),
        (lambda: torch.ones(32, 64), r"gradient is \(32, 64\)"),
        (lambda: torch.ones(64, 64, dtype=torch.int32), "int32"),
        (lambda: torch.ones(64, 64, dtype=torch.float64), "f64"),
        (lambda: torch.ones(64, 64, device="meta"), "meta"),
        (lambda: freed(torch.ones(64, 64)), "no memory"),
    ],
    ids=["sparse", "shape", "int", "f64", "meta", "freed"],
)
def test_bad_gradients_are_refused_by_name(grad, cause, after_a_step):
    good, bad = constant_param(), constant_param(shape=(64, 64))
    optimizer = build("AdamW", [("good", good), ("embedding.weight", bad)])
    step_with(optimizer, 1, steps=after_a_step)
    before = snapshot(optimizer)[:2]
    bad.main_grad = grad()
    with pytest.raises(ValueError, match=f"embedding.weight.*{cause}"):
        optimizer.step()
    assert same_bits([good, bad], before)


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (lambda: torch.ones(8, dtype=torch.complex64), "complex64"),
        (lambda: torch.ones(8, device="meta"), "meta"),
        (lambda: torch.ones(1).expand(8), "expanded"),
        (lambda: torch.ones(8).to_sparse(), "sparse"),
    ],
    ids=["complex", "meta", "expanded", "sparse"],
)
def test_bad_parameters_are_refused_by_name(weight, cause):
    param = torch.nn.Parameter(weight())
    param.grad = param.detach().clone()
    with pytest.raises(ValueError, match=f"parameter 0 of group 0.*{cause}"):
        build("AdamW", [param]).step()
