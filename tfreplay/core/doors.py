"""How eager calls and graphs keep out of each other's way.

Eager calls queue on a Python lock, and graphs on a TensorFlow mutex. The mutex costs two thread
switches, which is more than a whole `add`, so whoever can goes around it:

- Each side counts its callers in and out. A caller counts itself in and then looks at the other
  side, so of two that meet at least one sees the other. A graph waits for an eager call to leave.
  An eager call steps back, and queues with the graphs.
- A graph that only reads takes no lock. If a count moved meanwhile, it reads again, locked.

The mutex alone would not do: when a graph that waits for it is cancelled, TensorFlow frees it under
its holder. So graphs also wait their turn by the counts.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfreplay.core.checks import before_failing
from tfreplay.core.control import run_if
from tfreplay.core.ops import DEVICE
from tfreplay.core.variables import NO_XLA, assign, count_up, new_variable, read

Result = TypeVar("Result")

_serials = itertools.count()
# TensorFlow never frees a mutex or its thread, so dead doors hand theirs on.
_unused_mutexes: list[tf.Tensor] = []
# A graph that is cancelled inside never counts itself out. These take some tenths of a second.
# A clock would be plainer, but `tf.timestamp` fails under op determinism.
_SPINS_UNTIL_PRESUMED_DEAD = 100_000


class Door:
    """The part of a lock that graphs can reach. Its methods build graphs."""

    def __init__(self) -> None:
        self._eager = new_variable("eager_moves", [], tf.int64)  # Odd while one is inside.
        self._entered = new_variable("graphs_entered", [], tf.int64)
        self._left = new_variable("graphs_left", [], tf.int64)
        self.mutex = _unused_mutex()
        weakref.finalize(self, _unused_mutexes.append, self.mutex)

    def for_graph(self, body: Callable[[], Result]) -> Result:
        # Unlike `tf.CriticalSection`, this adds two ops in all, and lets go after the last access.
        taken = tf.raw_ops.MutexLock(mutex=self.mutex, name=NO_XLA)
        release = functools.partial(tf.raw_ops.ConsumeMutexLock, mutex_lock=taken)
        return _between(taken, lambda: self.in_turn(body), release)[0]

    def for_eager_call(self, body: Callable[[], Result]) -> Result:
        """If `body` fails, the caller must call `leave_eagerly`."""

        def queue() -> list[tf.Tensor]:
            with tf.control_dependencies([self.leave_eagerly()]):
                self.for_graph(self.enter_eagerly)
            return []

        with tf.control_dependencies([self.enter_eagerly()]):
            queued, _ = run_if(self._has_a_graph_inside(), queue, [])
        return _between(queued, body, self.leave_eagerly)[0]

    def in_turn(self, body: Callable[[], Result]) -> Result:
        """For a caller that has the mutex."""
        turn = count_up(self._entered)

        def must_wait(spins: tf.Tensor) -> tf.Tensor:
            is_behind = (read(self._left) < turn) & (spins < _SPINS_UNTIL_PRESUMED_DEAD)
            return is_behind | (read(self._eager) % 2 == 1)

        def leave(now: tf.Tensor | bool = True) -> Any:
            return assign(self._left, tf.maximum(read(self._left), turn + tf.cast(now, tf.int64)))

        (waited,) = tf.while_loop(must_wait, lambda spins: [spins + 1], [tf.zeros([], tf.int64)])
        with before_failing(leave):
            return _between(waited, body, leave)[0]

    def enter_eagerly(self) -> Any:
        return assign(self._eager, tf.bitwise.bitwise_or(read(self._eager), 1) + 2)

    def leave_eagerly(self) -> Any:
        return assign(self._eager, tf.bitwise.bitwise_or(read(self._eager), 1) + 1)

    def moves_ended(self) -> tf.Tensor:
        """It grows with each caller, and equals `moves_begun` only while none is inside."""
        return tf.bitwise.bitwise_and(read(self._eager), ~1) + read(self._left)

    def moves_begun(self) -> tf.Tensor:
        return read(self._eager) + read(self._entered)

    def _has_a_graph_inside(self) -> tf.Tensor:
        return read(self._entered) != read(self._left)


def inside(guards: Sequence[Callable[..., Any]], body: Callable[[], Result]) -> Result:
    """Builds `body` within each of some doors' `for_graph` or `for_eager_call`."""
    result: Result = guards[0](lambda: inside(guards[1:], body)) if guards else body()
    return result


def read_unlocked(
    doors: Sequence[Door],
    attempt: Callable[[], tuple[list[tf.Tensor], tf.Tensor]],
    exact: Callable[[], list[tf.Tensor]],
) -> list[tf.Tensor]:
    """Builds a read that takes the locks only if it meets another caller.

    Args:
        doors: In the order of their locks.
        attempt: Returns the result and whether it is valid. It may see any mix of old and new
            state, and must not fail on it.
        exact: Returns the result, or fails. It runs under the locks.
    """
    if not doors:
        return exact()
    ended = tf.add_n([door.moves_ended() for door in doors])
    (result, valid), begun = _between(
        ended, attempt, lambda: tf.add_n([door.moves_begun() for door in doors])
    )
    stale = ~valid | (begun != ended)
    return run_if(stale, lambda: inside([door.for_graph for door in doors], exact), result)[1]


def _between(
    first: tf.Tensor, body: Callable[[], Result], last: Callable[[], Any]
) -> tuple[Result, Any]:
    """Builds `body` so that it touches variables only after `first` and before `last`."""
    earlier = len(first.graph.get_operations())
    with tf.control_dependencies([first]):
        result = body()
    new_ops = first.graph.get_operations()[earlier:]
    accesses = [op for op in new_ops if any(tensor.dtype == tf.resource for tensor in op.inputs)]
    with tf.control_dependencies([first, *accesses]):
        return result, last()


def _unused_mutex() -> tf.Tensor:
    with contextlib.suppress(IndexError):
        return _unused_mutexes.pop()
    with tf.init_scope(), tf.device(DEVICE):
        return tf.raw_ops.MutexV2(shared_name=f"tfreplay_{next(_serials)}")
