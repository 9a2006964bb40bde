"""Builds one seeded schedule of scrapes for all subjects, in which no two scrapes overlap.

The driver spins on one lock, so overlapping scrapes would inflate each other's CPU time. Times are
in seconds from the end of the warm-up. A periodic subject has exactly one scrape in each period
counted from time 0, so a phase of whole minutes holds a whole number of its periods.
"""

import random
from bisect import bisect, insort
from collections.abc import Callable, Sequence

# Longer than the slowest scrape, which is the peer's at about 70 ms.
MIN_SEPARATION_SECONDS = 0.12
# The start of each period is reserved for the report of the previous phase.
REPORT_SECONDS = 1.0
MAX_ATTEMPTS = 1000
REGULAR_PERIODS = {"1s": 1, "15s": 15, "60s": 60}
JITTERED_PERIOD, MAX_JITTER = 15, 2
MIN_RANDOM_GAP, MAX_RANDOM_GAP = 5, 20
# In allocation order: the most constrained pattern is first.
PATTERNS = [*REGULAR_PERIODS, "jittered", "random", "never"]


def build_schedule(
    patterns: Sequence[str], start: int, end: int, seed: int
) -> list[tuple[float, int]]:
    """Returns the sorted (time, index into `patterns`) of each scrape from `start` to `end`."""
    generator = random.Random(seed)
    schedule: list[tuple[float, int]] = []

    def is_free(scrape_time: float) -> bool:
        position = bisect(schedule, (scrape_time, 0))
        neighbors = schedule[max(0, position - 1) : position + 1]
        return all(abs(other - scrape_time) >= MIN_SEPARATION_SECONDS for other, _ in neighbors)

    def draw_uniform(low: float, high: float, is_valid: Callable[[float], bool]) -> float:
        for _ in range(MAX_ATTEMPTS):
            if is_valid(candidate := generator.uniform(low, high)):
                return candidate
        raise ValueError(f"cannot schedule {len(patterns)} subjects without overlapping scrapes")

    def generate_times(pattern: str) -> list[float]:
        if pattern == "never":
            return []
        if pattern == "random":
            times = [draw_uniform(start, start + MIN_RANDOM_GAP, is_free)]
            while (previous := times[-1]) < end:
                low, high = previous + MIN_RANDOM_GAP, previous + MAX_RANDOM_GAP
                times.append(draw_uniform(low, high, is_free))
            return times
        period = REGULAR_PERIODS.get(pattern, JITTERED_PERIOD)
        bases = range(start - start % period, end, period)
        low, high = min(REPORT_SECONDS, period / 4), period - MIN_SEPARATION_SECONDS
        if pattern == "jittered":
            offset = generator.uniform(low, high - MAX_JITTER)
            nominal_times = (base + offset for base in bases)
            return [draw_uniform(time, time + MAX_JITTER, is_free) for time in nominal_times]
        offset = draw_uniform(low, high, lambda drawn: all(is_free(base + drawn) for base in bases))
        return [base + offset for base in bases]

    for index in sorted(range(len(patterns)), key=lambda index: PATTERNS.index(patterns[index])):
        for scrape_time in generate_times(patterns[index]):
            if start <= scrape_time < end:
                insort(schedule, (scrape_time, index))
    return schedule
