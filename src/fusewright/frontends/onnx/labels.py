"""Strings that a file holds, such as a classifier's labels. Kernels see each as its position in a list of them all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusewright.dtypes import I64
from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode
from fusewright.frontends.onnx.tensors import STRING, StoredTensor
from fusewright.graph import constant

# For each operator: the attribute that lists strings, and the one that would list integers instead.
_LISTS = {
    "ai.onnx.ml.LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    "ai.onnx.ml.SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    "ai.onnx.ml.TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
    "ai.onnx.ml.LabelEncoder": ("values_strings", "values_int64s"),
}
_MOVING = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Gather", "ai.onnx.ml.ArrayFeatureExtractor"}


def with_numbered_labels(graph: OnnxGraph) -> tuple[OnnxGraph, dict[str, tuple[str, ...]]]:
    """Return the graph with integers for strings, and for each value that had some, what its integers stand for."""
    labels: dict[str, tuple[str, ...]] = {}

    def positions(node: OnnxNode, texts: Sequence[str]) -> tuple[int, ...]:
        labels[node.outputs[0]] = tuple(places := {text: n for n, text in enumerate(dict.fromkeys(texts))})
        return tuple(map(places.__getitem__, texts))

    def numbered(node: OnnxNode) -> OnnxNode:
        attributes = dict(node.attributes)
        if given := [name for name in node.uses if name in labels]:
            keeps_strings = node.op == "Cast" and attributes.get("to") == STRING
            if given != list(node.inputs[:1]) or not (node.op in _MOVING or keeps_strings):
                raise UnsupportedError(f"{node} is given the strings {given[0]!r}, which can only be chosen among")
            labels[node.outputs[0]] = labels[given[0]]
            return replace(node, op="Identity", attributes={}) if keeps_strings else node
        if node.op == "Constant" and isinstance(stored := attributes.get("value"), StoredTensor) and stored.texts:
            numbers = np.array(positions(node, stored.texts), I64).reshape(stored.shape)
            return replace(node, attributes={}, function=lambda: constant(numbers))
        if node.op in _LISTS and node.outputs and (texts := attributes.pop(_LISTS[node.op][0], None)):
            if node.op.endswith("LabelEncoder"):
                *listed, attributes["default_int64"] = positions(
                    node, [*texts, attributes.get("default_string", "_Unused")]
                )
            else:
                listed = list(positions(node, texts))
            labels.pop("", None)  # A classifier may give only its scores.
            return replace(node, attributes=attributes | {_LISTS[node.op][1]: tuple(listed)})
        return node

    return replace(graph, nodes=list(map(numbered, graph.nodes))), labels
