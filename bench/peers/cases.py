"""What is timed, and the speed that optim8 aims at in each case."""

from collections.abc import Iterator
from dataclasses import dataclass

from .shapes import MODELS, SIZES, Shapes

PYTHON, C = "optim8", "optim8 C"
FLOOR = "floor"  # the bare loop, or on a GPU a copy of as many bytes
TORCH, BITSANDBYTES, TORCHAO, FLASHOPTIM = "torch fused", "bitsandbytes", "torchao", "FlashOptim"

UNSHARDED = "unsharded"  # optim8 through Python, on plain tensors of the same bytes

SASS = "cuda/sass"  # the one case that counts instructions, and so needs no GPU

LEARNING_RATE, WEIGHT_DECAY, MOMENTUM, MAX_GRAD_NORM = 1e-3, 0.1, 0.9, 1.0


@dataclass(frozen=True)
class Variant:
    """How a step differs from AdamW on fp32 weights with the default 8-bit state."""

    rule: str = "adamw"
    bf16: bool = False  # for all but torch fused, which has no sound way to step bf16 weights
    bits: int = 8
    codec: str = "adaptive"
    clips: bool = False
    avx2: bool = False
    sharded: bool = False  # optim8 has the tensors as DTensor shards, or in C as shards


VARIANTS = {
    "fp32": Variant(),
    "bf16": Variant(bf16=True),
    "clip": Variant(clips=True),
    "32bit": Variant(bits=32),
    "sgd": Variant(rule="sgd"),
    "avx2": Variant(avx2=True),
    "dynamic": Variant(codec="dynamic"),
    "dtensor": Variant(sharded=True),
    "8bit-peers": Variant(),
    "8bit-peers-bf16": Variant(bf16=True),
}

# Each rival, with how many times as fast optim8 should be, if there is an aim.
Targets = dict[str, float | None]


@dataclass(frozen=True)
class Case:
    device: str
    variant_name: str
    tensors: str
    shapes: Shapes
    targets: Targets
    by_default: bool

    @property
    def name(self) -> str:
        return f"{self.device}/{self.variant_name}/{self.tensors}"

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.variant_name]


def _case(
    device: str, variant: str, tensors: str, targets: Targets, by_default: bool = True
) -> Case:
    rivals = {TORCH: None, FLOOR: None, **targets}
    return Case(device, variant, tensors, (MODELS | SIZES)[tensors], rivals, by_default)


# The sweep's smaller sizes show fixed costs and caches, and have no targets.
_BEYOND_CACHES = (*MODELS, "128M", "500M")
_WITHIN_15_PERCENT: Targets = {UNSHARDED: 0.87}


def _cpu_cases() -> Iterator[Case]:
    for tensors in MODELS | SIZES:
        fp32: Targets = {TORCH: 2} if tensors == "lora" else {TORCH: 1.6, FLOOR: 0.9}
        aimed = tensors in _BEYOND_CACHES
        yield _case("cpu", "fp32", tensors, fp32 if aimed else {})
        yield _case("cpu", "bf16", tensors, {TORCH: 2.5} if aimed else {})
    aims = {"clip": 1.8, "32bit": 1.0, "sgd": 1.3, "avx2": 1.3, "dynamic": 1.2}
    for variant, aim in aims.items():
        for tensors in MODELS:
            yield _case("cpu", variant, tensors, {TORCH: aim}, by_default=tensors == "gpt2")
    yield _case("cpu", "dtensor", "lora", _WITHIN_15_PERCENT)
    # These two take seconds a step, so they get cases of their own, which end after few rounds.
    for tensors in MODELS:
        by_default = tensors in ("gpt2", "lora")
        yield _case("cpu", "8bit-peers", tensors, {BITSANDBYTES: 50, TORCHAO: 50}, by_default)


def _cuda_cases() -> Iterator[Case]:
    for tensors in MODELS | SIZES:
        for variant, over_torch in ("fp32", 1.6), ("bf16", 2.5):
            targets: Targets = {}
            if tensors in _BEYOND_CACHES:
                targets[TORCH] = over_torch
            if tensors in ("llama", "128M", "500M"):
                targets[FLOOR] = 0.9
            yield _case("cuda", variant, tensors, targets)
    yield _case("cuda", "dtensor", "lora", _WITHIN_15_PERCENT)
    # torchao compiles for seconds for each shape and dtype, so it gets the lists with few shapes.
    peers: dict[str, Targets] = {
        "lora": {BITSANDBYTES: 20, FLASHOPTIM: 5, TORCHAO: 5},
        "llama": {BITSANDBYTES: 3, FLASHOPTIM: 1.3, TORCHAO: 1.3},
    }
    for tensors in dict.fromkeys((*peers, *MODELS)):
        targets = peers.get(tensors, {BITSANDBYTES: 3, FLASHOPTIM: 1.3})
        for variant in "8bit-peers-bf16", "8bit-peers":
            yield _case("cuda", variant, tensors, targets)


CASES = {case.name: case for case in (*_cpu_cases(), *_cuda_cases())}
