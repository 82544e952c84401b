"""Options, and the ways that a program ends."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]

Number = TypeVar("Number", int, float)


def parser_for(program: str, description: str | None) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(program, description=description, formatter_class=layout)


def positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    """The type of an option that is finite and above zero."""

    def parse(argument: str) -> Number:
        if not 0 < (value := kind(argument)) < math.inf:
            raise ValueError(argument)
        return value

    parse.__name__ = f"positive {kind.__name__}"  # argparse's message names it
    return parse


@contextmanager
def ending_plainly(program: str, what_is_kept: str) -> Iterator[None]:
    """Bad input, a file that cannot be used and an interrupt get a line, and no traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"{program}: {error}")
    except KeyboardInterrupt:
        print(f"\nInterrupted. {what_is_kept}", file=sys.stderr)
        sys.exit(130)
