"""`python -m optim8` describes the installation, and tests a step on each device."""

import platform
import sys
from pathlib import Path

import torch

from . import _native


def main() -> int:
    has_cuda = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    print(f"python    {platform.python_version()} on {platform.platform()}")
    print(f"torch     {torch.__version__}, built {has_cuda}")
    print(f"package   {Path(__file__).parent}")
    lines: list[str] = []

    def show(line: str) -> None:
        lines.append(line)
        print(line, flush=True)  # a broken driver may end the process

    try:
        _native.diagnose(show)
    except RuntimeError as error:
        print(f"optim8: {error}", file=sys.stderr)
        return 1
    if any(line.startswith("cuda:") for line in lines) and not torch.cuda.is_available():
        print("This torch cannot use the GPUs. Get its build for this driver's CUDA: pytorch.org")
    return 0


if __name__ == "__main__":
    sys.exit(main())
