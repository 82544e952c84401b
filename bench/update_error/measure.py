"""Trains each model once a seed, and replays that run through all optimizers as it goes."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from tqdm import tqdm

from training.text import Corpus
from training.workloads import relu_network, transformer

from .contenders import EXACT, RULES, state_bytes_a_parameter
from .recording import Recorder, Recording
from .replay import Replay
from .tally import Errors, Tally

WORKLOADS = {"transformer": transformer, "relu": relu_network}
Plan = dict[str, list[str]]  # the contenders for each rule


class Result(NamedTuple):
    rule: str
    optimizer: str
    workload: str
    seed: int
    steps: int
    state_bytes: float  # a parameter
    errors: Errors


class Comparison:
    """Of one rule's contenders with its exact form."""

    def __init__(
        self, name: str, contenders: list[str], shapes: list[tuple[int, int]], seed: int
    ) -> None:
        rule = RULES[name]
        self._exact = Replay(EXACT, rule, shapes, seed, torch.float64)
        self._replays = {each: Replay(each, rule, shapes, seed) for each in contenders}
        self.tallies = {each: Tally(rule.gives_signs) for each in contenders}

    def add(self, recording: Recording) -> None:
        for weights, grads in zip(recording.weights, recording.grads, strict=True):
            exact = self._exact.update(weights, grads)
            for contender, replay in self._replays.items():
                self.tallies[contender].add(replay.update(weights, grads), exact)


def _run(
    plan: Plan, recorder: Recorder, seed: int, steps: int, title: str
) -> dict[str, Comparison]:
    comparisons = {rule: Comparison(rule, plan[rule], recorder.shapes, seed) for rule in plan}
    with tqdm(desc=title, total=steps, unit="step", disable=None) as progress:
        for recording in recorder.record(steps):
            for comparison in comparisons.values():
                comparison.add(recording)
            progress.update(len(recording.grads))
    return comparisons


def measure(
    plan: Plan, corpus: Corpus, workloads: list[str], seeds: int, steps: int
) -> Iterator[list[Result]]:
    """The results of each run, as it ends."""
    sizes = {
        (rule, contender): state_bytes_a_parameter(contender, RULES[rule])
        for rule in plan
        for contender in plan[rule]
    }
    for seed, workload in product(range(seeds), workloads):
        recorder = Recorder(WORKLOADS[workload](corpus, seed))
        comparisons = _run(plan, recorder, seed, steps, f"{workload}, seed {seed}")
        yield [
            Result(rule, each, workload, seed, steps, sizes[rule, each], tally.errors())
            for rule, comparison in comparisons.items()
            for each, tally in comparison.tallies.items()
        ]
