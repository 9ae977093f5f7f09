"""CPU and memory: what differs between the two things that a task reserves."""

import math
from typing import NamedTuple


class Resource(NamedTuple):
    name: str
    title: str
    unit: str
    # A reservation covers this share of the steps, at least.
    share: float
    round_to: int
    # A change of less than this, or of less than LEAST_SHARE, is not worth a deployment.
    least_change: int

    def rounded(self, amount: float, least: int) -> int:
        # Rounded first, or the error in 100 * 1.1 would cost a whole unit.
        return max(least, math.ceil(round(amount / self.round_to, 6)) * self.round_to)

    def matters(self, current: float, advised: float) -> bool:
        return abs(advised - current) >= max(self.least_change, LEAST_SHARE * current)

    def text(self, amount: float) -> str:
        return f"{amount:,.0f} {self.unit}"


LEAST_SHARE = 0.1
RESOURCES = CPU, MEMORY = (
    Resource("cpu", "CPU", "MHz", share=0.75, round_to=10, least_change=30),
    Resource("memory", "memory", "MB", share=0.9, round_to=4, least_change=16),
)
MEMORY_HEADROOM = 10
# Nomad accepts 10 MB. But an exec task on Nomad 1.11 takes about 27 MB to start, before any metric sees it.
LEAST_MEMORY, LEAST_LIMIT = 10, 64
# Nomad's MB is 2**20 bytes.
MB = 2**20
