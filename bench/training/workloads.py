"""Language models to train from scratch. A seed fixes the weights and the batches.

workload = transformer(split(project_text()), seed=0)
for batch in itertools.islice(workload.batches(), 100):
    workload.loss(batch).backward()
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from .text import BYTES, Corpus, Words


@dataclass
class Workload:
    """A batch is rows of `context` tokens and the one after them."""

    model: nn.Module
    logits: Callable[[Tensor], Tensor]  # [row, position, token], for the last positions of a row
    train: Tensor
    held_out: Tensor
    context: int
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        if (tokens := min(len(self.train), len(self.held_out))) <= self.context:
            raise ValueError(
                f"the text is too short: a part of it has {tokens} tokens,"
                f" and the model reads {self.context + 1} at once"
            )

    def _rows(self, tokens: Tensor) -> Tensor:
        return tokens.unfold(0, self.context + 1, 1)

    def batches(self) -> Iterator[Tensor]:
        """Random rows of the training text, without end."""
        generator = torch.Generator().manual_seed(self.seed)
        rows = self._rows(self.train)
        while True:
            yield rows[torch.randint(len(rows), (self.batch_size,), generator=generator)]

    def held_out_batches(self, count: int) -> tuple[Tensor, ...]:
        """Rows from all over the held-out text, the same for every seed."""
        rows = self._rows(self.held_out)
        chosen = torch.arange(count * self.batch_size) * len(rows) // (count * self.batch_size)
        return rows[chosen].chunk(count)

    def loss(self, batch: Tensor) -> Tensor:
        """Cross-entropy in nats a token, on the model's device."""
        batch = batch.to(next(self.model.parameters()).device)
        logits = self.logits(batch[:, :-1]).float()
        targets = batch[:, -logits.shape[1] :]
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Transformer(nn.Module):
    """A pre-norm decoder. Its output layer is not tied, so its embedding's gradient is sparse."""

    def __init__(self, vocabulary: int, context: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                heads,
                4 * width,
                dropout=0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, vocabulary, bias=False)
        for matrix in (param for param in self.parameters() if param.dim() == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], x.device, x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits: Tensor = self.output(self.norm(x))
        return logits


def _on_words(model: Transformer, corpus: Corpus, seed: int, batch_size: int) -> Workload:
    words = Words(corpus.train, model.tokens.num_embeddings)
    train, held_out = (torch.tensor(words.encode(part)) for part in corpus)
    context = model.positions.num_embeddings
    return Workload(model, model, train, held_out, context, batch_size, seed)


def transformer(corpus: Corpus, seed: int, batch_size: int = 8) -> Workload:
    """Predicts words, most of which are rare: a batch touches few rows of the embedding."""
    torch.manual_seed(seed)
    model = Transformer(vocabulary=2048, context=32, width=128, depth=2, heads=4)
    return _on_words(model, corpus, seed, batch_size)


def gpt2_sized(corpus: Corpus, seed: int, batch_size: int = 16) -> Workload:
    """GPT-2's layers, with two tables of half its vocabulary in place of one. A GPU multiplies in
    bf16, as is usual at this size."""
    torch.manual_seed(seed)
    model = Transformer(vocabulary=25088, context=512, width=768, depth=12, heads=12)

    def logits(tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            result: Tensor = model(tokens)
        return result

    return replace(_on_words(model, corpus, seed, batch_size), logits=logits)


def relu_network(corpus: Corpus, seed: int, batch_size: int = 128) -> Workload:
    """Predicts a byte from the eight before. It has no normalization, so units die: their gradients
    turn to zero, and their state decays beside that of the living."""
    context, embedding, width = 8, 32, 256
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(BYTES, embedding),
        nn.Flatten(),
        nn.Linear(context * embedding, 2 * width),
        nn.ReLU(),
        nn.Linear(2 * width, width),
        nn.ReLU(),
        nn.Linear(width, BYTES),
        nn.Unflatten(1, (1, BYTES)),
    )
    train, held_out = (torch.tensor(list(part.encode())) for part in corpus)
    return Workload(model, model, train, held_out, context, batch_size, seed)
