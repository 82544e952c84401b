"""optim8's forms, under the names that the benchmarks give them."""

from typing import Any

OPTIM8_32BIT = "optim8-32bit"
OPTIM8_OPTIONS: dict[str, dict[str, Any]] = {
    "optim8": {"optim_bits": 8},
    "optim8-dynamic": {"optim_bits": 8, "codec": "dynamic"},
    OPTIM8_32BIT: {"optim_bits": 32},
}
