"""Trains with an installed package. The argument is the folder that it must come from."""

import importlib.metadata
import pathlib
import sys

import torch

import optim8

package = pathlib.Path(optim8.__file__).parent
assert package.is_relative_to(sys.argv[1]), package
assert optim8.__version__ == importlib.metadata.version("optim8")
assert (package / "py.typed").exists()

torch.set_num_threads(2)
weight = torch.ones(1 << 20, requires_grad=True)
weight.sum().backward()
optim8.AdamW8bit([weight], lr=0.1, weight_decay=0.5).step()
torch.testing.assert_close(weight, torch.full_like(weight, 0.85))

if sys.platform == "linux":
    mapped = {line.split()[-1] for line in pathlib.Path("/proc/self/maps").read_text().splitlines()}
    runtimes = [path for path in mapped if "libgomp" in path]
    assert len(runtimes) == 1, runtimes
