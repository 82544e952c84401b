"""What wrappers, pruners and savers do to `optimizer.state` without asking."""

import copy
import threading

import pytest
import safetensors.torch
import torch
from shards import assert_same
from support import (
    RULES,
    allocated_in,
    build,
    codec_of,
    constant_param,
    moments,
    params_of,
    random_params,
    relative_error,
    same_bits,
    snapshot,
    step_with,
    through_file,
    train,
)

import optim8

pytestmark = pytest.mark.usefixtures("device")
WIDTHS = pytest.mark.parametrize("bits", [8, 32])


def ours_and_torchs(rule="AdamW", bits=32, **options):
    ours = getattr(optim8, rule)(random_params(), optim_bits=bits, **options)
    return ours, getattr(torch.optim, rule)(random_params(), **options)


def assert_end_alike(pair, bits=32):
    ends = [train(optimizer, range(20, 25)) for optimizer in pair]
    assert relative_error(*ends, random_params()) < (1e-4 if bits == 32 else 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", RULES)
def test_at_32_bits_there_are_only_the_step_and_arrays(rule, dtype):
    optimizer = build(rule, random_params(dtype), optim_bits=32)
    for index, param in enumerate(train(optimizer, 1)):
        arrays = dict(optimizer.state[param])
        assert arrays.pop("step").shape == ()
        assert {*arrays, "step"} == moments(optimizer, index).keys()
        assert {(each.shape, each.dtype) for each in arrays.values()} == {
            (param.shape, torch.float)
        }


@WIDTHS
@pytest.mark.parametrize("options", [{}, {"rounding": "residual16", "percentile_clipping": 5}])
@pytest.mark.parametrize("rule", RULES)
def test_saved_state_is_the_live_tensors_and_passes_through_safetensors(
    rule, options, bits, tmp_path
):
    optimizer = build(rule, random_params(torch.bfloat16), optim_bits=bits, **options)
    params, saved = train(optimizer, 2), optimizer.state_dict()
    for state, param in zip(saved["state"].values(), params, strict=True):
        live = optimizer.state[param]
        assert list(map(id, state.values())) == list(map(id, live.values()))
    for index, state in saved["state"].items():
        safetensors.torch.save_file(state, tmp_path / str(index))
        saved["state"][index] = safetensors.torch.load_file(tmp_path / str(index))
    other = build(rule, copy.deepcopy(params))
    other.load_state_dict(saved)
    train(other, [2])
    train(optimizer, [2])
    assert same_bits(snapshot(other), snapshot(optimizer))


@WIDTHS
@pytest.mark.parametrize("shape", [(1024, 768), (1, 1_000_000)])
def test_a_state_dict_takes_no_memory(shape, bits):
    step_with(optimizer := build("AdamW", [constant_param(shape=shape)], optim_bits=bits), 1)
    assert sum(allocated_in(optimizer.state_dict)) < 20_000


@WIDTHS
def test_what_a_thread_saves_while_training_goes_on_loads(bits):
    optimizer = build("AdamW", random_params(shapes=[(512, 512)]), optim_bits=bits)
    params, files = train(optimizer, 1), []
    for _ in range(10):
        saved = optimizer.state_dict()
        saver = threading.Thread(target=lambda saved=saved: files.append(through_file(saved)))
        saver.start()
        while saver.is_alive():
            optimizer.step()
    assert len(files) == 10
    for saved in files:
        (other := build("AdamW", params)).load_state_dict(saved)
        assert other.state[params[0]]["step"] == saved["state"][0]["step"]


@pytest.mark.parametrize("rule", ["AdamW", "RMSprop", "Adagrad"])
def test_rows_can_be_pruned_from_a_weight_and_its_state(rule):
    pair, keep = ours_and_torchs(rule), torch.arange(16) % 3 > 0
    for optimizer in pair:
        old = train(optimizer, 3)[0]
        optimizer.param_groups[0]["params"][0] = new = torch.nn.Parameter(old.detach()[keep])
        state = optimizer.state.pop(old)
        optimizer.state[new] = {
            key: value if key == "step" else value[keep] for key, value in state.items()
        }
    torch.testing.assert_close(*(train(optimizer, range(3, 6)) for optimizer in pair))


@WIDTHS
@pytest.mark.parametrize("through_a_load", [False, True])
@pytest.mark.parametrize("keys", [("exp_avg",), ("exp_avg", "exp_avg_sq")])
def test_assigned_values_become_the_state(keys, through_a_load, bits):
    pair = ours_and_torchs(bits=bits)
    for optimizer in pair:
        for param in train(optimizer, 10):
            optimizer.state[param].update({key: torch.zeros_like(param) for key in keys})
        if through_a_load:
            optimizer.load_state_dict(through_file(optimizer.state_dict()))
    assert not moments(pair[0])["exp_avg"].any()
    assert_end_alike(pair, bits)
    assert ("exp_avg" in pair[0].state[params_of(pair[0])[0]]) == (bits == 32)


@WIDTHS
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_state_cast_to_16_bits_steps_on(dtype, saved, bits):
    def cast(state):
        is_cast = torch.is_tensor if "scales" not in state else torch.is_floating_point
        state.update({key: value.to(dtype) for key, value in state.items() if is_cast(value)})

    pair = ours_and_torchs(bits=bits)
    ours, _ = pair
    for optimizer in pair:
        train(optimizer, 10)
    state_dict = copy.deepcopy(ours.state_dict())
    for state in (state_dict["state"] if saved else ours.state).values():
        cast(state)
    if saved:
        ours.load_state_dict(state_dict)
    assert_end_alike(pair, bits=8)


def test_a_step_count_that_is_part_of_the_callers_tensor_spoils_nothing_behind_it():
    (param,) = train(optimizer := optim8.AdamW([constant_param()]), 1)
    counts = torch.tensor([5, 6, 7])
    optimizer.state[param]["step"] = counts[0]
    optimizer.step()
    assert (optimizer.state[param]["step"], counts[1:].tolist()) == (6, [6, 7])


@WIDTHS
@pytest.mark.parametrize("source", [optim8, torch.optim])
def test_the_callers_entries_are_saved_and_loaded(source, bits):
    donor = source.AdamW(random_params(), **({"optim_bits": bits} if source is optim8 else {}))
    first, *_, last = train(donor, 2)
    entries = {"ema": torch.ones(3), "sum": 2.5, "history": [1], "residual": torch.ones(2), 7: None}
    entries |= {"masks": {"rows": torch.arange(3, dtype=torch.int16)}}
    donor.state[first].update(entries)
    donor.state[last] = {"waiting": True}
    donor.state["round"], donor.state["count"] = {"n": 7}, 3
    ours = build("AdamW", params := random_params(), optim_bits=bits)
    ours.load_state_dict(through_file(donor.state_dict()))
    train(ours, 1)
    for saved in (ours.state_dict()["state"], ours.export_state_dict("torch")["state"]):
        assert (saved["round"], saved["count"], saved[3]["waiting"]) == ({"n": 7}, 3, True)
        assert_same({key: saved[0][key] for key in entries}, entries)
    assert [ours.state[each]["step"] for each in params] == [3, 3, 3, 1]


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("codec", ["adaptive", "dynamic"])
def test_zeroing_every_tensor_of_the_state_starts_afresh(codec, in_place):
    transposed = torch.nn.Parameter(torch.ones(300, 20).T)
    (param,) = train(optimizer := optim8.AdamW8bit([transposed], codec=codec), 3)
    state = optimizer.state[param]
    for key, value in state.items():
        state[key] = value.zero_() if in_place else torch.zeros_like(value)
    fresh = optim8.AdamW8bit([copy.deepcopy(param)], codec=codec)
    assert same_bits(train(optimizer, 3), train(fresh, 3))

    resumed = optim8.AdamW8bit([copy.deepcopy(param)])
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert same_bits(train(resumed, [3]), train(fresh, [3]))


def test_another_rules_state_is_refused():
    train(adam := optim8.AdamW(random_params()), 1)
    for rule in ("SGD", "Lion", "RMSprop"):
        with pytest.raises(ValueError, match=f"not the state of {rule.lower()}"):
            build(rule, random_params()).load_state_dict(adam.state_dict())


@pytest.mark.parametrize(
    ("donor", "heir", "codecs"),
    [
        ("AdamW", "AdamW8bit", ["adaptive", "none"]),
        ("AdamW8bit", "AdamW32bit", ["none", "none"]),
        ("AdamW8bit", "AdamW", ["adaptive", "adaptive"]),
    ],
)
def test_a_class_that_fixes_the_width_keeps_it_through_a_load(donor, heir, codecs):
    first, second = constant_param(), constant_param()
    train(saver := getattr(optim8, donor)([{"params": [first]}, {"params": [second]}]), 3)
    loader = getattr(optim8, heir)([{"params": [first]}, {"params": [second], "optim_bits": 32}])
    loader.load_state_dict(saver.state_dict())
    assert [codec_of(loader.state[each]) for each in (first, second)] == codecs
    expected = moments(saver)["exp_avg_sq"]
    assert (moments(loader)["exp_avg_sq"] - expected).norm() < 0.03 * expected.norm()


@WIDTHS
@pytest.mark.parametrize("rule", ["SGD", "RMSprop"])
def test_momentum_that_is_turned_off_waits_for_its_return(rule, bits):
    pair = ours_and_torchs(rule, bits, momentum=0.9)
    for optimizer in pair:
        for turn, optimizer.param_groups[0]["momentum"] in enumerate((0.9, 0)):
            train(optimizer, range(5 * turn, 5 * turn + 5))
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
        optimizer.param_groups[0]["momentum"] = 0.9
    assert_end_alike(pair, bits)


@pytest.mark.parametrize("how", ["turned on", "none", "deleted"])
def test_sgd_does_not_dampen_the_gradient_that_starts_its_momentum(how):
    options = {"momentum": 0.9, "dampening": 0.5}
    pair = ours_and_torchs("SGD", **({} if how == "turned on" else options))
    for optimizer in pair:
        train(optimizer, 3)
        optimizer.param_groups[0].update(options)
        for state in optimizer.state.values():
            if how == "none":
                state["momentum_buffer"] = None
            if how == "deleted":
                del state["momentum_buffer"]
    assert_end_alike(pair)


@pytest.mark.parametrize("after_a_step", [False, True])
@pytest.mark.parametrize("freed_first", [False, True])
@pytest.mark.parametrize("what", ["weight", "grad", "exp_avg_codes", "scales", "step"])
def test_a_shrunk_storage_is_refused(what, freed_first, after_a_step):
    step_with(optimizer := build("Adam", [other := constant_param(), param := constant_param()]), 1)
    if not after_a_step:
        optimizer.load_state_dict(optimizer.state_dict())
    before = other.detach().clone()
    storage = ({"weight": param, "grad": param.grad} | optimizer.state[param])[
        what
    ].untyped_storage()
    size = storage.nbytes()
    if freed_first:  # it may then get its old address back
        storage.resize_(0)
    storage.resize_(size - 1)
    try:
        with pytest.raises(ValueError, match=r"parameter 1 of group 0.*shrunk"):
            optimizer.step()
    finally:
        storage.resize_(size)
    assert same_bits([other], [before])


@pytest.mark.parametrize("zero", [0, torch.tensor(0), torch.tensor(0.0)])
def test_the_step_count_may_be_reset_in_a_state_dict(zero):
    (param,) = train(optimizer := optim8.AdamW8bit([constant_param()]), 3)
    saved, before = optimizer.state_dict(), moments(optimizer)["exp_avg"]
    saved["state"][0]["step"] = zero
    optimizer.load_state_dict(saved)
    assert optimizer.state[param]["step"] == 0
    optimizer.state[param]["step"].fill_(1)  # a state without steps is not exported
    assert same_bits([moments(optimizer)["exp_avg"]], [before])


@pytest.mark.parametrize("source", ["fresh", "32-bit", "torch"])
@pytest.mark.parametrize("key", ["scales", "order", "format", "codec", "nonfinite"])
def test_the_callers_entry_may_have_a_name_of_8_bit_state(key, source):
    def run(entries):
        kind = torch.optim.AdamW if source == "torch" else optim8.AdamW
        (param,) = train(donor := kind([constant_param()]), 0 if source == "fresh" else 2)
        donor.state[param].update(entries)
        optimizer = optim8.AdamW8bit([param])
        for turn in range(2):
            optimizer.load_state_dict(through_file((optimizer if turn else donor).state_dict()))
            train(optimizer, 2)
        assert "exp_avg_codes" in optimizer.state[param]
        exported = moments(optimizer)
        optimizer.param_groups[0]["optim_bits"] = 32
        train(optimizer, 1)
        for state in (exported, optimizer.state[param]):
            assert state.keys() == {"step", "exp_avg", "exp_avg_sq", *entries}
            assert_same({each: state[each] for each in entries}, entries)
        return [param]

    for value in (torch.tensor(1), "mine"):
        assert same_bits(run({key: value}), run({}))
