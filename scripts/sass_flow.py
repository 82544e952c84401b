"""Reads a kernel's SASS, and finds the common path to each loop, round it and out of it.

Where the code branches, the common path takes the arm that accesses more global memory: the other
one is for threads that have no elements. Loads amid arithmetic do not count, since they are the
careful update's. Between equals it takes the shorter arm, and it makes no call.

Here the path loads at 20, skips the careful update at 50, and stores at 80:

>>> listing = '''
...     /*0000*/ S2R R0, SR_TID.X ;
...     /*0010*/ @P0 BRA 0x30 ;
...     /*0020*/ LDG.E.128 R4, desc[UR4][R2.64] ;
...     /*0030*/ MUFU.RSQ R1, R6 ;
...     /*0040*/ @P1 BRA 0x70 ;
...     /*0050*/ FSEL R1, R1, R2, P2 ;
...     /*0060*/ FSEL R3, R3, R4, P2 ;
...     /*0070*/ LDG.E R8, desc[UR4][R10.64] ;
...     /*0080*/ @P3 STG.E.U16 desc[UR4][R2.64], R4 ;
...     /*0090*/ @P4 BRA 0x10 ;
...     /*00a0*/ EXIT ;'''
>>> [flow] = common_flows(parse(listing))
>>> [f"{instruction.address:x}" for instruction in flow.loop]
['10', '20', '30', '40', '70', '80', '90']
>>> len(flow.before), len(flow.after), bytes_of(flow.loop, "LDG"), bytes_of(flow.loop, "STG")
(1, 1, 20, 2)

The second load starts only after the thread has waited for the first:

>>> bytes_in_flight(flow.loop)
16
>>> bytes_in_flight(common_flows(parse(listing.replace("R1, R6", "R1, R0")))[0].loop)
20

With a call that cannot be avoided, there is no such path:

>>> common_flows(parse(listing.replace("MUFU.RSQ R1, R6", "CALL.REL.NOINC 0xe0")))
[]
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

INSTRUCTION_BYTES = 16
LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
END = -1  # the address that EXIT goes to


@dataclass(frozen=True)
class Instruction:
    address: int
    predicated: bool
    opcode: str
    operands: str

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def access_bytes(self) -> int:
        return next((ACCESS_BYTES[p] for p in self.opcode.split(".") if p in ACCESS_BYTES), 4)

    @property
    def registers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]

    @property
    def successors(self) -> list[int]:
        """Where control can go without a call."""
        following = [self.address + INSTRUCTION_BYTES]
        if self.name in ("BRX", "JMX", "JMP"):
            raise ValueError(f"cannot follow {self.opcode} at {self.address:#x}")
        # Some architectures leave a long loop by a conditional call over its branch back.
        leaves_loop = (
            self.name == "CALL"
            and self.predicated
            and self.operands == hex(following[0] + INSTRUCTION_BYTES)
        )
        if self.name == "BRA" or leaves_loop:
            *conditions, target = self.operands.split(",")
            return [int(target, 16), *(following if self.predicated or conditions else [])]
        if self.name in ("CALL", "RET", "EXIT", "BPT"):
            return [END] * (self.name == "EXIT") + following * self.predicated
        return following


Code = dict[int, Instruction]
Path = list[Instruction]


@dataclass(frozen=True)
class Flow:
    before: Path
    loop: Path
    after: Path


def parse(listing: str) -> Code:
    """One function of cuobjdump's listing, by address."""
    return {
        int(address, 16): Instruction(int(address, 16), bool(guard), opcode, operands.strip())
        for address, guard, opcode, operands in LINE.findall(listing)
    }


def bytes_of(path: Path, name: str) -> int:
    """Lookups in constant tables do not count."""
    return sum(i.access_bytes for i in path if i.name == name and ".CONSTANT" not in i.opcode)


def bytes_in_flight(path: Path) -> int:
    """The most bytes that a thread has asked for and not yet used."""
    pending: list[tuple[set[int], int]] = []
    most = 0
    for instruction in path:
        if any(targets.intersection(instruction.registers) for targets, _ in pending):
            pending = []  # loads share a few scoreboards, so this may wait for all
        if bytes_of([instruction], "LDG"):
            first, size = instruction.registers[0], instruction.access_bytes
            pending.append((set(range(first, first + (size + 3) // 4)), size))
            most = max(most, sum(size for _, size in pending))
    return most


def busiest(path: Path) -> tuple[int, int]:
    runs = ([*run] for _, run in groupby(path, lambda instruction: instruction.name == "BRA"))
    fetched = sum(bytes_of(run, "LDG") for run in runs if all(i.name != "FFMA" for i in run))
    return -fetched - bytes_of(path, "STG"), len(path)


def shortest(path: Path) -> tuple[int, int]:
    return 0, len(path)


def best_path(
    code: Code, start: int, goal: int, rank: Callable[[Path], tuple[int, int]], avoid: int | None
) -> Path:
    """From `start` up to `goal`, passing no address twice. Empty if there is none."""
    ways: dict[int | None, Path | None] = {avoid: None}

    def way_from(first: int) -> Path | None:
        if first not in ways:
            ways[first] = None  # until known, so that other loops are left after one turn
            run = [code[first]]
            while (
                run[-1].name != "BRA"
                and len(onward := run[-1].successors) == 1
                and onward[0] not in (goal, avoid, END)
            ):
                run.append(code[onward[0]])
            tries = [
                [] if address == goal else None if address == END else way_from(address)
                for address in run[-1].successors
            ]
            if arms := [arm for arm in tries if arm is not None]:
                ways[first] = run + min(arms, key=rank)
        return ways[first]

    return way_from(start) or []


def common_flows(code: Code) -> list[Flow]:
    """One for each loop that loads 16 bytes at a time."""
    branches = [instruction for instruction in code.values() if instruction.name == "BRA"]
    flows = []
    for head in sorted({b.successors[0] for b in branches if b.successors[0] < b.address}):
        loop = best_path(code, head, head, busiest, None)
        if any(
            instruction.name == "LDG" and instruction.access_bytes == 16 for instruction in loop
        ):
            last_exit = next(i for i in reversed(loop) if len(i.successors) > 1)
            after = best_path(code, last_exit.address, END, shortest, head)[1:]
            flows.append(Flow(best_path(code, 0, head, busiest, None), loop, after))
    return flows
