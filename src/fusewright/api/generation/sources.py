"""What runs on the device: a decoder that is given nothing but tokens, and the draw of the next one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import inf

from fusewright.api.stepper import is_length, usual_pairs
from fusewright.api.stream import CACHE_FLAG
from fusewright.devices.cache import key_of
from fusewright.dtypes import F32, I32, I64, U8
from fusewright.errors import UnsupportedError
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, cast, constant, iota
from fusewright.graph.views import flattened, in_pieces, reshape, section
from fusewright.index import axes_of, ceil_div, equal
from fusewright.operators.elementwise import where
from fusewright.operators.indexing import arg_reduce, positions, take
from fusewright.operators.reductions import reduce
from fusewright.operators.scans import cumulative
from fusewright.operators.sorting import top_k
from fusewright.runtime.source import Source, TensorInfo

_DERIVED = "attention_mask", "position_ids", "cache_position", CACHE_FLAG
PIECE = 1024  # A piece has this many logits.


class Decoder(Source):
    """A step of one token gives the logits and the likeliest token. One of several only fills the caches, so the
    compiler leaves out all that follows the last of them.

    If it is `padded`, only the mask tells the model how much of its caches is filled. It is then also given that `past`
    length as data, and the `span` of the caches as the shape of an empty input. Its `token` and `next` can be the
    `input_ids` and `past` of the step after it.
    """

    names_bind = False

    def __init__(self, model: Source, where: str, shares_buffers: bool) -> None:
        self._model, self.pairs = model, dict(usual_pairs(model))
        caches = [(x, axis) for x in self.pairs for axis, n in enumerate(model.inputs[x].shape or ()) if is_length(n)]
        if not (caches and "input_ids" in model.inputs and "logits" in model.outputs):
            raise UnsupportedError(
                f"{where} is no decoder with input_ids, logits and a cache; export it for text-generation-with-past"
            )
        if unknown := [name for name in model.inputs if name not in (*self.pairs, "input_ids", *_DERIVED)]:
            raise UnsupportedError(f"{where} also needs {unknown}; run it with fw.load(path).stateful()")
        if not self.is_one_graph(()):
            raise UnsupportedError(f"{where} is cut by {model.cut_by()}; run it with fw.load(path).stateful()")
        # Phi-3 branches on the length of its mask, and a recurrent layer would not know the padding from tokens.
        operators = [node.op for node in model.nodes()] if shares_buffers else []
        self.padded = (
            2 * operators.count("com.microsoft.GroupQueryAttention") == len(self.pairs) and "If" not in operators
        )
        self._cache, self.digest = caches[0], key_of(model.digest, "decoder", self.padded)
        self.inputs = {"input_ids": replace(model.inputs["input_ids"], shape=(1, "new"))}
        self.inputs |= {"past": TensorInfo((1,), I64), "span": TensorInfo((0, "span"), U8)} if self.padded else {}
        self.inputs |= {name: model.inputs[name] for name in self.pairs}
        self.outputs = {"token": TensorInfo(None, self.inputs["input_ids"].dtype), "logits": TensorInfo(None, F32)}
        self.outputs |= {"next": TensorInfo((1,), I64)} if self.padded else {}
        self.outputs |= {name: model.outputs[name] for name in self.pairs.values()}

    def is_one_graph(self, known: Collection[str]) -> bool:
        return self._model.is_one_graph([CACHE_FLAG])

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        ids, (cache, axis) = inputs["input_ids"], self._cache
        past, new = inputs[cache].shape[axis], ids.shape[1]
        if self.padded:
            keys = (1, inputs["span"].shape[1])
            places, mask = positions(ids, 1) + inputs["past"], iota(keys, axes_of(keys)[1]) < inputs["past"] + new
        else:  # The mask is all ones. Were it a constant, tracing would work out its sums, and so fix its length.
            places, mask = positions(ids, 1) + past, broadcast_to(section(ids, 1, 0, 1) >= 0, (1, past + new))
        derived = mask, broadcast_to(places, ids.shape), flattened(places), constant([True])
        given = {**dict(zip(_DERIVED, derived)), **inputs}
        traced = self._model.trace({name: cast(given[name], x.dtype) for name, x in self._model.inputs.items()})
        results = {"token": constant([], ids.dtype), "logits": constant([], F32)}
        if equal(new, 1):
            logits = cast(flattened(traced["logits"]), F32)
            results = {
                "token": reshape(cast(_likeliest(logits), ids.dtype), (1, 1)),
                "logits": logits,
            }
        results |= {"next": inputs["past"] + new} if self.padded else {}
        return results | {name: traced[name] for name in self.pairs.values()}


def _likeliest(logits: Value) -> Value:
    """Pieces come first, since a GPU gives a row to one workgroup."""
    pieces = in_pieces(logits, 0, ceil_div(logits.shape[0], PIECE), PIECE, -inf)
    best = arg_reduce(Fn.MAX, reduce(Fn.MAX, pieces, 1), 0, keepdims=True)
    return best * PIECE + take(arg_reduce(Fn.MAX, pieces, 1), best)


class Sampler(Source):
    """It draws a token as transformers would: the temperature comes first, then top-k, then top-p of what is left."""

    digest = "sampler"

    def __init__(self) -> None:
        # The settings are the temperature, k, p and a uniform random number. As data, they cost no compilation.
        self.inputs = {"logits": TensorInfo(("vocabulary",), F32), "settings": TensorInfo((4,), F32)}
        self.outputs = {"token": TensorInfo((1,), I64)}

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        temperature, k, p, uniform = (take(inputs["settings"], constant([n])) for n in range(4))
        logits, tokens = top_k(inputs["logits"], inputs["logits"].shape[0])
        weights = apply(Fn.EXP, (logits - take(logits, constant([0]))) / temperature)
        weights = where(cast(positions(logits, 0), F32) < k, weights, 0)
        sums = cumulative(Fn.ADD, weights, 0)

        def reaching(mass: Value) -> Value:
            """The first place at which the running sum is at least this."""
            return reduce(Fn.ADD, cast(sums < mass, I32), 0, keepdims=True)

        nucleus = take(sums, reaching(p * take(sums, constant([-1]))))
        return {"token": take(tokens, reaching(uniform * nucleus))}
