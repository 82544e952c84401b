"""Every way to place a DTensor: stepping it, its state's size, and moving that to any other."""

import copy
import itertools
import math
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from shards import (
    assert_moments_close,
    assert_moved_alike,
    assert_same,
    moments_of,
    set_gradients,
    states_of,
    train,
    weights_of,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.profiler import ProfilerActivity, profile

import optim8

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHAPES = {
    "matrix": (24, 1024),
    "uneven": (9, 601),
    "lora_a": (16, 512),
    "lora_b": (515, 16),
    "experts": (2, 30, 130),  # fewer than the ranks
    "vector": (8195,),
    "bias": (3,),
}
STRIDED = _StridedShard(0, split_factor=2)

# The mesh's shape, and the placements. A tensor without such a dimension is cut in its last.
LAYOUTS = {
    "rows": ((4,), [Shard(0)]),
    "columns": ((4,), [Shard(1)]),
    "replicas": ((2, 2), [Replicate(), Shard(0)]),
    "FSDP over column-wise": ((2, 2), [STRIDED, Shard(0)]),
    "FSDP over row-wise": ((2, 2), [Shard(0), Shard(1)]),
    "rows twice": ((2, 2), [Shard(0), Shard(0)]),
    "experts twice": ((2, 2), [Shard(2), Shard(0)]),
    "one rank along columns": ((4, 1), [Shard(0), Shard(2)]),
    "whole": ((4,), [Replicate()]),
}
NESTED, FLAT = StateDictOptions(), StateDictOptions(flatten_optimizer_state_dict=True)
FULL = StateDictOptions(full_state_dict=True)
BROADCAST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, cpu_offload=True)

_meshes = {}


def _placed(values, layout):
    if layout is None:
        return values
    shape, placements = LAYOUTS[layout] if isinstance(layout, str) else layout
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh("cpu", shape)
    placements = [
        Shard(min(each.dim, values.dim() - 1)) if type(each) is Shard else each
        for each in placements
    ]
    return distribute_tensor(values, _meshes[shape], placements, src_data_rank=None)


def _model(layout, shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = {name: torch.randn(shapes[name], generator=generator).to(dtype) for name in shapes}
    return nn.ParameterDict([(name, _placed(each, layout)) for name, each in values.items()])


def _trained(layout, build=optim8.AdamW8bit, steps=4, **model_options):
    model = _model(layout, **model_options)
    train(model, optimizer := build(model.parameters()), range(steps))
    return model, optimizer


def _save(model, optimizer, folder, options=NESTED):
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optimizer": state}, checkpoint_id=folder)


def _loaded(layout, folder, options=NESTED, build=optim8.AdamW8bit, **model_options):
    model = _model(layout, **model_options)
    optimizer = build(model.parameters())
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load({"optimizer": state}, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    return model, optimizer


def _assert_within_one_rounding(model, optimizer, saved):
    """Each tensor has the saved moments, or just what encoding those under its own cuts gives."""
    numbered = {"state": dict(enumerate(saved.values()))}
    rounded = type(optimizer)(model.parameters())
    rounded.load_state_dict(optimizer.export_state_dict("torch") | numbered)
    moments, encoded = moments_of(model, optimizer), moments_of(model, rounded)
    assert_moments_close(moments, saved, 0.02)
    for name, state in moments.items():
        if not all(map(torch.equal, state.values(), saved[name].values())):
            assert_same(state, encoded[name], (name,))


# ---- Stepping ------------------------------------------------------------------------------------


def _step_each_layout():
    results = {}
    for layout in LAYOUTS:
        model, optimizer = _trained(layout, lambda p: optim8.AdamW8bit(p, max_grad_norm=100))
        sizes = {
            name: sum(getattr(each, "_local_tensor", each).nbytes for each in state.values())
            for name, state in zip(model, optimizer.state.values(), strict=True)
        }
        held = {name: param.to_local().numel() for name, param in model.items()}
        results[layout] = weights_of(model), optimizer.grad_norm, sizes, held
    return results


def _clipped_by_torch(model, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        set_gradients(model, step)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 100)
        optimizer.step()
    return norm


def test_each_layout_has_8_bit_state_and_follows_torch():
    start, norm = weights_of(_model(None)), _clipped_by_torch(model := _model(None), 4)
    results = on_ranks(4, _step_each_layout)
    for layout in LAYOUTS:
        weights, norms, sizes, held = zip(*(each[layout] for each in results), strict=True)
        assert_moved_alike(weights[0], weights_of(model), start, 0.02)
        assert len(set(map(float, norms))) == 1
        assert float(norms[0]) == pytest.approx(float(norm), rel=1e-5), layout
        for name in SHAPES.keys() - {"bias"}:
            size = sum(each[name] for each in sizes) / sum(each[name] for each in held)
            assert size <= 2.15, f"{name} takes {size:.3f} bytes a parameter in {layout}"


def _step_on_several_meshes():
    world = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    placings = [
        (world, [STRIDED, Shard(0)]),
        (world["data"], [Shard(0)]),  # the same on both ranks of the other dimension
        (world["tensor"], [Shard(1)]),
        (init_device_mesh("cpu", (4,)), [Shard(0)]),
        (world, [Shard(1), Replicate()]),
        (world["data"], [Replicate()]),
    ]
    results = []
    for rule in optim8.AdamW, optim8.LAMB:
        model = _model(None)
        for name, placing in zip(list(model), placings, strict=False):  # the last stays plain
            model[name] = distribute_tensor(model[name].detach(), *placing, src_data_rank=None)
        train(model, optimizer := rule(model.parameters(), max_grad_norm=100), range(4))
        results.append((weights_of(model), optimizer.grad_norm))
    return results


def test_clipping_and_trust_ratios_count_each_element_once_over_several_meshes():
    start, norm = weights_of(_model(None)), _clipped_by_torch(model := _model(None), 4)
    lamb, _ = _trained(None, lambda params: optim8.LAMB(params, max_grad_norm=100))
    for results in on_ranks(4, _step_on_several_meshes):
        for (weights, measured), expected in zip(results, (model, lamb), strict=True):
            assert_moved_alike(weights, weights_of(expected), start, 1e-3)
            assert float(measured) == pytest.approx(float(norm), rel=1e-5)


def _step_uneven_rows_under_fsdp():
    """13 rows are cut into 7 and 6, and then into 3, 3, 1 and 2, 2, 2. So is GPT-2's vocabulary on
    4 x 2 ranks: the last shard of the smaller half is the larger one."""
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("data", "tensor"))
    shapes = {"long_rows": (13, 512), "short_rows": (13, 200)}

    def part(whole):
        return whole.chunk(2)[dist.get_rank() % 2].chunk(3)[dist.get_rank() // 2]

    def build(params):
        return optim8.AdamW8bit(params, min_8bit_size=0, max_grad_norm=1)

    whole, expected = _trained(None, build, steps=1, shapes=shapes)
    set_gradients(whole, 0)
    model = nn.Module()
    for name, param in _model(None, shapes).items():
        halves = distribute_tensor(param.detach(), mesh["tensor"], [Shard(0)], src_data_rank=None)
        model.register_parameter(name, nn.Parameter(halves))
    fully_shard(model, mesh=mesh["data"])
    for name, param in model.named_parameters():
        param.grad = torch.zeros_like(param)
        param.grad.to_local().copy_(part(whole[name].grad))
    (optimizer := build(model.parameters())).step()
    assert float(optimizer.grad_norm) == pytest.approx(float(expected.grad_norm))
    for name, param in model.named_parameters():
        torch.testing.assert_close(param.to_local(), part(whole[name]))

    optimizer.load_state_dict(expected.state_dict())
    for each in optimizer, expected:
        each.param_groups[0]["max_grad_norm"] = None  # the export would warn of it
    loaded, saved = (each.export_state_dict("torch")["state"] for each in (optimizer, expected))
    for number, tolerance in enumerate((0, 0.02)):
        actual, right = loaded[number]["exp_avg"].to_local(), part(saved[number]["exp_avg"])
        assert (actual - right).norm() <= tolerance * right.norm()


def test_fsdp_cuts_each_uneven_shard_of_tensor_parallelism_on_its_own():
    on_ranks(6, _step_uneven_rows_under_fsdp)


def _step_with_partial_sums():
    """As sequence parallelism leaves them for the weight of a norm."""
    mesh, results = init_device_mesh("cpu", (2,)), []
    for rule, placement in itertools.product(
        (optim8.SGD, torch.optim.SGD), (Replicate(), Shard(0))
    ):
        param = nn.Parameter(distribute_tensor(torch.zeros(5), mesh, [placement]))
        optimizer = rule([param], lr=1)
        for _ in range(2):
            part = torch.arange(5.0) * (1 + dist.get_rank())
            param.grad = DTensor.from_local(part, mesh, [Partial()])
            optimizer.step()
        results.append(param.full_tensor().tolist())
    return results


def test_a_gradient_that_is_placed_otherwise_is_redistributed():
    assert on_ranks(2, _step_with_partial_sums) == [[[0, -6, -12, -18, -24]] * 4] * 2


# ---- Checkpoints ---------------------------------------------------------------------------------


def _save_and_load_each_layout(folder, whole):
    saved = {"unsharded": whole}
    for layout in LAYOUTS:
        model, optimizer = _trained(layout)
        _save(model, optimizer, folder / layout)
        saved[layout] = moments_of(model, optimizer)
        resumed = _loaded(layout, folder / layout)
        assert_same(states_of(*resumed), states_of(model, optimizer))
        resumed[0].load_state_dict(model.state_dict())
        train(model, optimizer, range(4, 6))
        train(*resumed, range(4, 6))
        assert_same(weights_of(resumed[0]), weights_of(model))
    names = list(LAYOUTS)
    for number, layout in enumerate(names):
        for source in "unsharded" if number % 2 else names[number - 4], names[number - 1]:
            _assert_within_one_rounding(*_loaded(layout, folder / source), saved[source])
    return saved


def test_state_resumes_exactly_in_its_layout_and_within_a_rounding_in_others(tmp_path):
    _save(*(unsharded := _trained(None)), tmp_path / "unsharded")
    saved = on_ranks(4, _save_and_load_each_layout, tmp_path, moments_of(*unsharded))[0]
    for layout in LAYOUTS:
        _assert_within_one_rounding(*(loaded := _loaded(None, tmp_path / layout)), saved[layout])
        if layout in ("rows", "FSDP over column-wise"):  # they cut between long rows
            assert_same(moments_of(*loaded)["uneven"], saved[layout]["uneven"])


# Between them: codes of two bytes, three arrays, both codecs, a residual and a history.
RULES = {
    "amsgrad": lambda params: optim8.Adam8bit(params, amsgrad=True, rounding="residual16"),
    "adagrad": lambda params: optim8.Adagrad8bit(params, percentile_clipping=50),
    "lion": lambda params: optim8.Lion8bit(params, codec="dynamic"),
}


def _move_each_way(folder):
    for (rule, build), options in zip(RULES.items(), (FLAT, NESTED, FLAT), strict=True):
        model, optimizer = _trained("FSDP over row-wise", build, dtype=torch.bfloat16)
        _save(model, optimizer, folder / rule, options)
        saved, states = moments_of(model, optimizer), states_of(model, optimizer)
        moved = _loaded("columns", folder / rule, options, build, dtype=torch.bfloat16)
        assert_moments_close(moments_of(*moved), saved, 0.03)
        for name, state in states_of(*moved).items():
            kept = state.keys() & {"residual", "history"}
            assert_same({key: state[key] for key in kept}, {key: states[name][key] for key in kept})


def _move_shards_with_gaps():
    """Only a full state dict can hold them."""
    gaps = (4,), [STRIDED]
    for source, target in (gaps, "columns"), ("experts twice", gaps), (gaps, gaps):
        model, optimizer = _trained(source)
        saved = _full_moments(optimizer)
        for options in FULL, BROADCAST:
            full = get_optimizer_state_dict(model, optimizer, options=options)
            heir = optim8.AdamW8bit((other := _model(target)).parameters())
            set_optimizer_state_dict(other, heir, full, options=options)
            assert_moments_close(_full_moments(heir), saved, 0.02 * (source != target))


def _full_moments(optimizer):
    states = optimizer.export_state_dict("torch")["state"]
    return {
        number: {key: state[key].full_tensor() for key in ("exp_avg", "exp_avg_sq")}
        for number, state in states.items()
    }


def test_other_rules_move_too_and_so_do_flattened_state_dicts(tmp_path):
    on_ranks(4, _move_each_way, tmp_path)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.10 cannot gather such shards")
def test_shards_with_gaps_move_through_full_state_dicts():
    on_ranks(4, _move_shards_with_gaps)


def _load_other_state(folder):
    for options in NESTED, FLAT:
        model, theirs = _trained("rows", lambda params: torch.optim.AdamW(params, lr=0.25))
        _save(model, theirs, folder / "torch", options)
        saved = moments_of(model, theirs)
        model, optimizer = _loaded("FSDP over row-wise", folder / "torch", options)
        _assert_within_one_rounding(model, optimizer, saved)
        assert optimizer.param_groups[0]["lr"] == 0.25
        assert "exp_avg_codes" in optimizer.state[model["lora_b"]]

        model, wide = _trained("columns", lambda params: optim8.AdamW(params, amsgrad=True))
        _save(model, wide, folder / "wide", options)
        loaded = _loaded("rows", folder / "wide", options, lambda p: optim8.AdamW(p, optim_bits=8))
        assert_same(moments_of(*loaded), moments_of(model, wide))


def test_a_checkpoint_of_torch_or_of_other_options_loads(tmp_path):
    on_ranks(4, _load_other_state, tmp_path)


def _load_scales_of_other_cuts(folder):
    """10 rows are cut into 3, 3, 3 and 1, or 3, 2, 3 and 2, and the scales have one shape."""
    shapes = {"table": (10, 200), "vector": (4098,)}
    build = lambda params: optim8.AdamW8bit(params, min_8bit_size=0)  # noqa: E731
    cuts = (
        ((4, 1), [Shard(0), Shard(0)]),
        ((2, 2), [Shard(0), Shard(0)]),
        ((2, 2), [STRIDED, Shard(0)]),
    )
    model, optimizer = _trained(cuts[1], build, shapes=shapes)
    _save(model, optimizer, folder)
    saved = moments_of(model, optimizer)
    for layout in cuts:
        loaded = _loaded(layout, folder, build=build, shapes=shapes)
        assert_moments_close(moments_of(*loaded), saved, 0.02)

    model, optimizer = _trained(((2, 2), [Shard(1), Shard(0)]), build, shapes=shapes)
    own = copy.deepcopy(optimizer.state_dict())
    cell = own["state"][0]["scales"].to_local()
    dist.broadcast(cell, 0)
    with pytest.raises(ValueError, match="scales is not sharded like the parameter"):
        optimizer.load_state_dict(own)
    cell.zero_()
    with pytest.raises(ValueError, match="do not say which shard"):
        optimizer.load_state_dict(own)

    for each in optimizer.state[model["table"]].values():  # as code that resets an optimizer does
        each.zero_()
    train(model, optimizer, range(1))
    before = moments_of(model, optimizer)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(moments_of(model, optimizer), before)


def test_scales_are_only_ever_read_for_their_own_shard(tmp_path):
    on_ranks(4, _load_scales_of_other_cuts, tmp_path)


MANY = {f"table{number}": (2048, 64) for number in range(24)}


def _save_many(folder):
    _save(*_trained(((2,), [Shard(1)]), steps=1, shapes=MANY), folder)


def test_resharding_holds_one_tensor_at_a_time_in_fp32(tmp_path):
    on_ranks(2, _save_many, tmp_path)
    model, optimizer = _trained(None, steps=1, shapes=MANY)
    state = get_optimizer_state_dict(model, optimizer)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        dcp.load({"optimizer": state}, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, state)
    events = profiler.profiler.kineto_results.events()
    changes = sorted(
        (each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]"
    )
    peak = max(itertools.accumulate(nbytes for _, nbytes in changes))
    size = math.prod(MANY["table0"])
    codes = 2.04 * size * len(MANY)
    assert codes < peak < 2 * codes + 2 * 8 * size  # what was read, the new state, and one tensor


# ---- Stored checkpoints --------------------------------------------------------------------------

GOLDEN = Path(__file__).parent / "golden"
STORED = {"long_rows": (6, 300), "short_rows": (51, 16), "vector": (701,), "bias": (3,)}


def _as_stored(params):
    return optim8.AdamW8bit(params, lr=0.125, min_8bit_size=256, rounding="residual16")


def write_stored(name, layout):
    """Format 1's was written by release 0.1.0, on 2 ranks that each had half of the rows."""
    os.chdir(GOLDEN)  # a checkpoint records its path
    model, optimizer = _trained(layout, _as_stored, shapes=STORED, dtype=torch.bfloat16)
    _save(model, optimizer, Path(name))
    residuals = {key: state["residual"] for key, state in states_of(model, optimizer).items()}
    expected = moments_of(model, optimizer), residuals
    if dist.get_rank() == 0:
        torch.save(expected, f"{name}/expected.pt")


def _load_stored(layouts):
    for (name, exact_in), layout in itertools.product(
        {"sharded-v1": None, "sharded-v2": "FSDP over row-wise"}.items(), layouts
    ):
        saved, residuals = torch.load(GOLDEN / name / "expected.pt")
        model, optimizer = _loaded(layout, GOLDEN / name, shapes=STORED, dtype=torch.bfloat16)
        moments, states = moments_of(model, optimizer), states_of(model, optimizer)
        assert_moments_close(moments, saved, 0.02 * (exact_in is None or layout != exact_in))
        if name == "sharded-v1" and layout in (None, "rows"):
            assert_same(moments["long_rows"], saved["long_rows"])
        for key, residual in residuals.items():
            assert torch.equal(
                states[key]["residual"].flatten(), residual.flatten().view(torch.uint8)
            )
        assert optimizer.param_groups[0]["lr"] == 0.125
        assert "exp_avg_codes" in states["short_rows"].keys() & states["vector"].keys()
        train(model, optimizer, range(1))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch reads no later release's files")
def test_the_stored_checkpoint_of_each_format_loads():
    _load_stored([None])
    on_ranks(4, _load_stored, ["rows", "FSDP over row-wise"])
