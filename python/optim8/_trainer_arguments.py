"""From the TrainingArguments of Hugging Face's Trainer to an optimizer's keywords."""

import ast
import sys
from typing import TYPE_CHECKING, Any, TypeVar

from ._callers import callers
from ._keywords import options_of
from ._optimizer import Optimizer

if TYPE_CHECKING:
    from transformers import TrainingArguments

Keywords = dict[str, Any]
Kind = TypeVar("Kind", bound=type[Optimizer])

_BETAS = ("beta1", "beta2", "beta3")


def _parsed(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _optim_args(args: "TrainingArguments") -> Keywords:
    keywords = {}
    for item in filter(None, "".join((args.optim_args or "").split()).split(",")):
        key, _, value = item.partition("=")
        if not (key and value):
            raise ValueError(
                f"optim_args={args.optim_args!r} must be key=value pairs between commas. "
                "Give betas as beta1, beta2 and beta3"
            )
        keywords[key] = _parsed(value)
    return keywords


def _refuse_being_replaced(args: "TrainingArguments") -> None:
    config = getattr(getattr(args, "deepspeed_plugin", None), "deepspeed_config", {})
    offload = config.get("zero_optimization", {}).get("offload_optimizer", {}).get("device", "none")
    if offload != "none" and config.get("zero_force_ds_cpu_optimizer", True):
        raise ValueError(
            "with offload_optimizer, Accelerate would replace optim8 by DeepSpeedCPUAdam: "
            'set "zero_force_ds_cpu_optimizer": false in the DeepSpeed config'
        )


def for_trainer(kind: Kind, args: "TrainingArguments", **options: object) -> tuple[Kind, Keywords]:
    """Returns a value for Hugging Face Trainer's `optimizer_cls_and_kwargs`.

    The learning rate, and the betas and eps of rules that have betas, come from `args`. Its
    `optim_args` come next, and `options` win over both.
    """
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise TypeError("for_trainer takes a class of optim8, and then the TrainingArguments")
    _refuse_being_replaced(args)
    known, given = options_of(kind._rule), _optim_args(args) | options
    if "weight_decay" in given:
        raise ValueError("Trainer sets weight_decay in each group: give it in TrainingArguments")
    keywords: Keywords = {"lr": args.learning_rate}
    if "betas" in known:
        betas = args.adam_beta1, args.adam_beta2, *known["betas"].default[2:]
        keywords["betas"] = tuple(map(given.pop, _BETAS, betas))
        if "eps" in known:
            keywords["eps"] = args.adam_epsilon
    return kind, keywords | given


def left_out_by_trainer(kind: type[Optimizer]) -> Keywords:
    """Trainer calls a class that it is given with only the keywords that came with it, and so drops
    its own learning rate. Nothing but the call stack tells the class that this is happening."""
    frames = callers() if "transformers.trainer" in sys.modules else ()
    creating = (each.f_locals for each in frames if each.f_code.co_name == "create_optimizer")
    trainer: Any = next(creating, {}).get("self")
    chosen, _ = getattr(trainer, "optimizer_cls_and_kwargs", None) or (None, {})
    if chosen is not kind:
        return {}
    args = trainer.args
    _, keywords = for_trainer(kind, args)
    # These are in the arguments whether or not anyone chose them, and suit only Adam.
    asked = _optim_args(args).keys()
    if (args.adam_beta1, args.adam_beta2) == (0.9, 0.999) and asked.isdisjoint(_BETAS):
        keywords.pop("betas", None)
    if args.adam_epsilon == 1e-8 and "eps" not in asked:
        keywords.pop("eps", None)
    return keywords
