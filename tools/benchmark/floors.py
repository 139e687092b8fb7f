"""The same jobs from TensorFlow's bare ops: no ring, no checks, no nests, and for reads no lock.

A job is graph code that returns a list of tensors. `eagerly` and `as_dataset` run one.
"""

import numpy as np
import tensorflow as tf

import tfreplay

TREE_WIDTH = 16


def eagerly(job, *examples):
    """The cheapest call that Python can make into a graph."""
    function = _traced(job, *examples)
    captures = function.captured_inputs
    dtypes = [output.dtype.as_datatype_enum for output in function.outputs]
    call = tf.raw_ops.StatefulPartitionedCall
    return lambda *arguments: call(args=[*arguments, *captures], Tout=dtypes, f=function)


def as_dataset(job):
    """It reads nothing ahead, and so is never stale."""
    function = _traced(lambda number: job(), np.int64(0))
    specs = tuple(tf.TensorSpec(output.shape, output.dtype) for output in function.outputs)
    variant = tf.raw_ops.MapDataset(
        input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(2**62)),
        other_arguments=function.captured_inputs,
        f=function,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        use_inter_op_parallelism=False,
        preserve_cardinality=True,
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return tf.data.experimental.from_variant(variant, specs).with_options(options)


def _traced(job, *examples):
    specs = [tf.TensorSpec(example.shape, example.dtype) for example in examples]
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        function = tf.function(job, autograph=False).get_concrete_function(*specs)
    function.add_to_graph()
    return function


def table(rows, *shape, dtype=tf.float32):
    """A variable on the same kind of memory as a buffer's."""
    buffer = tfreplay.ReplayBuffer(tf.TensorSpec(shape, dtype), rows)
    return max(buffer.variables, key=lambda variable: variable.shape.num_elements())


def columns(buffer):
    """The variables that hold a buffer's frames."""
    return [v for v in buffer.variables if v.shape.rank and v.shape[0] == buffer.capacity + 2]


def gather(variable, rows):
    source = {"resource": variable.handle, "dtype": variable.dtype}
    if variable.shape[1:].num_elements() > 1024:
        return tf.raw_ops.ResourceGather(indices=rows, **source)
    return tf.raw_ops.ResourceGatherNd(indices=tf.expand_dims(rows, -1), **source)


def any_rows(workload, batch=None):
    steps = workload.num_steps or 1
    shape = [batch or workload.batch, *([1] if workload.num_steps else [])]
    rows = tf.random.uniform(shape, 0, workload.capacity - steps, tf.int64)
    return rows + tf.range(steps, dtype=tf.int64) if workload.num_steps else rows


def leaves(buffer, workload, rows):
    """One gather for each variable, and one split of the row that small leaves share."""
    sizes = [leaf.nbytes for leaf in workload.frames().values() if leaf.dtype != object]
    small, found = [size for size in sizes if size <= 512], []
    for variable in columns(buffer):
        values, item_size = gather(variable, rows), variable.dtype.size
        shared = len(small) > 1 and variable.shape[1:] == [sum(small) // max(item_size, 1)]
        found += tf.split(values, [size // item_size for size in small], -1) if shared else [values]
    return found


def sample(buffer, workload):
    return lambda: leaves(buffer, workload, any_rows(workload))


def mixed_sample(buffers, workload):
    def job():
        share = workload.batch // len(buffers)
        places = tf.split(tf.random.shuffle(tf.range(workload.batch)), len(buffers))
        parts = [leaves(buffer, workload, any_rows(workload, share)) for buffer in buffers]
        return [tf.dynamic_stitch(places, leaf) for leaf in zip(*parts, strict=True)]

    return job


def transitions(workload):
    """Each observation is stored once. A step's row has its sums, and links to two of them."""
    (obs,), (action,) = (workload.fields[name][0] for name in ("obs", "action"))
    observations, steps = table(workload.capacity, obs), table(workload.capacity, action + 4)
    links = (np.arange(workload.capacity)[:, None] + [0, 3]) % workload.capacity
    scatter([steps], [np.pad(links, [(0, 0), (action + 2, 0)]).astype(np.float32)])

    def job():
        *step, first, last = tf.split(gather(steps, any_rows(workload)), [action, 1, 1, 1, 1], 1)
        rows = (tf.cast(tf.reshape(link, [-1]), tf.int64) for link in (first, last))
        return [*step, *(gather(observations, each) for each in rows)]

    return job


class SumTree:
    """Three levels under a top that is summed for each draw, as a buffer of a million has."""

    def __init__(self, buffer, workload):
        self._buffer, self._workload = buffer, workload
        self._levels = []
        for depth in range(3):
            nodes = workload.capacity // TREE_WIDTH**3 * TREE_WIDTH**depth
            self._levels.append(table(nodes, TREE_WIDTH, dtype=tf.float64))
            scatter(self._levels[-1:], [np.full((nodes, TREE_WIDTH), TREE_WIDTH ** (2.0 - depth))])

    def sample(self):
        """The rows, their masses and their leaves."""
        numbers = tf.split(tf.random.uniform([4, self._workload.batch], dtype=tf.float64), 4)
        ends = tf.cumsum(tf.reduce_sum(self._levels[0], 1))[None]
        nodes = tf.searchsorted(ends, numbers.pop() * ends[0, -1], out_type=tf.int64)[0]
        for level in self._levels:
            masses = gather(level, nodes)
            ends = tf.matmul(np.tri(TREE_WIDTH), masses, transpose_b=True)
            children = tf.reduce_sum(tf.cast(ends < ends[-1] * numbers.pop(), tf.int32), 0)
            nodes = nodes * TREE_WIDTH + tf.cast(children, tf.int64)
        masses = tf.gather(masses, children, batch_dims=1)
        return [nodes, masses, *leaves(self._buffer, self._workload, nodes)]

    def frames(self):
        return self.sample()[2:]

    def weighted_sample(self):
        nodes, masses, *frames = self.sample()
        weights = tf.cast(masses, tf.float32) ** -0.4
        return [nodes, weights / tf.reduce_max(weights), *frames]

    def sample_and_update(self, priorities):
        drawn = self.weighted_sample()
        return drawn + self.update(drawn[0], priorities)

    def update(self, nodes, priorities):
        sums = tf.cast((priorities + 1e-6) ** 0.6, tf.float64)
        for level in reversed(self._levels):
            nodes, children = tf.bitwise.right_shift(nodes, 4), tf.bitwise.bitwise_and(nodes, 15)
            places = tf.stack([nodes, children], 1)
            tf.raw_ops.ResourceScatterNdUpdate(ref=level.handle, indices=places, updates=sums)
            if level is not self._levels[0]:
                sums = tf.reduce_sum(gather(level, nodes), 1)
        return []


def scatter(variables, values):
    rows = tf.range(values[0].shape[0], dtype=tf.int64)
    for variable, value in zip(variables, values, strict=True):
        tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=value)
    return [rows]


def add(buffer, workload, *, locked):
    """Scatters rows that are already packed, in a call that other failures cannot cut short."""
    variables, section = columns(buffer), tf.CriticalSection()
    values = [gather(variable, tf.range(workload.num_envs)) for variable in variables]

    @tf.function(autograph=False, experimental_attributes={"_noinline": True})
    def write():
        if locked:
            section.execute(lambda: scatter(variables, values))
        else:
            scatter(variables, values)

    return write
