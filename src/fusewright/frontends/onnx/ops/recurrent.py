"""RNN, GRU and LSTM. All input projections are one product, and a loop then takes the time steps. Both directions
advance together, along a leading axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from fusewright.errors import ModelError
from fusewright.frontends.onnx.registry import OPERATORS, Floats, Texts, choose, operator, stage
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, iota
from fusewright.graph import views as v
from fusewright.graph.loops import repeat, row
from fusewright.index import Index, at_most, axes_of, equal
from fusewright.operators.activations import softplus
from fusewright.operators.elementwise import clip, full, where
from fusewright.operators.linear import matmul

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_NAMED = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")

Activation: TypeAlias = Callable[[Value], Value]


@operator("RNN", "GRU", "LSTM")
def recurrence(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: bool = False,
    activations: Texts = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    linear_before_reset: bool = False,
    input_forget: bool = False,
    node: OnnxNode,
) -> tuple[Value, ...]:
    x = v.move_axis(x, 0, 1) if layout else x
    (time, batch, _), (sides, width, _) = x.shape, w.shape
    hidden = width // _GATES[node.op]
    if not equal(sides, choose("direction", direction, {"forward": 1, "reverse": 1, "bidirectional": 2})):
        raise ModelError(f"its weights {w} do not fit the direction {direction!r}")
    if not equal(hidden_size or hidden, hidden):
        raise ModelError(f"its weights {w} do not fit hidden_size {hidden_size}")
    functions = _activations(node, activations, activation_alpha, activation_beta, clip)
    cell = _Cell(r, v.section(bias, 1, width, width) if bias else None, peepholes, hidden, functions)
    gated = partial(cell.gru, linear_before_reset) if node.op == "GRU" else partial(cell.lstm, input_forget)
    advance: Callable[..., list[Value]] = cell.rnn if node.op == "RNN" else gated
    projected = _in_order(_projected(x, w, bias), lengths, direction)

    def step(now: Index, states: Sequence[Value]) -> list[Value]:
        """A sequence that has ended keeps its state and gives zeros."""
        new = advance(row(projected, now), *states)
        if not lengths:
            return [*new, new[0]]
        running = v.expand_dims(lengths > now, 1)
        return [*map(partial(where, running), new, states), where(running, new[0], 0)]

    zeros, given = full((sides, batch, hidden), 0, x.dtype), (h, c) if node.op == "LSTM" else (h,)
    first = [broadcast_to(v.move_axis(s, 0, 1) if layout else s, zeros.shape) if s else zeros for s in given]
    *last, y = repeat(time, first, step) if at_most(1, time) else [*first, full((0, *zeros.shape), 0, x.dtype)]
    y = _in_order(y, lengths, direction)
    return (v.move_axis(y, 2, 0), *(v.move_axis(s, 1, 0) for s in last)) if layout else (y, *last)


def _projected(x: Value, w: Value, bias: Value | None) -> Value:
    sides, width, depth = w.shape
    product = matmul(x, v.move_axis(v.reshape(w, (sides * width, depth)), 0, 1))
    product = v.reshape(product, (*x.shape[:2], sides, width))
    return v.move_axis(product + v.section(bias, 1, 0, width) if bias else product, 2, 1)


def _in_order(x: Value, lengths: Value | None, direction: str) -> Value:
    """Return [time, direction, batch, n], with each sequence reversed within its length for the backward direction."""
    if direction == "forward":
        return x
    forward = int(direction == "bidirectional")
    if not lengths:
        return v.view(x, x.shape, lambda p: (p[0] + (p[1] + 1 - forward) * (x.shape[0] - 1 - 2 * p[0]), *p[1:]))
    time, side, *_ = (iota(x.shape, axis) for axis in axes_of(x.shape))
    length = v.expand_dims(lengths, 1)
    source = where((time < length) & (side >= forward), length - 1 - time, time)
    return v.gather(x, x.shape, lambda p: (source, *p[1:]))


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return apply(Fn.TANH, x * beta) * alpha


def _parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return softplus(x * beta) * alpha


# These are no operators any more, but attributes still name them.
OTHER_ACTIVATIONS = {
    "Affine": stage(_affine),
    "ScaledTanh": stage(_scaled_tanh),
    "ParametricSoftplus": stage(_parametric_softplus),
}


def _activations(node: OnnxNode, names: Texts, alphas: Floats, betas: Floats, limit: float | None) -> list[Activation]:
    """Each takes the next alpha and beta if it has such a parameter, and defaults as the operator of its name does."""
    supplies, functions = {"alpha": list(alphas), "beta": list(betas)}, []
    entries = {known.lower(): OPERATORS[known][0] for known in _NAMED}
    entries |= {known.lower(): entry for known, entry in OTHER_ACTIVATIONS.items()}
    for name in names or _ACTIVATIONS[node.op]:
        entry = choose("activation", name.lower(), entries)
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


@dataclass(frozen=True)
class _Cell:
    """One time step: the next states, from the projected input and the states so far."""

    r: Value
    bias: Value | None
    peepholes: Value | None
    hidden: Index
    functions: Sequence[Activation]

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.functions[0](x + self.recurrent(h, 0, 1))]

    def gru(self, linear_before_reset: bool, x: Value, h: Value) -> list[Value]:
        (f, g), gate = self.functions, self.gate
        sums = self.recurrent(h, 0, 3 if linear_before_reset else 2)
        keep, reset = (f(gate(x, number) + gate(sums, number)) for number in range(2))
        recalled = reset * gate(sums, 2) if linear_before_reset else self.recurrent(reset * h, 2, 1)
        return [(1 - keep) * g(gate(x, 2) + recalled) + keep * h]

    def lstm(self, input_forget: bool, x: Value, h: Value, c: Value) -> list[Value]:
        (f, g, squash), sums = self.functions, x + self.recurrent(h, 0, 4)

        def opened(number: int, cell: Value) -> Value:
            own = self.gate(sums, number)
            return f(own + cell * v.expand_dims(self.gate(self.peepholes, number), 1) if self.peepholes else own)

        admit = opened(0, c)
        cell = (1 - admit if input_forget else opened(2, c)) * c + admit * g(self.gate(sums, 3))
        return [opened(1, cell) * squash(cell), cell]

    def gate(self, x: Value, number: int, count: int = 1) -> Value:
        return v.section(x, x.rank - 1, number * self.hidden, count * self.hidden)

    def recurrent(self, x: Value, number: int, count: int) -> Value:
        product = matmul(x, self.gate(v.move_axis(self.r, 1, 2), number, count))
        return product + v.expand_dims(self.gate(self.bias, number, count), 1) if self.bias else product
