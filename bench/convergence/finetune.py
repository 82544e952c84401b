"""A pretrained model to fine-tune."""

import torch

from training.text import Corpus
from training.workloads import Workload

MODEL = "distilbert/distilgpt2"
_PIECE = 10_000  # characters; given a whole text, the tokenizer would set the peak of memory


def distilgpt2(corpus: Corpus, seed: int, batch_size: int) -> Workload:
    """The seed chooses only the batches: dropout stays off."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def encode(text: str) -> torch.Tensor:
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        return torch.tensor([token for piece in pieces for token in tokenizer.encode(piece)])

    def logits(tokens: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = model(tokens, use_cache=False).logits
        return result

    train, held_out = map(encode, corpus)
    return Workload(model, logits, train, held_out, 64, batch_size, seed)
