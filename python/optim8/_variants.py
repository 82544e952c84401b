"""Which state arrays each rule can have, as the library reports them."""

import ctypes
import functools
from contextlib import suppress
from itertools import product

from . import _library as lib


def _variants_of(rule: str) -> dict[frozenset[str], lib.Options]:
    """Options that call for each set of arrays."""
    variants = {}
    for switches in product((False, True), (False, True), (0, 0.5)):
        options = lib.default_options(rule)
        options.amsgrad, options.centered, options.momentum = switches
        with suppress(ValueError):  # the rule lacks one of them
            state = lib.describe_state(lib.Tensor(ctypes.sizeof(lib.Tensor)), options)
            variants[frozenset(lib.names_in(state))] = options
    return variants


_VARIANTS = {rule: _variants_of(rule) for rule in lib.RULES}


@functools.cache
def arrays_of(rule: str) -> frozenset[str]:
    """Of all its variants. Centered RMSprop can be given torch's square_avg."""
    return frozenset().union(*_VARIANTS[rule])


ARRAY_NAMES = frozenset().union(*map(arrays_of, lib.RULES))


def _mismatch(arrays: set[str], rule: str, name: str) -> ValueError:
    return ValueError(f"{name}: the state has {sorted(arrays)}, which is not the state of {rule}")


def check_arrays(arrays: set[str], rule: str, name: str) -> None:
    """They may mix variants, as those of torch's centered RMSprop do."""
    variants = _VARIANTS[rule]
    if arrays.difference(*variants) or not any(each <= arrays for each in variants):
        raise _mismatch(arrays, rule, name)


def refuse_another_rules(keys: set[str], rule: str, name: str) -> None:
    """A caller's entry may have the name of another rule's array. But the whole of that rule's
    state is no such accident."""
    arrays = keys & ARRAY_NAMES
    if arrays - arrays_of(rule) and any(frozenset(arrays) in each for each in _VARIANTS.values()):
        raise _mismatch(arrays, rule, name)


def options_for(arrays: set[str], rule: str, name: str) -> lib.Options:
    """New options that call for just these arrays."""
    options = _VARIANTS[rule].get(frozenset(arrays))
    if options is None:
        raise _mismatch(arrays, rule, name)
    return lib.Options.from_buffer_copy(options)
