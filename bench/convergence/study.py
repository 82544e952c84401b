"""Gives each run a process of its own, and keeps its result for the next command."""

import hashlib
import json
import multiprocessing
import os
import sys
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from tqdm import tqdm

import optim8
from training import contenders as optim8_contenders
from training import text, workloads

from . import contenders, finetune
from . import run as run_module
from .run import Result, Run, train


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


@cache
def _training_code() -> str:
    modules = (text, workloads, optim8_contenders, contenders, finetune, run_module)
    return _digest(*(Path(str(module.__file__)).read_bytes() for module in modules))


@cache
def _library() -> str:
    files = sorted(file for folder in optim8.__path__ for file in Path(folder).iterdir())
    return _digest(*(file.read_bytes() for file in files if file.suffix in (".py", ".so")))


@cache
def _pretrained_model() -> str:
    """Fetches the weights, so that a failure comes before any training. Returns their revision."""
    from transformers.utils.hub import cached_file

    return Path(str(cached_file(finetune.MODEL, "model.safetensors"))).parent.name


def fingerprint(run: Run, corpus: text.Corpus) -> str:
    """Of all that a run's result depends on."""
    inputs = [repr(run), *corpus, _training_code(), version("torch")]
    inputs.append(torch.backends.cpu.get_cpu_capability())
    if run.case.device == "cuda":
        inputs.append(torch.cuda.get_device_name())
    if contenders.uses_optim8(run.contender, contenders.RULES[run.case.rule]):
        inputs.append(_library())
    if run.contender in contenders.BITSANDBYTES:
        inputs.append(version("bitsandbytes"))
    if run.case.workload == "distilgpt2":
        inputs += [version("transformers"), _pretrained_model()]
    return _digest(*(part.encode() for part in inputs))[:16]


def _train_and_keep(run: Run, corpus: text.Corpus, path: Path) -> None:
    try:
        result = train(run, corpus)
    except KeyboardInterrupt:
        sys.exit(130)
    except ValueError as error:
        sys.exit(str(error))
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(asdict(result)))
    partial.replace(path)


def _load(path: Path) -> Result | None:
    try:
        return Result(**json.loads(path.read_text()))
    except (FileNotFoundError, ValueError, TypeError):  # a damaged one is trained again
        return None


def _process_class(device: str) -> type[multiprocessing.process.BaseProcess]:
    if device == "cuda":  # which does not survive a fork
        return multiprocessing.get_context("spawn").Process
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or an import below might start it
    context = multiprocessing.get_context("forkserver")
    # Every run starts from the same memory, whatever it uses and whichever command trained it.
    gpt2 = ["transformers.models.gpt2.modeling_gpt2", "transformers.models.auto"]
    context.set_forkserver_preload([__name__, "torch._dynamo", "bitsandbytes", *gpt2])
    return context.Process


def complete(runs: list[Run], corpus: text.Corpus, folder: Path) -> dict[Run, Result]:
    """Trains the runs whose results are not in the folder yet."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {
        run: folder / f"{str(run).replace(' ', '-')}-{fingerprint(run, corpus)}.json"
        for run in runs
    }
    results = {run: result for run in runs if (result := _load(paths[run]))}
    missing = [run for run in runs if run not in results]
    print(f"{len(results)} of {len(runs)} runs are already in {folder}", file=sys.stderr)
    process_class = _process_class(runs[0].case.device)
    for run in tqdm(missing, "runs", len(runs), initial=len(results), unit="run"):
        process = process_class(target=_train_and_keep, args=(run, corpus, paths[run]), daemon=True)
        process.start()
        process.join()
        if not (result := _load(paths[run])):
            raise ChildProcessError(f"{run} failed with status {process.exitcode}")
        results[run] = result
    return {run: results[run] for run in runs}
