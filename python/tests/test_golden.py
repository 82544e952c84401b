"""State dicts that a release stored, which every later one must load as the same values.

`O8_TEST_WRITE_GOLDEN=1` makes the files anew. Once a format is released, add files instead.
"""

import hashlib
import json
import math
import os
from pathlib import Path

import pytest
import torch
from support import RULES, build, params_of

from optim8._geometry import Geometry
from optim8._state import moments_of

STORED = Path(__file__).parent / "golden" / "v1.pt"
RECORDED = STORED.with_suffix(".json")

# Each is a group of one parameter: its shape, its dtype and the group's options.
PLAIN_GROUP = ((300,), torch.float32, {})
ADAMW_GROUPS = (
    ((2, 300), torch.float32, {"betas": (0.8, 0.99)}),
    ((2, 300), torch.float32, {"codec": "dynamic"}),
    ((3, 7), torch.float32, {"optim_bits": 32}),
    ((3, 7), torch.float64, {"optim_bits": 32}),
    ((300,), torch.bfloat16, {"rounding": "residual16"}),
    ((300,), torch.float16, {"rounding": "residual8"}),
    ((300,), torch.float32, {"percentile_clipping": 50}),
    ((4, 8, 3, 3), torch.float32, {"amsgrad": True}),
)
CASES = {rule: (rule, [PLAIN_GROUP]) for rule in RULES} | {
    "AdamW": ("AdamW", ADAMW_GROUPS),
    "centered RMSprop": ("RMSprop", [((300,), torch.float32, {"centered": True, "momentum": 0.5})]),
}
SAVED_OPTIONS = {"min_8bit_size": 256, "seed": 2**63 + 5, "dynamic_loss_scale": True}


def wave(shape, phase):
    """Of many magnitudes, and owing nothing to PyTorch's generators."""
    index = torch.arange(math.prod(shape), dtype=torch.float64).reshape(shape)
    return torch.sin(index * index + phase) * torch.exp(2 * torch.cos(index))


def make(case, *, as_saved):
    """Unless it is the one that gets saved, its options have to come from the file."""
    rule, groups = CASES[case]
    made = []
    for shape, dtype, options in groups:
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        param = torch.nn.Parameter(wave(shape, 0).to(dtype, memory_format=layout))
        made.append({"params": [param]} | (options if as_saved else {}))
    return build(rule, made, **(SAVED_OPTIONS | {"loss_scale": 8.0} if as_saved else {}))


def step(optimizer, phase, size):
    for param in params_of(optimizer):
        param.grad = (wave(param.shape, phase) * size).to(param.dtype)
    optimizer.step()


def decoded(optimizer, param):
    return moments_of(optimizer.state[param], Geometry.of(param, ""), optimizer._rule)


def summary(tensor):
    values = tensor.flatten()
    digest = hashlib.sha256(bytes(values.view(torch.uint8).tolist())).hexdigest()[:16]
    return f"{values.dtype} from {values[0].item():.6g} to {values[-1].item():.6g}, {digest}"


def describe_state(optimizer, param):
    state = optimizer.state[param]
    arrays = decoded(optimizer, param) | {
        key: state[key] for key in ("residual", "history") if key in state
    }
    return (
        {key: summary(arrays[key]) for key in sorted(arrays)}
        | {key: int(state[key]) for key in ("step", "nonfinite", "ratio_eps_bits")}
        | {"codec": state["codec"], "order": str(state["order"])}
    )


def describe(optimizer):
    return {
        "seed": optimizer.param_groups[0]["seed"],
        "loss_scale": optimizer.loss_scale.item(),
        "skipped_steps": optimizer.skipped_steps.item(),
        "grad_norm": optimizer.grad_norm.item(),
        "states": [describe_state(optimizer, param) for param in params_of(optimizer)],
    }


def norms_after_a_spike(optimizer):
    """They depend on the saved options and loss scale, and on what the history means."""
    step(optimizer, 9, 30)
    states = (decoded(optimizer, param) for param in params_of(optimizer))
    return [round(state[name].norm().item(), 4) for state in states for name in sorted(state)]


def write_files():
    optimizers = {case: make(case, as_saved=True) for case in CASES}
    for optimizer in optimizers.values():
        step(optimizer, 0, math.inf)
        for phase in range(1, 8):
            step(optimizer, phase, phase)
    torch.save({case: each.state_dict() for case, each in optimizers.items()}, STORED)
    recorded = {
        case: {"loaded": describe(each), "norms": norms_after_a_spike(each)}
        for case, each in optimizers.items()
    }
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")


@pytest.fixture(scope="module")
def files():
    if os.environ.get("O8_TEST_WRITE_GOLDEN"):
        write_files()
    return torch.load(STORED, weights_only=True), json.loads(RECORDED.read_text())


@pytest.mark.parametrize("case", CASES)
def test_format_1_loads_and_goes_on(files, case):
    stored, recorded = (each[case] for each in files)
    optimizer = make(case, as_saved=False)
    optimizer.load_state_dict(stored)
    assert describe(optimizer) == recorded["loaded"]
    # A later release may round a step differently.
    assert norms_after_a_spike(optimizer) == pytest.approx(recorded["norms"], rel=0.02)
