"""Hands the frames that leave a buffer to the user's callback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfreplay.core.nests import Structure
from tfreplay.core.ops import DEVICE


def check_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"on_evict must be callable, got {callback!r}")


class Reporter:
    def __init__(self, callback: Callable[[Any], Any], structure: Structure) -> None:
        self._callback = callback
        self._structure = structure

    def report(self, leaves: Sequence[tf.Tensor]) -> None:
        """Calls back with a batch of eager tensors, unless there are no frames."""

        def call_from_graph() -> tuple[()]:
            call = tf.autograph.experimental.do_not_convert(self._call)
            self._one_at_a_time.execute(lambda: tf.py_function(call, leaves, []))
            return ()

        if not tf.executing_eagerly():
            tf.cond(tf.shape(leaves[0])[0] > 0, call_from_graph, tuple)
        elif len(leaves[0]):
            self._call(*leaves)

    def _call(self, *leaves: tf.Tensor) -> None:
        self._callback(self._structure.build(leaves))

    @functools.cached_property
    def _one_at_a_time(self) -> tf.CriticalSection:
        """Callbacks that wait for other graphs must not take all the threads that run those."""
        with tf.init_scope(), tf.device(DEVICE):
            return tf.CriticalSection()
