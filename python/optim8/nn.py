"""The embeddings of `bitsandbytes.nn`, whose weights keep 32-bit state in 8-bit optimizers."""

from typing import Any

import torch

from ._overrides import GlobalOptimManager

__all__ = ["Embedding", "StableEmbedding"]


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` with Xavier-uniform weights and 32-bit optimizer state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401 - they are torch's
        super().__init__(*args, **kwargs)
        self._ask_for_32_bits()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._ask_for_32_bits()  # a copy is another module

    def _ask_for_32_bits(self) -> None:
        manager = GlobalOptimManager.get_instance()
        manager.register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class StableEmbedding(Embedding):
    """`optim8.nn.Embedding`, followed by a layer norm."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401 - they are torch's
        super().__init__(*args, **kwargs)
        self.norm = torch.nn.LayerNorm(self.embedding_dim, device=self.weight.device)

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 - torch's name
        rows = super().forward(input)
        normalized: torch.Tensor = self.norm(rows.to(self.norm.weight.dtype))
        return normalized.to(rows.dtype)
