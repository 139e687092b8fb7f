"""Peers that need environments of their own, each reached through a child process."""

import contextlib
from functools import partial

from tools.benchmark import contenders as c
from tools.benchmark import floors
from tools.benchmark.children import LARGE
from tools.benchmark.timing import race
from tools.benchmark.workloads import MIXED, PIXEL, VECTOR


def frameworks(arguments):
    pythons = {"Flashbax": arguments.jax, "TorchRL": arguments.torch, "SB3": arguments.torch}
    for workload in (VECTOR, MIXED, PIXEL):
        buffer = c.ours(workload)
        sample = partial(buffer.sample, workload.batch)
        floor = "bare ops", floors.eagerly(floors.sample(buffer, workload))
        for name, python in pythons.items():
            if python and not (name == "SB3" and workload is not VECTOR):  # Its fields are fixed.
                with c.elsewhere(python, name, workload.name) as child:
                    peers = {name: c.asked(child, "sample")}
                    yield race("sample", workload.name, sample, peers, 1, floor=floor)


def remote(arguments):
    titles = {
        "write": "remote write, per frame",
        "sample": "remote sample",
        "large": f"remote sample, {LARGE}x the batch",
    }
    for workload in (VECTOR, PIXEL) if arguments.reverb else ():
        target = 2 if workload is VECTOR else None
        with (
            _client(None, "tfreplay", workload) as ours,
            _client(arguments.reverb, "Reverb", workload) as theirs,
        ):
            for operation, title in titles.items():
                peers = {"Reverb": c.asked(theirs, operation)}
                floor = ("an empty call", c.asked(ours, "ping")) if operation == "sample" else None
                yield race(
                    title, workload.name, c.asked(ours, operation), peers, target, floor=floor
                )


@contextlib.contextmanager
def _client(python, name, workload):
    with c.elsewhere(python, f"{name} server", workload.name) as server:
        address = server.stdout.readline().strip()
        with c.elsewhere(python, name, workload.name, address) as client:
            yield client
