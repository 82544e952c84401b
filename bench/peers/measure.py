"""Runs one case."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest import mock

import torch

from optim8 import _device, _native

from . import cases, machine
from .cases import Case
from .check import check_first_steps
from .native import ISA_AVX2, Handle, kernel_name
from .optimizers import is_missing, make_step
from .results import Result
from .rounds import Contender, Effort, run_rounds
from .shapes import parameter_count
from .shards import absent_ranks
from .workload import Workload


def _measure_here(case: Case, effort: Effort, result: Result) -> Result:
    variant = case.variant
    device = torch.device("cuda", 0) if case.device == "cuda" else torch.device("cpu")
    fp32 = Workload(case.shapes, torch.float32, device)
    shared = Workload(case.shapes, torch.bfloat16, device) if variant.bf16 else fp32
    handle = Handle(shared, variant)
    result.kernels, result.bytes_moved = handle.kernels, handle.bytes_moved

    # The check is the warm-up too: it compiles, and touches every page.
    contenders = {}
    for name in cases.PYTHON, cases.C, *(rival for rival in case.targets if rival != cases.FLOOR):
        if is_missing(name):
            result.missing.append(name)
            continue
        workload = fp32 if name == cases.TORCH else shared
        try:
            step = handle.step if name == cases.C else make_step(name, workload.params, variant)
            result.errors[name] = check_first_steps(step, workload, variant)
        except Exception as error:  # one broken contender should not cost the others their times
            result.failures[name] = f"{type(error).__name__}: {error}"
        else:
            contenders[name] = Contender(step, workload)

    floors = [Contender(floor, shared) for floor in handle.floors()]
    gc.collect()
    contenders[cases.FLOOR] = run_rounds(list(contenders.values()), floors, effort)
    result.seconds = {name: contender.seconds for name, contender in contenders.items()}
    return result


def _kernels_of_the_package() -> str:
    weight = torch.zeros(1)
    weight.grad = torch.zeros(1)
    with mock.patch.object(_native, "step", wraps=_native.step) as spy:
        make_step(cases.PYTHON, [weight], cases.Variant())()
    return kernel_name(spy.call_args.args[0])


def _measure_on_avx2(case: Case, effort: Effort, result: Result, threads: int) -> Result:
    torch.set_num_threads(threads)
    # The package has no option for the instruction set, so its one source of devices is replaced.
    with mock.patch.object(_device, "target_of", lambda _: (False, 0, threads, ISA_AVX2, 0)):
        in_use = torch.backends.cpu.get_cpu_capability().lower(), _kernels_of_the_package()
        if in_use != ("avx2", "avx2"):
            raise RuntimeError(f"PyTorch and optim8 were told to use AVX2, and use {in_use}")
        return _measure_here(case, effort, result)


def measure(case: Case, effort: Effort) -> Result:
    gc.collect()  # the last case's optimizers are in reference cycles
    torch.compiler.reset()  # or torchao would try the guards of earlier cases' shapes in each call
    result = Result(case.name, parameter_count(case.shapes), case.targets)
    result.skipped = machine.why_not_run(case)
    if result.skipped:
        return result
    if not case.variant.avx2:
        with absent_ranks() if case.variant.sharded else nullcontext():
            return _measure_here(case, effort, result)
    # PyTorch reads this variable once, so it takes a new process.
    with (
        mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY="avx2"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        threads = torch.get_num_threads()
        return child.submit(_measure_on_avx2, case, effort, result, threads).result()
