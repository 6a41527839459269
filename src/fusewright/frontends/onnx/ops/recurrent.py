"""RNN, GRU and LSTM. All input projections are one product; a loop then takes a few unrolled time steps a turn, so
sequences of every length share their kernels. Both directions advance together, along a leading axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from fusewright.dtypes import I64
from fusewright.errors import ModelError
from fusewright.frontends.onnx.expansion import Stages, expansion
from fusewright.frontends.onnx.ops.shapes import identity
from fusewright.frontends.onnx.registry import OPERATORS, Floats, Like, Texts, choose
from fusewright.frontends.onnx.structure import Graph, Node
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, iota
from fusewright.graph import views as v
from fusewright.index import at_most, axes_of, ceil_div, equal, fixed
from fusewright.operators.elementwise import clip, full, where
from fusewright.operators.indexing import take
from fusewright.operators.linear import matmul

STEPS_PER_TURN = 8  # enough to hide the host's share of a turn

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_NAMED = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")

Activation: TypeAlias = Callable[[Value], Value]


@expansion("RNN", "GRU", "LSTM")
def recurrence(stages: Stages) -> Sequence[str]:
    x, w, r, bias, lengths, h, c, peepholes = stages.inputs(8)
    projected, lengths, turns, *state = stages.add(_start, x, w, bias, lengths, h, c, results=5)
    inner, (turn, going, *carried) = stages.inner(), stages.names(4)
    results = inner.add(_turn, turn, projected, lengths, r, *carried, bias, peepholes, results=3)
    outputs = (*inner.add(identity, going), *results)
    looped = stages.loop(turns, state, Graph(inner.nodes, (turn, going, *carried), outputs, {}))
    return stages.add(_finish, projected, lengths, *looped, results=3)


def _in_order(x: Value, lengths: Value, direction: str) -> Value:
    """[time, direction, batch, n], with each sequence reversed within its length for the backward direction."""
    if direction == "forward":
        return x
    time, side, *_ = (iota(x.shape, axis) for axis in axes_of(x.shape))
    length = v.expand_dims(lengths, 1)
    source = where((time < length) & (side >= int(direction == "bidirectional")), length - 1 - time, time)
    return v.gather(x, x.shape, lambda p: (source, *p[1:]))


def _start(
    x: Value,
    w: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: bool = False,
    node: Node,
) -> tuple[Value, ...]:
    x = v.move_axis(x, 0, 1) if layout else x
    (time, batch, _), (sides, width, depth) = x.shape, w.shape
    hidden = width // _GATES[node.op]
    if not equal(sides, choose("direction", direction, {"forward": 1, "reverse": 1, "bidirectional": 2})):
        raise ModelError(f"its weights {w} do not fit the direction {direction!r}")
    if not equal(hidden_size or hidden, hidden) or not at_most(1, time):
        raise ModelError(f"its weights {w} do not fit hidden_size {hidden_size}, or its input {x} is empty")
    projected = v.reshape(
        matmul(x, v.move_axis(v.reshape(w, (sides * width, depth)), 0, 1)), (time, batch, sides, width)
    )
    projected = v.move_axis(projected + v.section(bias, 1, 0, width) if bias else projected, 2, 1)
    lengths = lengths or full((batch,), time, I64)
    zeros = full((sides, batch, hidden), 0, x.dtype)
    state = [broadcast_to(v.move_axis(s, 0, 1) if layout else s, zeros.shape) if s else zeros for s in (h, c)]
    return _in_order(projected, lengths, direction), lengths, iota((), ceil_div(time, STEPS_PER_TURN)), *state


def _activations(node: Node, names: Texts, alphas: Floats, betas: Floats, limit: float | None) -> list[Activation]:
    """Each takes the next alpha and beta if it has such a parameter, and defaults as the operator of its name does."""
    supplies, functions = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names or _ACTIVATIONS[node.op]:
        entry = choose("activation", name.lower(), {known.lower(): OPERATORS[known][0] for known in _NAMED})
        given = {key: supply.pop(0) for key, supply in supplies.items() if key in entry.parameters and supply}
        functions.append(partial(entry.function, **given))

    def on_both_sides(forward: Activation, backward: Activation, x: Value) -> Value:
        x = x if limit is None else clip(x, -limit, limit)
        return (
            forward(x)
            if forward is backward
            else where(iota(x.shape, axes_of(x.shape)[0]) < 1, forward(x), backward(x))
        )

    count = len(_ACTIVATIONS[node.op])
    return [partial(on_both_sides, *pair) for pair in zip(functions[:count], functions[-count:])]


def _turn(
    turn: Value,
    projected: Value,
    lengths: Value,
    r: Value,
    h: Value,
    c: Value,
    bias: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Texts = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    linear_before_reset: bool = False,
    input_forget: bool = False,
    node: Node,
) -> tuple[Value, Value, Value]:
    """The state after some more steps, and their outputs. A sequence that has ended keeps its state and gives zeros."""
    f, *others = _activations(node, activations, activation_alpha, activation_beta, clip)
    time, hidden = projected.shape[0], h.shape[2]

    def gate(x: Value, number: int, count: int = 1) -> Value:
        return v.section(x, x.rank - 1, number * hidden, count * hidden)

    def recurrent(x: Value, number: int, count: int) -> Value:
        product = matmul(x, gate(v.move_axis(r, 1, 2), number, count))
        return product + v.expand_dims(gate(bias, _GATES[node.op] + number, count), 1) if bias else product

    def gru(x: Value) -> Value:
        sums = recurrent(h, 0, 3 if linear_before_reset else 2)
        keep, reset = (f(gate(x, number) + gate(sums, number)) for number in range(2))
        recalled = reset * gate(sums, 2) if linear_before_reset else recurrent(reset * h, 2, 1)
        return (1 - keep) * others[0](gate(x, 2) + recalled) + keep * h

    def lstm(x: Value) -> tuple[Value, Value]:
        def opened(number: int, cell: Value) -> Value:
            return f(
                gate(x, number) + cell * v.expand_dims(gate(peepholes, number), 1) if peepholes else gate(x, number)
            )

        admit = opened(0, c)
        cell = (1 - admit if input_forget else opened(2, c)) * c + admit * others[0](gate(x, 3))
        return opened(1, cell) * others[1](cell), cell

    outputs = []
    for step in range(STEPS_PER_TURN if at_most(STEPS_PER_TURN, time) else fixed(time)):
        now = turn * STEPS_PER_TURN + step
        x = take(projected, apply(Fn.MIN, now, time - 1))
        if node.op == "LSTM":
            new_h, new_c = lstm(x + recurrent(h, 0, 4))
        else:
            new_h, new_c = gru(x) if node.op == "GRU" else f(x + recurrent(h, 0, 1)), c
        running = v.expand_dims(now < lengths, 1)
        h, c = v.copy(where(running, new_h, h)), v.copy(where(running, new_c, c)) if node.op == "LSTM" else c
        outputs.append(v.expand_dims(where(running, h, 0), 0))
    return h, c, v.concat(outputs)


def _finish(
    projected: Like,
    lengths: Value,
    h: Value,
    c: Value,
    turns: Value,
    *,
    direction: str = "forward",
    layout: bool = False,
) -> tuple[Value, ...]:
    steps = v.reshape(turns, (turns.shape[0] * turns.shape[1], *turns.shape[2:]))
    y = _in_order(v.section(steps, 0, 0, projected.shape[0]), lengths, direction)
    return (v.move_axis(y, 2, 0), v.move_axis(h, 1, 0), v.move_axis(c, 1, 0)) if layout else (y, h, c)
