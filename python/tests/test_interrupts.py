"""Ctrl-C at each line of the package in turn leaves things as they were or as they were to be."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
from support import build, params_of, random_params, same_bits, set_grads, snapshot, train

import optim8

FILES = (str(Path(optim8.__file__).parent), str(Path(torch.optim.__file__).parent))


def is_interrupted(action, at):
    """At that one of the distinct lines which it runs."""
    seen = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(FILES):
            return None
        if event == "line":
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) > at:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with torch.enable_grad():  # in case no_grad is cut short
            action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def made(steps, **options):
    (dense, spaced) = random_params(shapes=[(16, 256), (8,)])
    optimizer = build("AdamW", [dense, torch.nn.Parameter(spaced.data[::2])], **options)
    train(optimizer, steps)
    return optimizer


def future_of(optimizer):
    train(optimizer, [9])
    return [*snapshot(optimizer), optimizer.loss_scale]


def assert_all_or_nothing(prepare, act):
    act(complete := prepare())
    allowed = [future_of(prepare()), future_of(complete)]
    outcomes = set()
    for line in itertools.count():
        optimizer = prepare()
        if not is_interrupted(lambda optimizer=optimizer: act(optimizer), line):
            break
        future = future_of(optimizer)
        matches = tuple(len(each) == len(future) and same_bits(each, future) for each in allowed)
        assert any(matches), f"at line {line}"
        outcomes.add(matches)
    assert len(outcomes) == 2


def test_a_load():
    saved = made(3, lr=0.5, optim_bits=32, dynamic_loss_scale=True, growth_interval=1).state_dict()
    assert_all_or_nothing(lambda: made(1), lambda optimizer: optimizer.load_state_dict(saved))


@pytest.mark.parametrize("change", [{}, {"optim_bits": 32}])
def test_the_first_step_after_a_load(change):
    saved = made(3).state_dict()

    def prepare():
        (optimizer := made(0)).load_state_dict(copy.deepcopy(saved))
        optimizer.param_groups[0].update(change)
        set_grads(params_of(optimizer), 3)
        return optimizer

    assert_all_or_nothing(prepare, lambda optimizer: optimizer.step())
