"""ZeroRedundancyOptimizer on two and three ranks, beside torch.optim and a plain optimizer."""

import pytest
import torch
import torch.distributed as dist
from engines import (
    FIRST,
    OVER_A_TENSOR,
    OVER_THE_MODEL,
    SECOND,
    bytes_an_element,
    copies_of,
    error,
    groups_of,
    loss_of,
    network,
    on_ranks,
    refusal,
    train,
)
from snippets import run_snippet
from support import same_bits
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import optim8

BAD_OVERRIDES = {"is_sparse": True, "optim_bits": 16}


def build(kind, **options):
    model = DistributedDataParallel(network())
    return model, ZeroRedundancyOptimizer(groups_of(model), kind, lr=1e-3, **options)


def weights_after(model, optimizer, steps):
    train(model, optimizer, steps, lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
    return copies_of(model)


def saved_halfway(model, optimizer, path):
    weights_after(model, optimizer, FIRST)
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save((model.module.state_dict(), optimizer.state_dict()), path)
    dist.barrier()
    return weights_after(model, optimizer, SECOND)


def resumed(path):
    model, optimizer = build(optim8.AdamW8bit)
    weights, state = torch.load(path)
    model.module.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return weights_after(model, optimizer, SECOND), optimizer


def first_step_of(kind, override=None, **options):
    """Of one tensor, so that the other rank holds nothing."""
    weight = torch.nn.Parameter(torch.ones(5000))
    if override:
        optim8.GlobalOptimManager.get_instance().override_config(weight, key_value_dict=override)
    optimizer = ZeroRedundancyOptimizer([weight], kind, **options)
    weight.sum().backward()
    return refusal(optimizer.step), bool((weight == 1).all())


def beside_a_plain_optimizer(kind, **options):
    model = DistributedDataParallel(network())
    plain = weights_after(model, kind(groups_of(model), lr=1e-3, **options), FIRST)
    return weights_after(*build(kind, **options), FIRST), plain


def on_two(folder):
    results = {
        "torch": saved_halfway(*build(torch.optim.AdamW), folder / "torch"),
        "8-bit": saved_halfway(*build(optim8.AdamW8bit), folder / "8-bit"),
        "buckets": weights_after(
            *build(optim8.AdamW8bit, parameters_as_bucket_view=True), [*FIRST, *SECOND]
        ),
        "from torch": resumed(folder / "torch")[0],
    }
    results["resumed"], optimizer = resumed(folder / "8-bit")
    results["bytes"], results["left over"] = bytes_an_element(optimizer.optim), len(optimizer.state)
    for cause, (kind, options) in OVER_THE_MODEL.items():
        results[cause] = first_step_of(kind, **options)
    for cause, (kind, options) in OVER_A_TENSOR.items():
        results[cause] = beside_a_plain_optimizer(kind, **options)
    for key, value in BAD_OVERRIDES.items():
        results[key] = first_step_of(optim8.AdamW8bit, {key: value})
    names = run_snippet("ZeroRedundancyOptimizer", model=network(), batches=FIRST, loss_of=loss_of)
    return results | {"snippet": dist.get_rank() or names["optimizer"].state_dict()["state"][0]}


def on_three(folder):
    return resumed(folder / "8-bit")[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("zero")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_ranks(2, on_two, folder)


def test_it_follows_torch(ranks):
    for results in ranks:
        assert error(results["8-bit"], results["torch"]) < 0.03
        assert same_bits(results["buckets"], results["8-bit"])


def test_it_resumes_its_own_checkpoint_exactly_and_that_of_torch(ranks):
    for results in ranks:
        assert same_bits(results["resumed"], results["8-bit"])
        assert error(results["from torch"], results["torch"]) < 0.02


def test_a_resumed_run_holds_only_8_bit_state(ranks):
    for results in ranks:
        assert results["bytes"] < 2.1
        assert results["left over"] == 0


def test_it_resumes_on_three_ranks_and_in_a_plain_optimizer(ranks, folder):
    """The gradients are summed in another order."""
    weights, state = torch.load(folder / "8-bit")
    (model := network()).load_state_dict(weights)
    (optimizer := optim8.AdamW8bit(groups_of(model))).load_state_dict(state)
    for each in (weights_after(model, optimizer, SECOND), *on_ranks(3, on_three, folder)):
        assert error(each, ranks[0]["8-bit"]) < 1e-3


@pytest.mark.parametrize("cause", OVER_THE_MODEL)
def test_sums_over_the_model_are_refused_on_every_rank(ranks, cause):
    for message, is_unchanged in (each[cause] for each in ranks):
        assert message.startswith(cause)
        assert "ZeroRedundancyOptimizer" in message
        assert is_unchanged


@pytest.mark.parametrize("key", BAD_OVERRIDES)
def test_a_bad_override_is_refused_on_every_rank(ranks, key):
    for message, is_unchanged in (each[key] for each in ranks):
        assert key in message
        assert is_unchanged


@pytest.mark.parametrize("cause", OVER_A_TENSOR)
def test_sums_over_a_tensor_are_those_of_a_plain_optimizer(ranks, cause):
    assert all(same_bits(*each[cause]) for each in ranks)


def test_the_snippet(ranks):
    state = ranks[0]["snippet"]
    assert (state["step"], state["exp_avg_codes"].shape) == (len(FIRST), (71, 257))
