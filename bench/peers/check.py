"""A step that leaves work out would look fast, so each contender is checked before it is timed."""

import torch

from .cases import MAX_GRAD_NORM, Variant
from .optimizers import Step, torch_optimizer
from .workload import Workload

# Adam ignores the gradients' scale, so clipping shows only if the scale changes between steps.
_GRADIENT_SCALES = (128, 8, 16)
_SAMPLES = 512  # of each tensor
# 8-bit state and bf16 weights stay under this. A tensor that is left out is off by about 0.9.
_TOLERANCE = 0.2


class WrongStepError(Exception):
    pass


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements, with the first and the last."""
    count = min(_SAMPLES, tensor.numel())
    places = torch.linspace(0, tensor.numel() - 1, count, dtype=torch.float64).long()
    return tensor.detach().view(-1)[places.to(tensor.device)].cpu().double()


def _error(start: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """No weight counts as off by more than a typical move. Where a peer's second moment rounds to
    zero, a weight leaps, and that is poor accuracy rather than work left out."""
    move = (expected - start).square().mean().sqrt()
    return ((actual - expected) / move).clamp(-1, 1).square().mean().sqrt()


def check_first_steps(step: Step, workload: Workload, variant: Variant) -> float:
    """Takes a fresh contender's first steps beside torch's plain optimizer in float64. Returns the
    distance between the two, as a share of the distance moved, in the tensor where it is worst."""
    starts = [_sample(param) for param in workload.params]
    expected = torch.cat(starts)
    reference = torch_optimizer([expected], variant, fused=False)
    for scale in _GRADIENT_SCALES:
        workload.draw_gradients(scale)
        expected.grad = torch.cat([_sample(grad) for grad in workload.grads])
        if variant.clips:
            norm = torch.nn.utils.get_total_norm(workload.grads).item()
            expected.grad *= min(1, MAX_GRAD_NORM / norm)
        reference.step()
        step()

    ends = expected.split([len(start) for start in starts])  # type: ignore[no-untyped-call]
    errors = [
        _error(start, _sample(param), end)
        for param, start, end in zip(workload.params, starts, ends, strict=True)
    ]
    worst = torch.stack(errors).max().item()
    if not worst <= _TOLERANCE:
        raise WrongStepError(f"its weights are off by {worst:.0%} of the distance to move")
    return worst
