"""Where a graph has to be cut, so that each piece is a fixed list of kernels.

Tracing reads the elements of some values: a Reshape's shape, an If's condition. Those that follow from constants and
sizes are known, and the runtime supplies those of a piece's own inputs. Any other is computed by a kernel, so whatever
reads it belongs to a later piece. Each node goes into the first piece that it can, which makes the pieces fewest.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from fusewright.frontends.onnx.expansion import first
from fusewright.frontends.onnx.registry import operator_for
from fusewright.frontends.onnx.structure import SEED, OnnxGraph, OnnxNode
from fusewright.graph import Stage
from fusewright.runtime.source import NodeInfo, Trims


@dataclass(frozen=True)
class Timing:
    stage: Stage
    usable: int = 0  # This is the first piece that can compute with the value.
    readable: int = 0  # This is the first piece that can read its elements while being traced.


class Cuts:
    """`outer` tells when the captured values are known; those it leaves out arrive like inputs."""

    def __init__(self, graph: OnnxGraph, outer: Mapping[str, Stage]) -> None:
        self.graph = graph
        self.timing = {name: Timing(outer.get(name, Stage.RUN)) for name in graph.captures}
        self.timing |= dict.fromkeys(graph.inputs, Timing(Stage.RUN))
        self.piece: dict[OnnxNode, int] = {}
        self.on_host: set[OnnxNode] = set()  # These run after the kernels of their piece.
        self.read: dict[int, set[str]] = defaultdict(set)  # The keys are pieces.
        for node in graph.nodes:
            self._place(node)

    @property
    def is_one_piece(self) -> bool:
        return not self.on_host and not any(self.piece.values())

    @property
    def needs_no_steps(self) -> bool:
        """Random numbers take a step too, in which the host draws the seed."""
        return self.is_one_piece and SEED not in self.graph.captures

    def stages(self, names: Iterable[str]) -> dict[str, Stage]:
        return {name: self.timing[name].stage for name in names}

    def nodes(self, parent: str = "") -> Iterator[NodeInfo]:
        """Yield each node, and after it those of its subgraphs."""
        for node in self.graph.nodes:
            stage = max(self.stages(filter(None, node.outputs)).values(), default=Stage.RUN)
            yield NodeInfo(node.op, node.name, tuple(node.uses), node.outputs, stage, node in self.on_host, parent)
            for graph in node.subgraphs:
                yield from Cuts(graph, self.stages(graph.captures)).nodes(node.name)
        yield from (NodeInfo(node.op, node.name, (), node.outputs, None) for node in self.graph.unused)

    def _place(self, node: OnnxNode) -> None:
        implementation = operator_for(node)
        stage, piece, read = Stage.CONSTANT, 0, []
        for position, name in enumerate(node.inputs):
            if name:
                reads = implementation is not None and implementation.reads(position)
                measures = implementation is not None and implementation.measures(position)
                timing = self.timing[name]
                stage = max(stage, min(timing.stage, Stage.SIZES) if reads or measures else timing.stage)
                piece = max(piece, timing.usable)
                read += [name] * reads
        inner = [Cuts(graph, self.stages(graph.captures)) for graph in node.subgraphs]
        for cuts in inner:
            stage = max([stage, *self.stages(cuts.graph.captures).values()])
            piece = max([piece, *(self.timing[name].usable for name in cuts.graph.captures)])
            read += cuts.read[0].intersection(cuts.graph.captures)
        if stage is not Stage.CONSTANT and self._needs_host(node, inner):
            self.on_host.add(node)
            timing = Timing(Stage.RUN, piece + 1, piece + 1)
        else:
            piece = max([piece, *(self.timing[name].readable for name in read)])
            self.read[piece].update(read)
            timing = Timing(stage, piece, piece + (stage is Stage.RUN))
        self.piece[node] = piece
        self.timing |= dict.fromkeys(node.outputs, timing)

    def _needs_host(self, node: OnnxNode, inner: list["Cuts"]) -> bool:
        if node.op == "SequenceInsert":  # A piece that took a loop's list would compile again for each length.
            return len(node.inputs) == 2 and all(node.inputs) and node.inputs[0] in self.graph.inputs
        if node.op == "Loop" and node.function:  # It is counted, so like iterations can share one trace of its body.
            (body,) = inner
            return not body.needs_no_steps or bool(body.read[0] & {*body.graph.inputs})
        return node.op == "Loop" or (node.op == "If" and not all(cuts.is_one_piece for cuts in inner))


def before_trimming(graph: OnnxGraph) -> tuple[OnnxGraph, Trims]:
    """Return the graph without the last stages that only cut its outputs to their counts."""
    used = {name for node in graph.nodes for name in node.uses}
    last = {node.outputs[0]: node for node in graph.nodes if node.function is first and node.outputs[0] not in used}
    numbers: dict[str, int] = {}

    def trim(name: str) -> tuple[int, int | None, int]:
        node = last.get(name)
        result, *count = (numbers.setdefault(x, len(numbers)) for x in (node.inputs if node else [name]))
        return (result, count[0], node.attributes.get("along", 0)) if node else (result, None, 0)

    trims = list(map(trim, graph.outputs))
    return replace(graph, nodes=[x for x in graph.nodes if x not in last.values()], outputs=tuple(numbers)), trims
