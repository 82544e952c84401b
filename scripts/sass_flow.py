"""Reads a kernel's SASS and finds the common path round its block loop.

The loop is the cycle of the control-flow graph that takes square roots. From its head, each
conditional branch is decided by the first of these rules that applies:

1. An arm that calls a subroutine or leaves the loop is not taken. The slow paths of square root
   and division are subroutines.
2. If both arms take square roots of their own, they are two versions of the update, and the
   shorter is taken. The longer is the one for gradients that are not finite.
3. Otherwise the longer arm is taken, so code that may or may not run counts as if it did.

If the compiler made several copies of the loop, the longest result stands.

Here the path skips the call at 40, takes the update at 20 over the one at 70, and includes b0:

>>> listing = '''
...     /*0000*/ LDG.E.128 R4, desc[UR4][R2.64] ;
...     /*0010*/ @P0 BRA 0x70 ;
...     /*0020*/ MUFU.RSQ R1, R1 ;
...     /*0030*/ @!P1 BRA 0xa0 ;
...     /*0040*/ CALL.REL.NOINC 0xe0 ;
...     /*0050*/ NOP ;
...     /*0060*/ BRA 0xa0 ;
...     /*0070*/ MUFU.RSQ R1, R1 ;
...     /*0080*/ FSEL R1, R1, R2, P2 ;
...     /*0090*/ FSEL R3, R3, R4, P2 ;
...     /*00a0*/ @P3 BRA 0xc0 ;
...     /*00b0*/ STG.E.U16 desc[UR4][R2.64], R4 ;
...     /*00c0*/ @P4 BRA 0x0 ;
...     /*00d0*/ EXIT ;'''
>>> path = common_path(parse(listing))
>>> [f"{instruction.address:x}" for instruction in path]
['0', '10', '20', '30', 'a0', 'b0', 'c0']
>>> [instruction.access_bytes for instruction in path if instruction.name in ("LDG", "STG")]
[16, 2]

With a call that cannot be avoided, there is no such path:

>>> common_path(parse(listing.replace("@P3 BRA 0xc0", "CALL.REL.NOINC 0xe0")))
[]
"""

import re
from dataclasses import dataclass

INSTRUCTION_BYTES = 16
LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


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
    def is_square_root(self) -> bool:
        return self.opcode in ("MUFU.RSQ", "MUFU.SQRT")

    @property
    def access_bytes(self) -> int:
        return next((ACCESS_BYTES[p] for p in self.opcode.split(".") if p in ACCESS_BYTES), 4)

    @property
    def successors(self) -> list[int]:
        """Where control can go without a call or an exit."""
        following = [self.address + INSTRUCTION_BYTES]
        if self.name == "BRA":
            *conditions, target = self.operands.split(",")
            return [int(target, 16), *(following if self.predicated or conditions else [])]
        if self.name in ("BRX", "JMX", "JMP"):
            raise ValueError(f"cannot follow {self.opcode} at {self.address:#x}")
        if self.name in ("CALL", "RET", "EXIT", "BPT") and not self.predicated:
            return []
        return following


Path = list[Instruction]


def parse(listing: str) -> dict[int, Instruction]:
    """One function of cuobjdump's listing, by address."""
    return {
        int(address, 16): Instruction(int(address, 16), bool(guard), opcode, operands.strip())
        for address, guard, opcode, operands in LINE.findall(listing)
    }


def choose(first: Path, second: Path) -> Path:
    """Rules 2 and 3, for two ways from one branch to the end of the loop."""
    both_update = all(
        any(instruction.is_square_root for instruction in set(arm) - set(other))
        for arm, other in ((first, second), (second, first))
    )
    return min(first, second, key=len) if both_update else max(first, second, key=len)


def ways_back_to(head: int, code: dict[int, Instruction]) -> dict[int, Path | None]:
    """The chosen way back to `head` from the head itself and from each branch target after it."""
    ways: dict[int, Path | None] = {}

    def way_from(start: int) -> Path | None:
        if start in ways:
            return ways[start]
        ways[start] = None  # until known, so that other loops are dead ends
        run = [code[start]]
        while run[-1].name != "BRA" and run[-1].successors not in ([], [head]):
            run.append(code[run[-1].successors[0]])
        tries = [[] if address == head else way_from(address) for address in run[-1].successors]
        if arms := [arm for arm in tries if arm is not None]:
            ways[start] = run + (choose(*arms) if len(arms) == 2 else arms[0])
        return ways[start]

    way_from(head)
    return ways


def common_path(code: dict[int, Instruction]) -> Path:
    """The instructions of one turn of the block loop. Empty if there is no such loop."""
    branches = [instruction for instruction in code.values() if instruction.name == "BRA"]
    heads = {b.successors[0] for b in branches if b.successors[0] < b.address}
    longest: Path = []
    inside_a_loop: set[int] = set()
    for head in sorted(heads):
        if head in inside_a_loop:
            continue
        ways = ways_back_to(head, code)
        path = ways[head] or []
        if any(instruction.is_square_root for instruction in path):
            inside_a_loop.update(start for start, way in ways.items() if way)
            longest = max(longest, path, key=len)
    return longest
