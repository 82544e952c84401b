"""Gradients and weights from a training run, for a sample of each weight matrix."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from optim8._native import BLOCK_SIZE
from training.workloads import Workload

SAMPLE_SIZE = 4096  # the fewest elements that get 8-bit state, in all three libraries
_LEARNING_RATE = 2e-3
_PEERS_BLOCK_SIZE = 256
_STEPS_AT_ONCE = 50  # bounds the memory, however long the run


class Recording(NamedTuple):
    """A row for each step, with the samples side by side."""

    weights: Tensor
    grads: Tensor


def sample_rows(matrix: Tensor) -> Tensor:
    """From all over the matrix, in runs of whole blocks: an element then shares its scale with the
    same neighbours as in the matrix."""
    rows, length = matrix.shape
    run = math.lcm(length, BLOCK_SIZE, _PEERS_BLOCK_SIZE) // length
    chosen = torch.randperm(rows // run)[: math.ceil(SAMPLE_SIZE / (run * length))]
    return (chosen[:, None] * run + torch.arange(run)).flatten()


class Recorder:
    """Trains with torch's 32-bit AdamW."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._samples = [
            (param, sample_rows(param))
            for param in workload.model.parameters()
            if param.dim() == 2 and param.numel() >= SAMPLE_SIZE
        ]
        self.shapes = [(len(rows), param.shape[1]) for param, rows in self._samples]

    def _steps(self) -> Iterator[tuple[Tensor, Tensor]]:
        workload = self._workload
        optimizer = torch.optim.AdamW(workload.model.parameters(), _LEARNING_RATE, fused=True)
        for batch in workload.batches():
            optimizer.zero_grad()
            workload.loss(batch).backward()  # type: ignore[no-untyped-call]
            weights, grads = [], []
            for param, rows in self._samples:
                assert param.grad is not None
                weights.append(param.detach()[rows].flatten())
                grads.append(param.grad[rows].flatten())
            yield torch.cat(weights), torch.cat(grads)
            optimizer.step()

    def record(self, steps: int) -> Iterator[Recording]:
        """The run in consecutive pieces."""
        remaining = islice(self._steps(), steps)
        while piece := list(islice(remaining, _STEPS_AT_ONCE)):
            weights, grads = zip(*piece, strict=True)
            yield Recording(torch.stack(weights), torch.stack(grads))
