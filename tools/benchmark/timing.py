"""Runs contenders in turn, many times over, so that the machine's moods hit them alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable

ROUNDS = 15
TURN_SECONDS = 0.04


@dataclasses.dataclass
class Timed:
    """A contender that times itself: it takes a count, and returns the seconds for that many."""

    run: Callable[[int], float]


@dataclasses.dataclass
class Row:
    operation: str
    workload: str
    ours: float
    peer: str
    theirs: float
    ratio: float
    """The peer's time over ours."""
    target: float | None
    floor: str = ""
    floor_ratio: float = 0
    """The peer's time over the floor's."""


def repeated(call, per_call=1):
    """Times a function that does `per_call` operations each time."""

    def run(count):
        calls = max(round(count / per_call), 1)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) * count / (calls * per_call)

    return Timed(run)


def race(operation, workload, ours, peers, target=None, rounds=ROUNDS, floor=None):
    """Returns the row for the fastest peer.

    Contenders are functions or `Timed`. `floor` is a name and a contender that does less than a
    buffer has to.
    """
    contenders = [ours, *(floor or ())[1:], *peers.values()]
    runs = [c if isinstance(c, Timed) else repeated(c) for c in contenders]
    counts = [_count_for_a_turn(contender) for contender in runs]
    turns = [[c.run(n) / n for c, n in zip(runs, counts, strict=True)] for _ in range(rounds)]
    own, *others = zip(*turns, strict=True)
    least = others.pop(0) if floor else None
    name, theirs = min(zip(peers, others, strict=True), key=lambda peer: statistics.median(peer[1]))

    def ratio(times):
        return statistics.median(t / o for t, o in zip(theirs, times, strict=True))

    median = statistics.median
    row = Row(operation, workload, median(own), name, median(theirs), ratio(own), target)
    return dataclasses.replace(row, floor=floor[0], floor_ratio=ratio(least)) if floor else row


def _count_for_a_turn(contender):
    contender.run(1)  # Traces and compiles.
    count = 1
    while (seconds := contender.run(count)) < TURN_SECONDS / 4 and count < 10**5:
        count *= 4
    return max(round(count * TURN_SECONDS / seconds), 1)
