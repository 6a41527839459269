"""RNN, LSTM and SVDF, whose states are variables. All input projections of a sequence are one product, and a loop
then takes the time steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fusewright.dtypes import F32, I32, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.tflite.ops.activations import activated
from fusewright.frontends.tflite.ops.layers import dense
from fusewright.frontends.tflite.quantization import Encoded, as_bias, rounded, signed, stored
from fusewright.frontends.tflite.registry import builtin
from fusewright.frontends.tflite.structure import Encoding, TfliteOperation
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to
from fusewright.graph import views as v
from fusewright.graph.loops import repeat, row
from fusewright.index import Index, at_most, specialise
from fusewright.operators.activations import sigmoid
from fusewright.operators.elementwise import clip, full
from fusewright.operators.indexing import flip
from fusewright.operators.reductions import reduce, standardize

Operands: TypeAlias = Sequence[Encoded | None]
Step: TypeAlias = Callable[
    ..., list[Value]
]  # A step maps the projected input and the states to the next states, of which the first is the output.

_GATE_LIMIT = 8  # An integer LSTM holds a gate's argument in 16 bits, of which 12 are its fraction.
_NORM_EPSILON = 1e-8
_NORM_STEP = Encoding(np.full(1, 2**-10, F32), np.zeros(1, I32))  # An integer layer norm gives this encoding.


def _through_time(
    projected: Value, step: Step, states: Sequence[Value], time_major: bool, backward: bool
) -> list[Value]:
    """Return all steps' outputs, and the last states. A state that the file made for one sequence serves a batch."""
    rows = projected if time_major else v.move_axis(projected, 0, 1)
    (time, batch, _), rows = rows.shape, flip(rows, 0) if backward else rows
    first = [broadcast_to(v.reshape(x, (-1, x.shape[-1])), (batch, x.shape[-1])) for x in states]

    def once(now: Index, states: Sequence[Value]) -> list[Value]:
        return [*(new := step(row(rows, now), *states)), new[0]]

    *last, y = (
        repeat(time, first, once) if at_most(1, time) else [*first, full((0, *first[0].shape), 0, first[0].dtype)]
    )
    y = flip(y, 0) if backward else y
    return [y if time_major else v.move_axis(y, 0, 1), *last]


def _as_sequence(x: Encoded) -> Encoded:
    return replace(x, stored=v.expand_dims(x.stored, 0))


def _both_ways(forward: Sequence[Value], backward: Sequence[Value], merge: bool) -> tuple[Value, ...]:
    outputs = [v.concat([forward[0], backward[0]], -1)] if merge else [forward[0], backward[0]]
    return *outputs, *forward[1:], *backward[1:]


@dataclass(frozen=True)
class _Rnn:
    activation: int
    asymmetric: bool
    time_major: bool = True

    def run(
        self, x: Encoded, operands: Sequence[Encoded], more: Value | None = None, backward: bool = False
    ) -> list[Value]:
        """`more` is added to the projected input."""
        w, r, bias, state = operands

        def step(projected: Value, h: Value) -> list[Value]:
            return [activated(projected + dense(Encoded(h, None), r, None, self.asymmetric), self.activation)]

        projected = dense(x, w, bias, self.asymmetric)
        return _through_time(projected + more if more else projected, step, [state.stored], self.time_major, backward)


@builtin(updates=[4])
def rnn(
    x: Encoded, *operands: Encoded, fused_activation_function: int = 0, asymmetric_quantize_inputs: bool = False
) -> tuple[Value, ...]:
    _, state = _Rnn(fused_activation_function, asymmetric_quantize_inputs).run(_as_sequence(x), operands)
    return state, state


@builtin(updates=[4])
def unidirectional_sequence_rnn(
    x: Encoded,
    *operands: Encoded,
    time_major: bool = False,
    fused_activation_function: int = 0,
    asymmetric_quantize_inputs: bool = False,
) -> tuple[Value, ...]:
    return tuple(_Rnn(fused_activation_function, asymmetric_quantize_inputs, time_major).run(x, operands))


@builtin(updates=[4, 8])
def bidirectional_sequence_rnn(
    x: Encoded,
    *operands: Encoded,
    time_major: bool = False,
    fused_activation_function: int = 0,
    merge_outputs: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> tuple[Value, ...]:
    """A second input is read by both directions if it has weights, and otherwise replaces x for the backward one."""
    cell = _Rnn(fused_activation_function, asymmetric_quantize_inputs, time_major)
    second, *weights = _padded(operands[8:], 3)
    ahead, behind = (dense(second, w, None, cell.asymmetric) if second and w else None for w in weights)
    backward = cell.run(x if ahead or not second else second, operands[4:8], behind, backward=True)
    return _both_ways(cell.run(x, operands[:4], ahead), backward, merge_outputs)


def _padded(operands: Operands, count: int) -> list[Encoded | None]:
    if len(operands) > count:
        raise ModelError(f"it has {len(operands) - count} operands too many")
    return [*operands, *[None] * (count - len(operands))]


def _stacked(parts: Operands) -> Encoded:
    """Return the weights or biases of all gates as one tensor, with an encoding for each row."""
    present = [x for x in parts if x]
    joined = v.concat([x.stored for x in present])
    if not (encodings := [x.encoding for x in present if x.encoding]):
        return Encoded(joined, None)
    rows = specialise(present[0].stored.shape[0])
    scale = np.concatenate([np.broadcast_to(own.scale, rows) for own in encodings])
    zero_point = np.concatenate([np.broadcast_to(own.zero_point, rows) for own in encodings])
    return Encoded(joined, Encoding(scale, zero_point if zero_point.any() else zero_point[:1]))


@dataclass(frozen=True)
class _Lstm:
    """An LSTM runs in one direction. The gates come in the order input, forget, cell, output. Without an input gate,
    what is forgotten is replaced."""

    weights: Operands  # The input has four and the output four; three peepholes, four biases and a projection follow.
    states: Operands  # These are the output and the cell.
    activation: int
    cell_clip: float
    proj_clip: float
    asymmetric: bool
    norms: Operands = (None,) * 4
    diagonal: bool = False
    operation: TfliteOperation | None = None  # Only an LSTM that computes in integers has this.

    def run(self, x: Encoded, time_major: bool, more: Value | None = None, backward: bool = False) -> list[Value]:
        """`more` is added to the projected input."""
        bias = None if any(self.norms) else _stacked(self.weights[11:15])
        projected = dense(x, _stacked(self.weights[:4]), bias, self.asymmetric)
        states = [state.stored for state in self.states if state]
        return _through_time(projected + more if more else projected, self._step, states, time_major, backward)

    def _step(self, projected: Value, h: Value, c: Value) -> list[Value]:
        output, cell = (Encoded(x, state.encoding if state else None) for x, state in zip((h, c), self.states))
        r, gates = _stacked(self.weights[4:8]), 4 if self.weights[0] else 3
        if self.diagonal:
            recalled = v.concat([output.real] * gates, -1) * signed(r).real
        else:
            recalled = dense(output, r, None, self.asymmetric)
        sums = [None, *v.split(projected + recalled, -1, [c.shape[-1]] * gates)][-4:]

        def gate(number: int, peeped: Value) -> Value:
            return self._argument(number, sums[number], peeped)

        forget = sigmoid(gate(1, cell.real))
        admit = sigmoid(gate(0, cell.real)) if gates == 4 else 1 - forget
        c = self._held(_clipped(forget * cell.real + admit * self._squash(gate(2, c)), self.cell_clip), 19)
        now = Encoded(c, cell.encoding).real
        return [self._output(sigmoid(gate(3, now)) * self._squash(now)), c]

    def _argument(self, gate: int, total: Value | None, cell: Value) -> Value:
        assert total
        if peephole := (self.weights[8], self.weights[9], None, self.weights[10])[gate]:
            total = total + signed(peephole).real * cell
        if norm := self.norms[gate]:
            total = rounded(total, self.operation.intermediates[gate]) if self.operation else total
            total = standardize(total, -1, _NORM_EPSILON)[0] * norm.real
            total = total + bias if (bias := as_bias(self.weights[11 + gate], norm.encoding, _NORM_STEP)) else total
        return _clipped(total, _GATE_LIMIT) if self.operation else total

    def _squash(self, x: Value) -> Value:
        return apply(Fn.TANH, x) if self.operation else activated(x, self.activation)

    def _output(self, hidden: Value) -> Value:
        """In integers the hidden vector has an encoding of its own. With no projection, its bytes are the output."""
        tensor, (weights, bias) = self.operation and self.operation.intermediates[4], self.weights[15:]
        rows = Encoded(stored(hidden, tensor), tensor.encoding) if tensor else Encoded(hidden, None)
        if not weights:
            return rows.stored
        # An integer LSTM clips the stored result, with its zero point.
        output = self.states[0] and self.states[0].encoding
        limit = min(int(self.proj_clip / output.scale.item()), 127) if output else self.proj_clip
        return _clipped(self._held(dense(rows, weights, bias, self.asymmetric), 18), limit)

    def _held(self, x: Value, operand: int) -> Value:
        """Convert x to what the variable at this place among the operands holds."""
        variable = self.operation.inputs[operand] if self.operation else None
        return stored(x, variable) if variable else x


def _clipped(x: Value, limit: float) -> Value:
    return clip(x, -limit, limit) if limit > 0 else x


@builtin("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", updates=[18, 19])
def lstm(
    x: Encoded,
    *operands: Encoded,
    fused_activation_function: int = 0,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
    diagonal_recurrent_tensors: bool = False,
    operation: TfliteOperation,
) -> tuple[Value, ...]:
    if (in_integers := not is_float(x.stored.dtype)) and len(operation.intermediates) != 5:
        raise UnsupportedError("of integer LSTMs, only those with five intermediate tensors are implemented")
    cell = _Lstm(
        operands[:17],
        operands[17:19],
        fused_activation_function,
        cell_clip,
        proj_clip,
        asymmetric_quantize_inputs,
        _padded(operands[19:], 4),
        diagonal_recurrent_tensors,
        operation if in_integers else None,
    )
    if operation.op == "LSTM" and x.stored.rank == 2:
        _, output, state = cell.run(_as_sequence(x), time_major=True)
        return output, output, state
    return tuple(cell.run(x, time_major or operation.op == "LSTM"))


@builtin(updates=range(35, 39))
def bidirectional_sequence_lstm(
    x: Encoded,
    *operands: Encoded,
    fused_activation_function: int = 0,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    merge_outputs: bool = False,
    time_major: bool = True,
    asymmetric_quantize_inputs: bool = False,
) -> tuple[Value, ...]:
    """A second input is treated as in a bidirectional RNN."""
    options = fused_activation_function, cell_clip, proj_clip, asymmetric_quantize_inputs
    second, *weights = _padded(operands[38:], 9)
    ahead, behind = (
        dense(second, _stacked(own), None, asymmetric_quantize_inputs) if second and any(own) else None
        for own in (weights[:4], weights[4:])
    )
    forward, backward = (
        _Lstm(operands[:17], operands[34:36], *options),
        _Lstm(operands[17:34], operands[36:38], *options),
    )
    return _both_ways(
        forward.run(x, time_major, ahead),
        backward.run(x if ahead or not second else second, time_major, behind, backward=True),
        merge_outputs,
    )


@builtin(updates=[4])
def svdf(
    x: Encoded,
    features: Encoded,
    time: Encoded,
    bias: Encoded | None = None,
    state: Encoded | None = None,
    *,
    rank: int = 0,
    fused_activation_function: int = 0,
    asymmetric_quantize_inputs: bool = False,
    operation: TfliteOperation,
) -> tuple[Value, Value]:
    """Each filter remembers its last projections of the input and weighs them, and `rank` filters make one output."""
    (batch, _), (filters, memory), variable = x.stored.shape, time.stored.shape, operation.inputs[4]
    assert state and variable
    newest = v.expand_dims(stored(dense(x, features, None, asymmetric_quantize_inputs), variable), -1)
    earlier = broadcast_to(v.reshape(state.stored, (-1, filters, memory)), (batch, filters, memory))
    remembered = v.concat([v.section(earlier, 2, 1, memory - 1), newest], -1)
    weighted = Encoded(remembered, state.encoding).real * signed(time).real
    total = reduce(Fn.ADD, v.reshape(weighted, (batch, filters // rank, rank * memory)), -1)
    total = total + addend if (addend := as_bias(bias, state.encoding, time.encoding)) else total
    # LiteRT's integer kernel demands RELU, and leaves it to the range of the result.
    result = total if state.encoding else activated(total, fused_activation_function)
    return stored(result, operation.outputs[0]), v.reshape(remembered, (batch, filters * memory))
