"""Real processes, joined over gloo on loopback."""

import datetime
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 120

# Importing these takes seconds, so the ranks are forked from a server that has done it once.
multiprocessing.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
    ]
)


def _run_rank(rank, count, folder, function):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="optim8")
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS),
    )
    arguments = torch.load(folder / "arguments.pt", weights_only=False)
    torch.save(function(*arguments), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function, *arguments):
    """What the function returns on each rank. An exception on any rank is raised here."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save(arguments, folder / "arguments.pt")  # or each tensor would take a descriptor
        context = torch.multiprocessing.start_processes(
            _run_rank,
            (count, folder, function),
            count,
            join=False,
            daemon=True,
            start_method="forkserver",
        )
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while not context.join(timeout=1):
                assert time.monotonic() < deadline, "the ranks hang"
        finally:
            for process in context.processes:
                process.kill()
        return [torch.load(folder / f"{rank}.pt") for rank in range(count)]
