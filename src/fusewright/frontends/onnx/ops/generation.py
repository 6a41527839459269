"""onnxruntime's operators that generate a whole text, from the decoder and the encoder in their attributes.

Each becomes a first step on the prompt, and a Loop whose body is the decoder and one step of the search.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.dtypes import F32, I32, I64
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.expansion import Stages, expansion
from fusewright.frontends.onnx.linking import instantiate
from fusewright.frontends.onnx.ops.control import subgraph
from fusewright.frontends.onnx.registry import Ints, Like, Size, choose
from fusewright.frontends.onnx.structure import LocalFunction, OnnxGraph, OnnxNode
from fusewright.frontends.onnx.tensors import element_type
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, cast, constant, iota
from fusewright.graph import views as v
from fusewright.index import at_most
from fusewright.operators.elementwise import full, where
from fusewright.operators.indexing import positions, select, take
from fusewright.operators.reductions import reduce, softmax
from fusewright.operators.scans import cumulative
from fusewright.operators.search import FORBIDDEN, Search

_GREEDY_INPUTS = "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask attention_mask"
_BEAM_INPUTS = """input_ids max_length min_length num_beams num_return_sequences length_penalty repetition_penalty
    vocab_mask prefix_vocab_mask attention_mask decoder_input_ids logits_processor cross_qk_layer_head
    extra_decoding_ids temperature"""
_RULES = "min_length", "length_penalty", "repetition_penalty", "vocab_mask", "temperature"
# Only the timestamps and the further outputs of Whisper use these, and those are refused.
_WHISPER_TOKENS = "translate", "transcribe", "start_of_lm", "no_speech", "no_timestamps", "beginning_timestamp"


@dataclass(frozen=True)
class _Start:
    """What a model has made of the prompts. Each tensor is named, and has a row for each prompt."""

    prompts: str
    logits: str
    caches: dict[str, str]  # The keys are the decoder's inputs, in the order of its outputs.
    others: dict[str, str]  # These are the rest of its inputs, but for the tokens.
    cache_axis: int = 0  # The rows lie on this axis.


@expansion("com.microsoft.BeamSearch", "com.microsoft.WhisperBeamSearch", "com.microsoft.GreedySearch")
def generate(stages: Stages) -> Sequence[str]:
    node, greedy = stages.node, stages.node.op.endswith("GreedySearch")
    names = (_GREEDY_INPUTS if greedy else _BEAM_INPUTS).split()
    given = dict.fromkeys(_BEAM_INPUTS.split(), "") | dict(zip(names, stages.inputs(len(names))))
    if any(node.outputs[2:]) or given["cross_qk_layer_head"] or given["extra_decoding_ids"]:
        raise UnsupportedError("each step's scores, and Whisper's attention and silence outputs, are not implemented")
    stages.understood.update([*(f"{x}_token_id" for x in _WHISPER_TOKENS), "decoder_start_token_id"])
    stages.attribute("decoder_output_cross_qk", 0)
    decoder, kind = _graph(stages, "decoder"), stages.attribute("model_type", 0)
    start = choose("model_type", kind, {0: _decoder_only, 1: _after_encoder, 2: _after_encoder})(stages, decoder, given)
    if {*decoder.inputs[1:]} != {*start.caches, *start.others} or len(start.caches) != len(decoder.outputs) - 1:
        raise UnsupportedError("its decoder has inputs for onnxruntime's CUDA kernels; convert the model for the CPU")

    def step(own: Stages, logits: str, state: Sequence[str], first: bool) -> list[str]:
        rules = *(given[name] for name in _RULES), given["prefix_vocab_mask"] * first
        return own.add(_step, logits, *rules, *state, results=3 + len(state), greedy=greedy, first=first)

    def rows_of(own: Stages, tensors: Sequence[str], origins: str, axis: int = 0) -> list[str]:
        return list(tensors) if greedy else [own.add(_rows, x, origins, axis=axis)[0] for x in tensors]

    sizes = given["max_length"], given["num_beams"], given["logits_processor"]
    trips, *state = stages.add(_begin, start.prompts, *sizes, results=1 + len(Search._fields))
    going, tokens, origins, *state = step(stages, start.logits, state, first=True)
    caches = rows_of(stages, list(start.caches.values()), origins, start.cache_axis)
    others = rows_of(stages, list(start.others.values()), origins)
    growing, steady = (others, []) if kind == 0 else ([], others)

    inner = stages.inner()
    counters, (own_tokens,), own_state, own_caches, own_growing = (
        inner.names(count) for count in (2, 1, len(state), len(caches), len(growing))
    )
    grown = inner.add(_next_position, *own_growing, results=2) if growing else []
    feeds = dict(zip((*start.caches, *start.others), (*own_caches, *grown, *steady)))
    logits, *presents = _call(inner, decoder, [own_tokens, *(feeds[name] for name in decoder.inputs[1:])])
    own_going, next_tokens, own_origins, *next_state = step(inner, logits, own_state, first=False)
    results = *next_state, next_tokens, *rows_of(inner, presents, own_origins, start.cache_axis), *grown
    body = OnnxGraph(
        inner.nodes, (*counters, *own_state, own_tokens, *own_caches, *own_growing), (own_going, *results), {}
    )
    operands, last = (trips, going, *state, tokens, *caches, *growing), stages.names(len(state))
    stages.nodes.append(OnnxNode("Loop", 13, node.name, operands, tuple(last), {"body": body}))
    if greedy:
        return stages.add(_only_text, last[0])
    return stages.add(_best, given["num_return_sequences"], given["length_penalty"], start.logits, *last, results=2)


def _graph(stages: Stages, name: str) -> OnnxGraph:
    graph: OnnxGraph = stages.attribute(name, subgraph(stages.node, name))
    return graph


def _call(stages: Stages, graph: OnnxGraph, arguments: Sequence[str]) -> list[str]:
    """Add a copy of the graph's nodes, and give the names of its outputs."""
    if len(arguments) != len(graph.inputs):
        raise ModelError(f"one of its graphs takes {list(graph.inputs)}, but there are {len(arguments)} inputs for it")
    function = LocalFunction(replace(graph, inputs=(*graph.inputs, *graph.captures)), {})
    copy = instantiate(
        function, replace(stages.node, inputs=(*arguments, *graph.captures), outputs=()), *stages.names(1)
    )
    stages.nodes += copy.nodes
    return list(copy.outputs)


def _empty_caches(stages: Stages, decoder: OnnxGraph, names: Sequence[str], prompts: str) -> list[str]:
    """Of the last four axes, which are rows, heads, tokens and features, the file must state two."""
    caches = []
    for declared in map(decoder.declared.__getitem__, names):
        shape = tuple(n if isinstance(n, int) else 0 for n in declared.shape or ())
        caches += stages.add(_empty_cache, prompts, stated=shape, code=declared.element_type)
    return caches


def _decoder_only(stages: Stages, decoder: OnnxGraph, given: dict[str, str]) -> _Start:
    """GPT-2's decoder takes tokens, positions, a mask, and each layer's keys and values in one cache."""
    first = _graph(stages, "init_decoder") if "init_decoder" in stages.node.attributes else decoder
    prompts, names = given["input_ids"], decoder.inputs[3 : 2 + len(decoder.outputs)]
    places, mask, last_place = stages.add(_positions, prompts, given["attention_mask"], results=3)
    empty = _empty_caches(stages, decoder, decoder.inputs[3:], prompts)
    logits, *presents = _call(stages, first, [prompts, places, mask, *empty])
    return _Start(prompts, logits, dict(zip(names, presents)), dict(zip(decoder.inputs[1:], (last_place, mask))), 1)


def _after_encoder(stages: Stages, decoder: OnnxGraph, given: dict[str, str]) -> _Start:
    """The encoder of T5 or Whisper gives the caches of cross-attention, and may take the decoder's first step too."""
    encoder, source = _graph(stages, "encoder"), given["input_ids"]
    if (decoder.declared[decoder.inputs[0]].shape or (1,))[-1] != 1:
        raise UnsupportedError("a decoder that takes the whole text in each step is not implemented")
    prompts = given["decoder_input_ids"] or stages.add(_first_tokens, source)[0]
    known = {encoder.inputs[0]: source, "decoder_input_ids": prompts}
    if "encoder_attention_mask" in encoder.inputs:
        known["encoder_attention_mask"] = given["attention_mask"] or stages.add(_after_padding, source)[0]
    results = _call(stages, encoder, [known[name] for name in encoder.inputs])
    known |= {name.replace("present", "past"): result for name, result in zip(encoder.outputs, results)}
    names = [name for name in decoder.inputs if name.startswith("past")][: len(decoder.outputs) - 1]
    others = {name: known[name] for name in decoder.inputs[1:] if name in known and name not in names}
    if "logits" not in known:
        known |= zip(names, _empty_caches(stages, decoder, names, prompts))
        known |= zip(("logits", *names), _call(stages, decoder, [prompts, *(known[x] for x in decoder.inputs[1:])]))
    return _Start(prompts, known["logits"], {name: known[name] for name in names}, others)


def _empty_cache(prompts: Like, *, stated: Ints, code: int) -> Value:
    *outer, _, heads, _, features = stated
    return full((*outer, prompts.shape[0], heads, 0, features), 0, element_type(code))


def _first_tokens(source: Like, *, decoder_start_token_id: int = -1) -> Value:
    if decoder_start_token_id < 0:
        raise UnsupportedError("it has no decoder_start_token_id")
    return full((source.shape[0], 1), decoder_start_token_id, I32)


def _after_padding(tokens: Value, *, pad_token_id: int) -> Value:
    """Only padding on the left is masked, since the same token may end a text."""
    return cast(cumulative(Fn.ADD, cast(apply(Fn.NE, tokens, pad_token_id), I32), 1) > 0, I32)


def _positions(tokens: Value, mask: Value | None, *, pad_token_id: int) -> tuple[Value, Value, Value]:
    """Each token's position, the mask, and the last position. Padding does not count."""
    real = cast(apply(Fn.NE, tokens, pad_token_id), I32)
    return cumulative(Fn.ADD, real, 1, exclusive=True) * real, mask or real, reduce(Fn.ADD, real, 1, keepdims=True) - 1


def _next_position(position: Value, mask: Value) -> tuple[Value, Value]:
    return position + 1, v.pad(mask, [(0, 0), (0, 1)], 1)


def _begin(
    prompts: Value, max_length: Size, beams: Size = 1, logits_processor: int = 0, *, pad_token_id: int
) -> tuple[Value, ...]:
    """The number of steps after the first, and the search."""
    if logits_processor:
        raise UnsupportedError("Whisper's rules for timestamps are not implemented; pass a logits_processor of 0")
    if at_most(max_length, prompts.shape[1]) or at_most(beams, 0):
        raise ModelError(
            f"max_length {max_length} must exceed the length of {prompts}, and num_beams {beams} be positive"
        )
    return iota((), max_length - prompts.shape[1] - 1, I64), *Search.after(prompts, beams, max_length, pad_token_id)


def _number(x: Value | None) -> Value:
    """A penalty, which is 1 if it is left out."""
    return cast(v.reshape(x, ()), F32) if x else constant(1, F32)


def _step(
    logits: Value,
    min_length: Value | None,
    length_penalty: Value | None,
    repetition_penalty: Value | None,
    vocab_mask: Value | None,
    temperature: Value | None,
    prefix_mask: Value | None,
    *state: Value,
    greedy: bool,
    first: bool,
    eos_token_id: int,
    pad_token_id: int,
    vocab_size: int = -1,
    no_repeat_ngram_size: int = 0,
    early_stopping: bool = False,
) -> tuple[Value, ...]:
    """Whether to go on, the next tokens, the row of `logits` that each continues, and the search. In the `first` step
    all beams of a prompt share one row."""
    search, size = Search(*state), vocab_size if vocab_size > 0 else logits.shape[2]
    (batch, beams), shared = search.scores.shape, 1 if first else search.scores.shape[1]
    scores = v.reshape(cast(v.section(select(logits, 1, -1), 1, 0, size), F32), (batch, shared, size))
    scores = broadcast_to(scores if greedy else softmax(scores, log=True), (batch, beams, size))
    if repetition_penalty:
        penalty = _number(repetition_penalty)
        scores = where(search.having_seen(scores), where(scores < 0, scores * penalty, scores / penalty), scores)
    bans = [search.having_seen(scores, no_repeat_ngram_size)] if no_repeat_ngram_size > 0 else []
    bans += [apply(Fn.EQ, v.expand_dims(mask, -2), 0) for mask in (vocab_mask, prefix_mask) if mask]
    if min_length:
        bans.append(apply(Fn.EQ, positions(scores, 2), eos_token_id) & (search.length < v.reshape(min_length, ())))
    for ban in bans:
        scores = where(ban, FORBIDDEN, scores)
    if temperature:
        scores /= where(_number(temperature) > 0, _number(temperature), 1)
    if greedy:
        search, tokens, origins = search.greedily(scores, eos_token_id, pad_token_id)
    else:
        search, tokens, origins = search.by_beams(scores, eos_token_id, _number(length_penalty), early_stopping)
    rows = broadcast_to(positions(origins, 0) * shared + origins * (not first), origins.shape)
    return search.goes_on, v.reshape(tokens, (batch * beams, 1)), v.flattened(rows), *search


def _rows(x: Value, rows: Value, *, axis: int) -> Value:
    return take(x, rows, axis)


def _only_text(texts: Value) -> Value:
    return v.squeeze(texts, 1)


def _best(count: Size, length_penalty: Value | None, logits: Like, *state: Value) -> tuple[Value, Value]:
    search = Search(*state)
    if not at_most(count, search.scores.shape[1]):
        raise ModelError(f"num_return_sequences is {count}, but there are only {search.scores.shape[1]} beams")
    search = search.ending(search.texts, search.scores, _number(length_penalty))
    return v.section(search.ended, 1, 0, count), cast(v.section(search.ended_scores, 1, 0, count), logits.dtype)
