"""Fine-tunes a language model with Hugging Face's Trainer and 8-bit optimizer state.

It stops halfway, resumes from the checkpoint in a new Trainer, and reports the memory used.
Needs `pip install transformers accelerate`.
"""

import argparse
import resource
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import optim8

DOCS = Path(__file__).resolve().parents[2] / "docs"
OPTIMIZERS = [name for name in optim8.__all__ if name.endswith("bit")]
TOKENS = 128  # in one example

Examples = list[dict[str, torch.Tensor]]


class StopAt(transformers.TrainerCallback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **_: object,
    ) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def read_examples(args: argparse.Namespace) -> tuple[Examples, Examples]:
    """Those to train on, and a few from the end of the text that are held out."""
    try:
        files = [args.text] if args.text else sorted(DOCS.glob("*.md"))
        text = "\n".join(file.read_text(encoding="utf-8-sig") for file in files)
        if "\0" in text:
            raise UnicodeError("it has zero bytes")
    except UnicodeError as error:
        raise SystemExit(f"cannot read the text as UTF-8 (convert any UTF-16): {error}") from None
    except OSError as error:
        raise SystemExit(f"cannot read the text: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * TOKENS:
        raise SystemExit(f"the text has {len(tokens)} tokens, and needs {2 * TOKENS} or more")
    examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, TOKENS, TOKENS)]
    held_out = min(8, len(examples) // 2)
    return examples[:-held_out], examples[-held_out:]


def make_trainer(args: argparse.Namespace, folder: Path, stop: int) -> transformers.Trainer:
    training, held_out = read_examples(args)
    settings = transformers.TrainingArguments(
        output_dir=str(folder),
        learning_rate=args.lr,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        weight_decay=0.01,
        logging_steps=5,
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
        disable_tqdm=True,
        report_to=[],
    )
    return transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(args.model),
        args=settings,
        train_dataset=training,
        eval_dataset=held_out,
        callbacks=[StopAt(stop)],
        # The one line that optim8 needs.
        optimizer_cls_and_kwargs=optim8.for_trainer(getattr(optim8, args.optimizer), settings),
    )


def report_memory(trainer: transformers.Trainer, checkpoint: Path) -> None:
    optimizer: Any = trainer.optimizer
    values = [value for state in optimizer.state.values() for value in state.values()]
    sizes = {
        "optimizer state": sum(value.nbytes for value in values if torch.is_tensor(value)),
        "its checkpoint file": (checkpoint / "optimizer.pt").stat().st_size,
        "state of torch.optim.AdamW": sum(2 * param.nbytes for param in optimizer.state),
        "peak of the process": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }
    if torch.cuda.is_available():
        sizes["peak on the GPU"] = torch.cuda.max_memory_allocated()
    for label, size in sizes.items():
        print(f"{label:<28}{size / 1e6:10.2f} MB")


def finetune(args: argparse.Namespace, folder: Path) -> transformers.Trainer:
    halfway = args.steps // 2
    trainer = make_trainer(args, folder, halfway)
    first_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    del trainer

    checkpoint = folder / f"checkpoint-{halfway}"
    print(f"Stopped. Resuming from {checkpoint}")
    trainer = make_trainer(args, folder, args.steps)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    last_loss = trainer.evaluate()["eval_loss"]
    print(f"\nHeld-out loss: {first_loss:.3f} before, {last_loss:.3f} after {args.steps} steps")
    report_memory(trainer, checkpoint)
    return trainer


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the project's docs)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--optimizer", default="AdamW8bit", choices=OPTIMIZERS, metavar="CLASS")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="keeps the checkpoints in this folder")
    args = parser.parse_args(words)
    if args.steps < 2:
        parser.error("--steps must be 2 or more, to stop halfway")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        finetune(arguments, arguments.output or Path(scratch))
