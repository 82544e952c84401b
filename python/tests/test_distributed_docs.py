"""The snippets of docs/distributed.md, run as they are written, beside torch.optim.AdamW."""

from collections import OrderedDict

import pytest
import torch
from manual import snippets_of
from ranks import on_ranks
from shards import (
    assert_moments_close,
    assert_moved_alike,
    assert_same,
    moments_of,
    weights_of,
)
from support import noise
from torch import nn

import optim8

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHARD, SAVE, RESUME, LOAD_WHOLE, ONE_PROCESS = snippets_of("docs/distributed.md")


def _network(seed=0):
    torch.manual_seed(seed)
    layers = {"up": nn.Linear(96, 600), "act": nn.GELU(), "down": nn.Linear(600, 96)}
    return nn.Sequential(OrderedDict(layers | {"head": nn.Linear(96, 50)}))


def _sharded(data_ranks, tensor_ranks, seed=0):
    sizes = {"data_ranks": data_ranks, "tensor_ranks": tensor_ranks}
    names = SHARD.run(model=_network(seed), device_type="cpu", **sizes)
    return {key: names[key] for key in ("model", "optimizer")}


def _train(steps, model, optimizer):
    """All ranks have the same batch, so that no layout changes the gradients."""
    for step in steps:
        inputs = noise((32, 96), step)
        (10 * nn.functional.mse_loss(model(inputs), inputs[:, :50])).backward()
        if not isinstance(optimizer, optim8.Optimizer):
            assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def _train_and_resume(folder, path):
    _train(range(5), **(run := _sharded(2, 2)))
    SAVE.run(folder=folder, **run)
    saved, ends = moments_of(**run), [_train(range(5, 10), **run)]
    for shape in (2, 2), (4, 1):
        RESUME.run(folder=folder, **(run := _sharded(*shape, seed=1)))
        assert_moments_close(moments_of(**run), saved, 0.02 * (shape != (2, 2)))
        ends.append(_train(range(5, 10), **run))
    LOAD_WHOLE.run(path=path, **(run := _sharded(2, 2)))
    return saved, ends, moments_of(**run)


def test_fsdp_over_tensor_parallelism_follows_torch_and_resumes_anywhere(tmp_path):
    theirs = torch.optim.AdamW((model := _network()).parameters())
    start, expected = weights_of(model), _train(range(10), model, theirs)
    torch.save(theirs.state_dict(), path := tmp_path / "torch.pt")
    saved, ends, imported = on_ranks(4, _train_and_resume, tmp_path / "run", path)[0]
    assert_moments_close(imported, moments_of(model, theirs), 0.02)
    assert_same(ends[1], ends[0])

    model = _network(seed=1)
    alone = {"model": model, "optimizer": optim8.AdamW8bit(model.parameters())}
    RESUME.run(folder=tmp_path / "run", **alone)
    assert_moments_close(moments_of(**alone), saved, 0.02)
    for weights in *ends, _train(range(5, 10), **alone):
        assert_moved_alike(weights, expected, start, 0.03)


def test_the_snippet_for_one_process_steps_with_unscaled_gradients():
    model, reference, inputs = _network(), _network(), noise((32, 96), 0)
    optimizer = ONE_PROCESS.run(optim8=optim8, model=model, inputs=inputs)["optimizer"]
    reference(inputs).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    assert float(optimizer.grad_norm) == pytest.approx(float(norm), rel=1e-5)
