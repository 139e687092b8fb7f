"""The targets for ReplayBuffer, and for the class that replaces TF-Agents'."""

import keras
import numpy as np
import tensorflow as tf

import tfreplay
from tools.benchmark import contenders as c
from tools.benchmark import floors
from tools.benchmark.timing import race, repeated
from tools.benchmark.workloads import MIXED, PIXEL, VECTOR


def core(_):
    for workload in (VECTOR, MIXED, PIXEL):
        yield from _operations(workload)
    large = VECTOR.but("vector", capacity=10 * VECTOR.capacity)
    big, small = c.ours(large), c.ours(VECTOR)
    peers = {"itself at 1x": lambda: small.sample(256)}
    yield race("sample at 10x the capacity", "vector", lambda: big.sample(256), peers)


def _operations(workload):
    buffer, agents, cpprb = c.ours(workload), c.tf_agents(workload), c.cpprb_buffer(workload)
    batch, items = workload.batch, workload.frames(workload.num_envs)
    item = workload.frames() if workload.num_envs == 1 else items

    bare = floors.sample(buffer, workload)
    bare_call = "bare ops", floors.eagerly(bare)

    def row(operation, call, peers, target, floor=None):
        target = 1 if workload is PIXEL else target
        return race(operation, workload.name, call, peers, target, floor=floor)

    def adding(to):
        add = to.add if workload.num_envs == 1 else to.add_batch
        return lambda: add(item)

    add, agents_add = adding(buffer), c.tf_agents_add(agents, items)
    get_next = tf.function(lambda: agents.get_next(batch), autograph=False)
    samplers = {"TF-Agents": get_next, "cpprb": lambda: c.as_tensors(cpprb.sample(batch))}

    def sample():
        return buffer.sample(batch)

    yield row("add", add, {"TF-Agents": agents_add}, 6)
    with buffer.writer() as writer:
        frame = workload.frames()
        yield row("writer.add", lambda: writer.add(frame), {"cpprb": lambda: cpprb.add(**frame)}, 3)
        if workload.num_envs > 1:
            peers, floor = {"cpprb": lambda: cpprb.add(**item)}, _bare_writer(buffer, workload)
            yield row("writer.add_batch", adding(writer), peers, 3, floor)
    yield row("sample", sample, samplers, 2, bare_call)
    both = {"TF-Agents": lambda: (agents_add(), get_next())}
    yield row("add, then sample", lambda: (add(), sample()), both, 4)

    tuned = agents.as_dataset(batch, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    streams = {
        "TF-Agents": c.stepping(agents.as_dataset(batch)),
        "TF-Agents, tuned": c.stepping(tuned),
    }
    stream = c.stepping(buffer.as_dataset(batch))
    yield row("next()", stream, streams, 2, ("bare ops", c.stepping(floors.as_dataset(bare))))
    theirs = agents.as_dataset(single_deterministic_pass=True).batch(batch).repeat()
    own = buffer.as_dataset(batch, single_deterministic_pass=True).repeat()
    yield row("pass", c.stepping(own), {"TF-Agents": c.stepping(theirs)}, 30)
    yield row("add, once a graph shares the lock", add, {"TF-Agents": agents_add}, 6)
    yield row("sample, once a graph shares the lock", sample, samplers, 2, bare_call)


def _bare_writer(buffer, workload, calls=256):
    """Copies each leaf into a stage of records, and scatters that when it is full."""
    items, size = workload.frames(workload.num_envs), workload.num_envs
    stage = np.empty(calls * size, [(name, v.dtype, v.shape[1:]) for name, v in items.items()])
    pairs = [(stage[name], leaf) for name, leaf in items.items()]
    variables, packed = floors.columns(buffer), stage[:, None].view(np.uint8)
    flush = floors.eagerly(lambda rows: floors.scatter(variables, [rows]), packed)

    def fill():
        for start in range(0, len(stage), size):
            rows = slice(start, start + size)
            for staged, leaf in pairs:
                staged[rows] = leaf
        flush(packed)

    return "unchecked copies", repeated(fill, calls)


def fit(_):
    steps = 1000
    for workload in (VECTOR, MIXED):
        shape = workload.fields["obs"][0]
        spec = (tf.TensorSpec(shape), tf.TensorSpec([]))
        buffer = tfreplay.ReplayBuffer(spec, workload.capacity, num_envs=workload.num_envs)
        for chunk in workload.chunks():
            for env in range(workload.num_envs):
                buffer.extend((chunk["obs"], chunk["reward"]), env)
        hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input(shape), *hidden, keras.layers.Dense(1)])
        model.compile("adam", "mse")

        def fitting(dataset, model=model):
            return repeated(lambda: model.fit(dataset, verbose=0, shuffle=False), steps)

        constant = tf.data.Dataset.from_tensors(buffer.sample(256)).repeat(steps)
        own = buffer.as_dataset(256, num_batches=steps)
        peers = {"one constant batch": fitting(constant)}
        floor = "bare ops", fitting(_bare_pairs(buffer, workload).take(steps))
        for title, dataset in {"": own, ", with prefetch": own.prefetch(2)}.items():
            operation = f"a step of Keras fit{title}"
            yield race(operation, workload.name, fitting(dataset), peers, 0.91, 9, floor)
            floor = None


def _bare_pairs(buffer, workload):
    def job():
        rows = floors.gather(*floors.columns(buffer), floors.any_rows(workload))
        return [rows[:, :-1], rows[:, -1]]

    return floors.as_dataset(job)


def agents(_):
    workload = VECTOR.but("vector, 16 envs", num_envs=16, capacity=160_000)
    original, items = c.tf_agents(workload), workload.frames(16)
    drop_in = tfreplay.TFUniformReplayBuffer(original.data_spec, 16, 10_000)
    c.filled(drop_in.buffer, workload)

    def row(operation, make, target, floor=None):
        peers = {"TF-Agents": make(original)}
        return race(
            f"drop-in {operation}", workload.name, make(drop_in), peers, target, floor=floor
        )

    yield row("add_batch", lambda buffer: lambda: buffer.add_batch(items), 8)
    get_next = tf.function(lambda: original.get_next(256), autograph=False)
    peers = {"TF-Agents": lambda: original.get_next(256), "TF-Agents, traced": get_next}
    yield race("drop-in get_next", workload.name, lambda: drop_in.get_next(256), peers, 2)
    for name, layout in {"[]": (), "[B]": (8,), "[T]": (None, 4), "[B, T]": (8, 4)}.items():

        def one_pass(buffer, layout=layout):
            return buffer.as_dataset(*layout, single_deterministic_pass=True)

        constant = tf.data.Dataset.from_tensors(next(iter(one_pass(drop_in)))).repeat()
        floor = "a constant dataset", _consumed(constant)
        yield row(f"pass {name}, in a graph", lambda b, f=one_pass: _consumed(f(b)), 2, floor)
        if name == "[B]":
            floor = "a constant dataset", c.stepping(constant)
            yield row(
                "pass [B], next()", lambda b, f=one_pass: c.stepping(f(b).repeat()), None, floor
            )


def _consumed(dataset, count=5000):
    first = dataset.take(count)

    @tf.function(autograph=False)
    def total():
        return first.reduce(0.0, lambda total, pair: total + tf.reduce_sum(pair[0]["reward"]))

    return repeated(total, count)
