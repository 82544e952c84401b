"""A state dict that cannot be loaded is refused by cause, and the optimizer stays as it was."""

import copy
import math

import pytest
import torch
from shards import Tensors, assert_same, train, weights_of

import optim8

LAST = 6  # the last 8-bit tensor, so that others have been converted when the load fails


def _edit(**changes):
    def edit(saved):
        state = saved["state"][LAST]
        for key, change in changes.items():
            if change is None:
                del state[key]
            else:
                state[key] = change(state[key]) if callable(change) else change

    return edit


def _edit_group(**changes):
    return lambda saved: saved["param_groups"][0].update(changes)


def _shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


DAMAGE = [
    ("optim8", lambda saved: saved.pop("state"), "lacks .'state'"),
    ("optim8", lambda saved: saved["param_groups"][0]["params"].pop(), "groups of .8."),
    ("optim8", _edit_group(lr=math.nan), "lr"),
    ("optim8", _edit_group(step_state=[1]), "step_state"),
    ("optim8", _edit_group(step_state=[2**64, 0, 0, 0, 0]), "step_state"),
    ("optim8", _edit_group(step_state=[0.5, 0, 0, 0, 0]), "step_state"),
    ("optim8", _edit_group(step_state=[0, -1, 0, 0, 0]), "skipped_steps"),
    ("optim8", _edit_group(step_state=[0, 0, 0, 0, 0x7FC00000]), "loss_scale"),
    ("optim8", _edit_group(step_state=[0, 0, 0, 0, 0, 3]), "format 3"),
    ("optim8", _edit(step=torch.tensor(-1)), "vector: step is -1"),
    ("optim8", _edit(step=torch.tensor(2**62 + 2**20)), "vector.*step"),
    ("optim8", _edit(step=torch.tensor(math.nan)), "vector: step is nan"),
    ("optim8", _edit(step=2.5), "vector: step is 2.5"),
    ("optim8", _edit(step=torch.ones(2)), "vector: step"),
    ("optim8", _edit(ratio_eps_bits=torch.tensor(-1)), "vector.*ratio_eps"),
    ("optim8", _edit(scales=lambda each: torch.full_like(each, 0x7FC00000)), "vector.*scale"),
    ("optim8", _edit(scales=lambda each: each | -(2**31)), "vector.*scale"),
    ("optim8", _edit(scales=torch.Tensor.bfloat16), "vector: .*cast"),
    ("optim8", _edit(exp_avg_codes=_shrunk), "vector: exp_avg_codes .*shrunk"),
    ("optim8", _edit(format=3), "vector: .*format 3"),
    ("optim8", _edit(codec=9), "vector: .*codec 9"),
    ("optim8", _edit(order=0x0102), "vector: .*order"),
    ("optim8", _edit(step=None), "vector: .*lacks step"),
    ("optim8", _edit(exp_avg_codes=None), "vector: .*not the state of adamw"),
    ("optim8", _edit(exp_avg_codes=torch.Tensor.float), "vector: .*cast"),
    ("optim8", _edit(scales=lambda scales: scales[:, 1:]), "vector: scales"),
    ("torch", _edit(exp_avg=lambda values: values[1:]), r"vector: exp_avg is \(4999,\)"),
    ("torch", _edit(exp_avg=lambda values: values * math.nan), "vector"),
    ("torch", _edit(exp_avg_sq=torch.neg), "vector.*negative"),
    ("torch", _edit(exp_avg_sq=None), "vector: .*not the state of adamw"),
    ("torch", _edit(exp_avg=lambda values: values * math.inf), "vector"),
    ("torch", _edit(exp_avg_slow=torch.ones(5000)), "vector: .*slow.*not the state of adamw"),
    ("torch", _edit(step=-1), "vector.*step"),
    ("torch", _edit(step=None), "vector: .*lacks step"),
    ("torch", _edit_group(differentiable=True), "differentiable"),
    ("bitsandbytes", _edit(state2=None), "vector: .*not that of adamw"),
    ("bitsandbytes", _edit(state1=torch.Tensor.float), "vector: .*state1 were cast"),
    ("bitsandbytes", _edit(state1=lambda codes: codes[1:]), r"vector: state1 is \(4999,\)"),
    ("bitsandbytes", _edit(absmax2=lambda absmax: absmax[1:]), "vector: 19 absmax values"),
    ("bitsandbytes", _edit(absmax1=None), "vector: .*lacks absmax1"),
    ("bitsandbytes", _edit(qmap2=None), "vector: .*lacks qmap2"),
    ("bitsandbytes", _edit(qmap1=lambda qmap: qmap[:16]), "vector: qmap1"),
    ("bitsandbytes", _edit(step=None), "vector: .*lacks step"),
    ("bitsandbytes", _edit_group(betas=(0.9, 0.99, 0.999)), "betas"),
]


def _trained(steps, **options):
    model = Tensors()
    optimizer = optim8.AdamW8bit(model.named_parameters(), **options)
    train(model, optimizer, range(steps))
    return model, optimizer


@pytest.mark.parametrize(("source", "damage", "cause"), DAMAGE)
def test_a_failed_load_names_its_cause_and_changes_nothing(source, damage, cause):
    _, donor = _trained(3, lr=0.5)
    saved = donor.state_dict() if source == "optim8" else donor.export_state_dict(source)
    damage(saved)
    model, optimizer = _trained(2, max_grad_norm=1)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)
    train(model, optimizer, range(2, 4))
    assert_same(weights_of(model), weights_of(_trained(4, max_grad_norm=1)[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("key", "value"), [("exp_avg", math.nan), ("exp_avg_sq", -1), ("history", -1), ("step", -1)]
)
def test_plain_state_that_no_step_could_have_left_is_refused(key, value, dtype):
    model = Tensors(dtype)
    train(model, optimizer := optim8.AdamW(model.parameters(), percentile_clipping=5), range(2))
    before = copy.deepcopy(optimizer.state_dict())
    saved = copy.deepcopy(before)
    saved["state"][LAST][key].view(-1)[0] = value
    with pytest.raises(ValueError, match=f"parameter {LAST} of group 0.*{key}"):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)
