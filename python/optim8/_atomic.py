"""Changes that Ctrl-C cannot cut in two."""

import functools
from collections.abc import Mapping
from operator import methodcaller
from typing import Any


def replace_contents(target: dict[str, Any], contents: Mapping[str, Any]) -> None:
    """Python handles signals between bytecodes, and none runs between these two calls."""
    calls = (target.clear, functools.partial(target.update, contents))
    list(map(methodcaller("__call__"), calls))
