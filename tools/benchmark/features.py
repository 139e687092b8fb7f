"""The targets for transitions, priorities and files."""

import itertools
import os
import tempfile
import zlib
from pathlib import Path

import ale_py
import cpprb
import gymnasium
import numpy as np
import tensorflow as tf

import tfreplay
from tools.benchmark import contenders as c
from tools.benchmark import floors
from tools.benchmark.timing import race
from tools.benchmark.workloads import PIXEL, VECTOR
from tools.dqn import Agent


def vector_transitions(capacity=1_000_000, **options):
    buffer = tfreplay.TransitionBuffer(tf.TensorSpec([17]), tf.TensorSpec([6]), capacity, **options)
    frames, ends = VECTOR.frames(1001), np.arange(1000) == 999
    episode = {"observations": frames["obs"], "terminations": ends, "truncations": ends}
    episode |= {"actions": frames["action"][1:], "rewards": frames["reward"][1:]}
    for _ in range(capacity // 1000):
        buffer.add_episode(episode)
    return buffer


def transitions(_):
    frame, plain = VECTOR.frames(), vector_transitions()
    rich, frames = vector_transitions(n_step=3, frame_stack=4), c.ours(VECTOR)
    step = frame["obs"], frame["action"], 1.0, frame["obs"], False, False
    for peer, call in [
        ("its plain add", lambda: plain.add(*step)),
        ("ReplayBuffer.add", lambda: frames.add(frame)),
    ]:
        target = 0.67 if peer == "its plain add" else None
        yield race(
            "add with n-step and stacks", "vector", lambda: rich.add(*step), {peer: call}, target
        )

    fields = {name: {"shape": shape or 1} for name, (shape, _) in VECTOR.fields.items()}
    theirs = cpprb.ReplayBuffer(
        10**6, fields, Nstep={"size": 3, "rew": "reward", "next": "next_obs"}
    )
    chunk = VECTOR.frames(1000) | {"done": np.zeros(1000, np.float32)}
    for _ in range(1001):
        theirs.add(**chunk)
        theirs.on_episode_end()
    own, peers = vector_transitions(n_step=3), {"cpprb": lambda: c.as_tensors(theirs.sample(256))}
    floor = "bare ops", floors.eagerly(floors.transitions(VECTOR))
    yield race(
        "sample 3-step transitions", "vector", lambda: own.sample(256), peers, 2, floor=floor
    )
    yield from _atari()
    yield from _dqn_loop()


def _atari(steps=20_000):
    gymnasium.register_envs(ale_py)
    env = gymnasium.make("ALE/Breakout-v5", obs_type="grayscale", frameskip=1)
    rows, columns = np.ix_(np.linspace(0, 209, 84, dtype=int), np.linspace(0, 159, 84, dtype=int))
    space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    env = gymnasium.wrappers.TransformObservation(env, lambda screen: screen[rows, columns], space)
    buffers = {}
    for name, last in [("Atari", False), ("Atari, channels last", True)]:
        buffers[name] = tfreplay.TransitionBuffer.from_env(
            env, steps, frame_stack=4, channels_last=last
        )
        env = tfreplay.record(env, buffers[name])
    env = gymnasium.wrappers.FrameStackObservation(env, 4)
    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    theirs = cpprb.ReplayBuffer(steps, fields, next_of="obs", stack_compress="obs")
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        stacks = {"obs": obs.transpose(1, 2, 0), "next_obs": next_obs.transpose(1, 2, 0)}
        theirs.add(**stacks, act=action, rew=reward, done=terminated)
        obs = next_obs
        if terminated or truncated:
            theirs.on_episode_end()
            obs, _ = env.reset()
    peers = {"cpprb": lambda: c.as_tensors(theirs.sample(32))}
    for name, buffer in buffers.items():
        yield race("sample stacks of 4", name, lambda b=buffer: b.sample(32), peers, 1)


def _dqn_loop():
    agent = Agent()

    def loop(add, sample):
        env = gymnasium.make("CartPole-v1")
        obs, _ = env.reset(seed=0)
        for step in itertools.count():
            action = int(agent.act(obs))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            add(obs, action, reward, next_obs, terminated, truncated)
            if step:
                agent.train(*sample())
            obs = env.reset()[0] if terminated or truncated else next_obs
            yield

    own = tfreplay.TransitionBuffer.from_env(gymnasium.make("CartPole-v1"), 100_000, n_step=3)
    theirs = c.TFUniformReplayBuffer(tuple(own.spec), 1, 100_000)
    write = tf.function(lambda *step: [theirs.add_batch(step), None][1], autograph=False)

    def add(obs, action, reward, next_obs, terminated, _):
        scalars = np.float32([[reward], [0.99 * (not terminated)]])
        write(obs[None], np.array([action]), *scalars, next_obs[None])

    ours = loop(own.add, lambda: own.sample(128))
    peer = loop(add, tf.function(lambda: theirs.get_next(128)[0], autograph=False))
    floor = "bare ops", loop(*_bare_cartpole()).__next__
    yield race(
        "a DQN step", "CartPole", ours.__next__, {"TF-Agents": peer.__next__}, 2, floor=floor
    )


def _bare_cartpole(capacity=10_000):
    """One table of single steps, which knows nothing of episodes."""
    variable, row = floors.table(capacity, 11), np.zeros((1, 11), np.float32)
    places = itertools.cycle([tf.constant([place], tf.int64) for place in range(capacity)])

    def write(place, row):
        tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=place, updates=row)
        return []

    def read():
        rows = floors.gather(variable, tf.random.uniform([128], 0, capacity, tf.int64))
        obs, next_obs, scalars = tf.split(rows, [4, 4, 3], 1)
        action, reward, discount = tf.unstack(scalars, axis=1)
        return [obs, tf.cast(action, tf.int64), reward, discount, next_obs]

    scatter = floors.eagerly(write, next(places), row)

    def add(obs, action, reward, next_obs, terminated, _):
        row[0] = *obs, *next_obs, action, reward, 0.99 * (not terminated)
        scatter(next(places), row)

    return add, floors.eagerly(read)


def priorities(_):
    own, plain = c.ours(VECTOR, sampler=tfreplay.Prioritized()), c.ours(VECTOR)
    theirs, frame = c.cpprb_buffer(VECTOR, cpprb.PrioritizedReplayBuffer), VECTOR.frames()
    errors = tf.random.uniform([256])

    def ours(buffer=own):
        items, info = buffer.sample(256, with_info=True)
        buffer.update_priorities(info.ids, errors)
        return items, info

    def peer():
        batch = theirs.sample(256)
        ids = batch.pop("indexes")
        c.as_tensors(batch)
        theirs.update_priorities(ids, errors.numpy())

    tree = floors.SumTree(plain, VECTOR)
    draw = floors.eagerly(tree.weighted_sample)
    update = floors.eagerly(tree.update, draw()[0], errors)
    floor = "bare ops", lambda: update(draw()[0], errors)
    yield race("prioritized sample and update", "vector", ours, {"cpprb": peer}, 2, floor=floor)
    free = c.ours(VECTOR, sampler=tfreplay.Prioritized(), thread_safe=False)
    compiled = c.in_a_graph(lambda: ours(free), jit_compile=True)
    operation = "prioritized sample and update, XLA loop"
    floor = "bare ops", c.in_a_graph(lambda: tree.sample_and_update(errors))
    yield race(operation, "vector", compiled, {"cpprb": peer}, 2, floor=floor)
    peers = {"its plain add": lambda: plain.add(frame)}
    yield race("prioritized add", "vector", lambda: own.add(frame), peers, 0.67)


def files(_):
    for workload in (
        VECTOR.but("vector, 1 GB", capacity=6_000_000),
        PIXEL.but("pixel, 1 GB", capacity=36_000),
    ):
        with tempfile.TemporaryDirectory() as folder:
            yield from _files(workload, Path(folder, "buffer.npz"), Path(folder, "array.npy"))


def _files(workload, own, theirs):
    buffer = c.ours(workload)
    array = np.ones(buffer.nbytes, np.uint8)

    def save_durably():
        with theirs.open("wb") as file:
            np.save(file, array)
            os.fsync(file.fileno())
        zlib.crc32(array)

    def load_checked():
        zlib.crc32(np.load(theirs))

    peers = {"numpy.save": lambda: np.save(theirs, array)}
    floor = "with fsync and CRC", save_durably
    yield race("save", workload.name, lambda: buffer.save(own), peers, 0.5, 5, floor)
    peers, floor = {"numpy.load": lambda: np.load(theirs)}, ("with CRC", load_checked)
    yield race("load", workload.name, lambda: tfreplay.load(own), peers, 0.5, 5, floor)
