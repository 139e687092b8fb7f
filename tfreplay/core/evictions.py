"""Hands the frames that leave a buffer to the user's callback."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfreplay.core.kernels import Kernel, Kernels
from tfreplay.core.pipelines import Pipeline
from tfreplay.core.spec import Layout
from tfreplay.core.variables import assign, new_variable, read


def check_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"on_evict must be callable, got {callback!r}")


class Evictions:
    """Frames wait here until the callback takes them, so a graph that fails first loses none."""

    def __init__(self, callback: Callable[[Any], Any], layout: Layout) -> None:
        self._callback = callback
        self._structure = layout.structure
        self._waiting = [
            new_variable("evicted", [0, *field.shape], field.dtype, growable=True)
            for field in layout.fields
        ]
        self._caller: Kernel | None = None

    def put(self, leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Graph code that returns how many frames are waiting."""
        joined = [
            tf.concat([read(v), leaf], 0) for v, leaf in zip(self._waiting, leaves, strict=True)
        ]
        for variable, leaf in zip(self._waiting, joined, strict=True):
            assign(variable, leaf)
        return [tf.shape(joined[0])[0]]

    def take(self) -> list[tf.Tensor]:
        leaves = list(map(read, self._waiting))
        for variable, leaf in zip(self._waiting, leaves, strict=True):
            assign(variable, leaf[:0])
        return leaves

    def report(self, waiting: tf.Tensor, kernels: Kernels) -> None:
        """Calls back with a batch of eager tensors, unless there are no frames."""
        if not tf.executing_eagerly():
            tf.cond(
                waiting > 0, lambda: self._report_from_graph(kernels), lambda: [tf.constant(False)]
            )
        elif waiting:
            self._call_back(kernels)

    def _call_back(self, kernels: Kernels) -> bool:
        leaves = kernels.run(self.take)
        if len(leaves[0]):
            self._callback(self._structure.build(leaves))
        return True

    def _report_from_graph(self, kernels: Kernels) -> list[tf.Tensor]:
        # Reading the variable makes the graph's next write wait for the report.
        request = Pipeline.of(tf.size(read(self._waiting[0])))
        if self._caller is None:
            call = tf.autograph.experimental.do_not_convert(lambda: self._call_back(kernels))
            self._caller = Kernels([]).for_dataset(
                lambda count: [tf.py_function(call, [], tf.bool)], request.specs, None
            )
        # On a thread of the graph's pool, a callback that runs a graph could wait for itself.
        return request.map(self._caller).run_on_its_own_thread()
