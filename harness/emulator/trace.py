"""What each launch of one call did, counted while its PTX ran."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    kernel: str
    depth: int  # The launches in the longest dependent chain that ends with this one.
    blocks: int
    threads: int
    shared_bytes: int
    instructions: dict[str, int]  # How often a warp ran each opcode, modifiers and all.
    bytes_read: int  # Distinct bytes of global memory.
    bytes_written: int
    load_sectors: int  # 32 bytes each, summed over the warps' requests.
    store_sectors: int
    shared_wavefronts: int
    bank_conflicts: int  # The wavefronts beyond the fewest possible.


@dataclass(frozen=True)
class Trace:
    launches: tuple[Launch, ...]  # In the order of the program.

    @classmethod
    def parse(cls, lines: str) -> "Trace":
        records = {record.pop("position"): record for record in map(json.loads, lines.splitlines())}
        return cls(tuple(Launch(**records[position]) for position in sorted(records)))

    @property
    def longest_path(self) -> int:
        return max((launch.depth for launch in self.launches), default=0)

    @property
    def bytes_touched(self) -> int:
        return sum(launch.bytes_read + launch.bytes_written for launch in self.launches)
