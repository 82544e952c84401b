"""DistributedDataParallel: every rank steps whole tensors."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from shards import assert_same, network, states_of, weights_of
from torch.nn.parallel import DistributedDataParallel

import optim8


def _train_replica(bucket_view):
    model = network().bfloat16()
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    optimizer = optim8.AdamW8bit(
        wrapped.parameters(), 1e-2, max_grad_norm=1, percentile_clipping=50
    )
    torch.manual_seed(dist.get_rank())  # rounding must not draw on it
    losses = []
    for _ in range(20):
        inputs = torch.randn(64, 256).bfloat16()
        loss = torch.nn.functional.mse_loss(wrapped(inputs), inputs[:, :3])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, [weights_of(model), states_of(model, optimizer)]


@pytest.mark.parametrize("bucket_view", [False, True])
def test_replicas_stay_bit_identical(bucket_view):
    (losses, first), (other_losses, second) = on_ranks(2, _train_replica, bucket_view)
    assert losses != other_losses
    assert losses[-1] < losses[0] / 2
    assert "exp_avg_codes" in first[1]["0.weight"]
    assert_same(second, first)


def _step_in_backward():
    model = DistributedDataParallel(network())
    with pytest.raises(ValueError, match=r"module\.0\.weight would be stepped before DDP"):
        optim8.step_in_backward(optim8.AdamW8bit(model.named_parameters()))


def test_stepping_in_backward_is_refused():
    on_ranks(2, _step_in_backward)
