"""Accelerate's own functions for saving and loading an optimizer under FSDP2."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from shards import Tensors, assert_moments_close, assert_same, mesh_of, moments_of, sharded, train
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import optim8

accelerate, bitsandbytes = map(pytest.importorskip, ("accelerate", "bitsandbytes"))
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KINDS = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")


def _call(function, kind, model, optimizer, folder):
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    function(plugin, accelerate.PartialState(cpu=True), optimizer, model, folder)


def _fresh():
    model = sharded(Tensors(), mesh_of(2))
    return model, optim8.AdamW8bit(model.parameters(), lr=5.0)


def _load_and_save(folder, sources):
    rank = str(dist.get_rank())
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    results = {}
    for source, kind in itertools.product(sources, KINDS):
        _call(accelerate.utils.load_fsdp_optimizer, kind, *(run := _fresh()), folder / source)
        results[source, kind] = moments_of(*run), run[1].param_groups[0]["lr"]
    for kind in KINDS:
        train(*(run := _fresh()), range(3))
        _call(accelerate.utils.save_fsdp_optimizer, kind, *run, folder / "sharded")
        _call(
            accelerate.utils.load_fsdp_optimizer, kind, *(resumed := _fresh()), folder / "sharded"
        )
        assert_same(moments_of(*resumed), saved := moments_of(*run))
    return results, saved


def test_full_and_sharded_state_dicts_move_between_unsharded_runs_and_fsdp(tmp_path):
    sources = {
        "optim8": optim8.AdamW8bit,
        "torch": torch.optim.AdamW,
        "bitsandbytes": bitsandbytes.optim.AdamW8bit,
    }
    for source, build in sources.items():
        model = Tensors()
        train(model, optimizer := build(model.parameters(), lr=0.25), range(3))
        state = get_optimizer_state_dict(model, optimizer)
        dcp.save({"optimizer": state}, checkpoint_id=tmp_path / source / "optimizer_0")
        torch.save(optimizer.state_dict(), tmp_path / source / "optimizer.bin")  # as without FSDP
        if source == "torch":
            expected = moments_of(model, optimizer)

    (first, saved), (second, _) = on_ranks(2, _load_and_save, tmp_path, list(sources))
    for results in first, second:
        for (source, _), (moments, lr) in results.items():
            assert_moments_close(moments, expected, 0.06 if source == "bitsandbytes" else 0.03)
            assert lr == 0.25

    model = Tensors()
    optimizer = optim8.AdamW8bit(model.parameters())
    optimizer.load_state_dict(torch.load(tmp_path / "sharded/optimizer.bin"))
    assert_moments_close(moments_of(model, optimizer), saved, 0.02)
    optimizer = optim8.AdamW8bit(model.parameters())
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load({"optimizer": state}, checkpoint_id=tmp_path / "sharded/optimizer_0")
    set_optimizer_state_dict(model, optimizer, state)
    assert_moments_close(moments_of(model, optimizer), saved, 0.02)
