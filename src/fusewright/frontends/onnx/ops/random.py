"""Random numbers. They differ on every run, unless the node has a `seed`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import xxhash

from fusewright.dtypes import I64
from fusewright.frontends.onnx.expansion import Stages, expansion
from fusewright.frontends.onnx.ops.shapes import checked_shape
from fusewright.frontends.onnx.registry import Ints, Like
from fusewright.frontends.onnx.structure import SEED, OnnxNode
from fusewright.frontends.onnx.tensors import element_type
from fusewright.graph import Value, cast, constant
from fusewright.index import Shape
from fusewright.operators import random


def draws(node: OnnxNode) -> bool:
    return node.function is _stream


def _random(function: Callable[..., Value], *names: str) -> None:
    @expansion(*names)
    def draw(stages: Stages) -> Sequence[str]:
        seed = stages.attribute("seed", 0.0) if "seed" in stages.node.attributes else None
        stages.nodes.append(stream := stream_node(stages.node, stages.names(1)[0], seed))
        return stages.add(function, *stream.outputs, *stages.inputs(1))


def stream_node(user: OnnxNode, name: str, seed: object) -> OnnxNode:
    """Make the stage that gives a node its random numbers, which are new in every run unless there is a seed."""
    salt = xxhash.xxh3_64_intdigest(repr(user.outputs if seed is None else seed).encode()) >> 1
    inputs = (SEED if seed is None else "",)
    return replace(user, inputs=inputs, outputs=(name,), attributes={"salt": salt}, function=_stream)


def _stream(run: Value | None = None, *, salt: int) -> Value:
    return run + salt if run else constant(salt, I64)


def _shape(like: Value | None, shape: Ints) -> Shape:
    return like.shape if like else checked_shape(shape)


def _typed(numbers: Value, like: Value | None, dtype: int) -> Value:
    return cast(numbers, like.dtype if like and not dtype else element_type(dtype or 1))


def _uniform(
    stream: Value, like: Like | None = None, *, shape: Ints = (), dtype: int = 0, low: float = 0.0, high: float = 1.0
) -> Value:
    return _typed(random.uniform(_shape(like, shape), stream) * (high - low) + low, like, dtype)


def _normal(
    stream: Value, like: Like | None = None, *, shape: Ints = (), dtype: int = 0, mean: float = 0.0, scale: float = 1.0
) -> Value:
    return _typed(random.normal(_shape(like, shape), stream) * scale + mean, like, dtype)


def _bernoulli(stream: Value, chances: Value, *, dtype: int = 0) -> Value:
    return _typed(random.uniform(chances.shape, stream) < chances, chances, dtype)


def _multinomial(stream: Value, logits: Value, *, dtype: int = 6, sample_size: int = 1) -> Value:
    return cast(random.categorical(logits, checked_shape([sample_size])[0], stream), element_type(dtype))


_random(_uniform, "RandomUniform", "RandomUniformLike")
_random(_normal, "RandomNormal", "RandomNormalLike")
_random(_bernoulli, "Bernoulli")
_random(_multinomial, "Multinomial")
