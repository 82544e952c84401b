"""Weights and gradients, which the contenders of a case share."""

import random

import torch

from .shapes import Shapes

# Gradients are tiled from a pool, since drawing each would take far longer than the steps. The
# tile's length is prime, so that it does not line up with blocks or rows.
_TILE = 262139
_WEIGHT_SCALE, _GRADIENT_SCALE = 0.02, 1e-3


class Workload:
    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.params = [
            torch.empty(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes
        ]
        self.grads = [torch.empty_like(param) for param in self.params]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad

        self._offsets = random.Random(0)
        noise = torch.randn(3, 2 * _TILE, generator=torch.Generator().manual_seed(0)).to(device)
        self._fill([param.detach() for param in self.params], noise[0] * _WEIGHT_SCALE)
        self._heavy_tailed = noise[1] * noise[2].exp() * _GRADIENT_SCALE

    def _fill(self, tensors: list[torch.Tensor], pool: torch.Tensor) -> None:
        pool = pool.to(tensors[0].dtype)
        for tensor in tensors:
            for tile in tensor.view(-1).split(_TILE):  # type: ignore[no-untyped-call]
                tile.copy_(pool.narrow(0, self._offsets.randrange(_TILE), len(tile)))

    def draw_gradients(self, scale: float = 1) -> None:
        """Stands in for a backward pass: other gradients at each call, at the same addresses."""
        self._fill(self.grads, self._heavy_tailed * scale)
