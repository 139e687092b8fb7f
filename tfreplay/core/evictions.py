"""Hands the frames that leave a buffer to the user's callback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfreplay.core.kernels import Kernel, Kernels
from tfreplay.core.pipelines import Pipeline
from tfreplay.core.spec import Layout


def check_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"on_evict must be callable, got {callback!r}")


class Reporter:
    def __init__(self, callback: Callable[[Any], Any], layout: Layout) -> None:
        self._callback = callback
        self._layout = layout

    def report(self, leaves: Sequence[tf.Tensor]) -> None:
        """Calls back with a batch of eager tensors, unless there are no frames."""
        if tf.executing_eagerly():
            if len(leaves[0]):
                self._call(leaves)
            return
        # On a thread of the graph's pool, a callback that runs a graph could wait for itself.
        tf.cond(
            tf.shape(leaves[0])[0] > 0,
            lambda: Pipeline.of(*leaves).map(self._kernel).run_on_its_own_thread(),
            lambda: [tf.constant(False)],
        )

    def _call(self, leaves: Sequence[tf.Tensor]) -> None:
        self._callback(self._layout.structure.build(leaves))

    @functools.cached_property
    def _kernel(self) -> Kernel:
        specs = [tf.TensorSpec([None, *field.shape], field.dtype) for field in self._layout.fields]
        return Kernels([]).for_dataset(self._call_from_graph, specs, None)

    def _call_from_graph(self, *leaves: tf.Tensor) -> list[tf.Tensor]:
        @tf.autograph.experimental.do_not_convert
        def call(*tensors: tf.Tensor) -> bool:
            self._call(tensors)
            return True

        return [tf.py_function(call, leaves, tf.bool)]
