"""Every interface on inputs far from the targets', against TF-Agents at its best."""

from functools import partial

import tensorflow as tf

import tfreplay
from tools.benchmark import contenders as c
from tools.benchmark import floors
from tools.benchmark.features import vector_transitions
from tools.benchmark.timing import race
from tools.benchmark.workloads import GRID, VECTOR

ROUNDS = 7


def grid(_):
    for workload in GRID:
        buffer, agents = c.ours(workload), c.tf_agents(workload)
        items = workload.frames(workload.num_envs)
        add = partial(buffer.add_batch, items)
        yield _cell("add", workload, add, [c.tf_agents_add(agents, items)])
        yield from _in_every_way(workload, buffer, agents, floors.sample(buffer, workload))
        if not workload.num_steps:  # Its windows do not overlap, and end in short ones.
            own = buffer.as_dataset(workload.batch, single_deterministic_pass=True)
            theirs = agents.as_dataset(single_deterministic_pass=True).batch(workload.batch)
            yield _cell("pass", workload, c.stepping(own.repeat()), [c.stepping(theirs.repeat())])

    agents = c.tf_agents(VECTOR)  # It has none of these features, so it draws uniformly.
    free, pair = c.ours(VECTOR, thread_safe=False), [c.ours(VECTOR), c.ours(VECTOR)]
    prioritized = c.ours(VECTOR, sampler=tfreplay.Prioritized())
    for name, source, bare in [
        ("thread_safe=False", free, floors.sample(free, VECTOR)),
        ("3-step transitions", vector_transitions(n_step=3), floors.transitions(VECTOR)),
        ("priorities", prioritized, floors.SumTree(prioritized, VECTOR).frames),
        ("a mixer of 2", tfreplay.Mixer(pair), floors.mixed_sample(pair, VECTOR)),
    ]:
        yield from _in_every_way(VECTOR.but(name), source, agents, bare, locked=source is not free)


def _cell(operation, workload, ours, peers, floor=None):
    named = {f"TF-Agents{' ' * index}": peer for index, peer in enumerate(peers)}
    row = race(operation, workload.name, ours, named, 1, ROUNDS, floor and ("bare ops", floor))
    row.peer = "TF-Agents"
    return row


def _in_every_way(workload, source, agents, bare, *, locked=True):
    sizes = workload.batch, workload.num_steps

    def sample():
        return source.sample(*sizes)

    def get_next():
        return agents.get_next(*sizes)[0]

    traced = partial(tf.function, autograph=False)
    yield _cell("sample", workload, sample, [traced(get_next)], floors.eagerly(bare))
    for operation, way in {
        "sample in tf.function": traced,
        "sample in a loop": c.in_a_graph,
    }.items():
        yield _cell(operation, workload, way(sample), [way(get_next)], way(bare))
    if isinstance(source, tfreplay.ReplayBuffer):
        items = c.as_tensors(workload.frames(workload.num_envs))
        own, theirs = (
            c.in_a_graph(lambda b=b: [b.add_batch(items), None][1]) for b in (source, agents)
        )
        floor = c.in_a_graph(floors.add(source, workload, locked=locked))
        yield _cell("add in a loop", workload, own, [theirs], floor)
    tuned = agents.as_dataset(*sizes, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    own, *peers = map(c.stepping, (source.as_dataset(*sizes), agents.as_dataset(*sizes), tuned))
    yield _cell("next()", workload, own, peers, c.stepping(floors.as_dataset(bare)))


def startup(_):
    for workload in (VECTOR, VECTOR.but("capacity 10,000,000", capacity=10**7)):
        spec, frames = tfreplay.spec_of(workload.frames()), workload.frames(1)

        def first_batch(make):
            buffer = make()
            buffer.add_batch(frames)  # noqa: B023
            next(iter(buffer.as_dataset(256)))

        def ours(spec=spec, capacity=workload.capacity):
            first_batch(lambda: tfreplay.ReplayBuffer(spec, capacity))

        def theirs(spec=spec, capacity=workload.capacity):
            first_batch(lambda: c.TFUniformReplayBuffer(spec, 1, capacity))

        yield race(
            "construction to first batch", workload.name, ours, {"TF-Agents": theirs}, rounds=3
        )

    short = VECTOR.but("2,048 frames", capacity=2048)
    buffer = c.ours(short)
    dataset = buffer.as_dataset(256, single_deterministic_pass=True)
    theirs = c.tf_agents(short).as_dataset(single_deterministic_pass=True).batch(256)
    peers = {"TF-Agents": lambda: list(theirs)}
    yield race("a whole short pass", short.name, lambda: list(dataset), peers)
