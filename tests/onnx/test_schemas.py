"""Every attribute and input in the schemas of onnx and onnxruntime is used, refused or marked moot."""

import inspect
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import defs, helper
from onnx_models import assert_same, floats, one_node
from onnxruntime.capi import _pybind_state
from references import unread_parameters

import fusewright as fw
from fusewright.frontends.onnx import ops
from fusewright.frontends.onnx.expansion import EXPANSIONS, Stages
from fusewright.frontends.onnx.registry import OPERATORS, operator_for
from fusewright.frontends.onnx.standard import NEWEST_OPSET
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode

# These concern element types that are refused anyway.
REFUSED_ATTRIBUTES = {"Constant": {"value_string", "value_strings"}}


class Schema(NamedTuple):
    op: str
    version: int
    inputs: int
    defaults: dict  # None for an attribute that has none


def plain(attribute):
    def decoded(x):
        return tuple(map(decoded, x)) if isinstance(x, list) else x.decode() if isinstance(x, bytes) else x

    return decoded(helper.get_attribute_value(attribute)) if attribute.type else None


def schemas():
    """Those in force from opset 7 on."""
    standard = [x for x in defs.get_all_schemas_with_history() if x.since_version <= NEWEST_OPSET]
    for schema in [*standard, *(x for x in _pybind_state.get_all_operator_schema() if x.domain == "com.microsoft")]:
        version = schema.since_version if schema.domain else max(schema.since_version, 7)
        if schema.domain or defs.get_schema(schema.name, version).since_version == schema.since_version:
            defaults = {
                n: plain(onnx.AttributeProto.FromString(a._default_value)) for n, a in schema.attributes.items()
            }
            yield Schema(f"{schema.domain}.{schema.name}".lstrip("."), version, len(schema.inputs), defaults)


def implemented():
    for schema in schemas():
        if entry := operator_for(OnnxNode(schema.op, schema.version, "", (), (), {})):
            yield schema, entry


def test_every_attribute_and_input_is_provided_for():
    missing = []
    for schema, entry in implemented():
        known = {*entry.parameters, *entry.moot, *entry.only_at, *REFUSED_ATTRIBUTES.get(schema.op, ())}
        missing += [(schema.op, schema.version, name) for name in schema.defaults.keys() - known]
        kinds = [p.kind for p in entry.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        if len(kinds) < schema.inputs and inspect.Parameter.VAR_POSITIONAL not in kinds:
            missing.append((schema.op, schema.version, schema.inputs))
    assert not missing


def test_an_attribute_at_its_default_is_accepted_and_means_the_same_as_none():
    # Their functions work out the same default, from the opset or under another name.
    indirect = {("DFT", "axis"), ("GridSample", "mode"), ("Pad", "value"), ("RNN", "activations")}
    different = []
    for schema, entry in implemented():
        stated = {name: default for name, default in schema.defaults.items() if default is not None}
        for name, default in entry.attributes(stated).items():
            if (schema.op, name) not in indirect and entry.parameters[name].default != pytest.approx(default):
                different.append((schema.op, schema.version, name))
    assert not different


def test_operators_in_stages_take_every_attribute():
    body = OnnxGraph([], ("a", "b"), ("a", "b"), {})
    for schema in schemas():
        if schema.op in EXPANSIONS and "decoder" not in schema.defaults:  # test_search.py has real graphs for those.
            given = {name: default for name, default in schema.defaults.items() if default is not None}
            given |= {"seed": 1.0, "axis": 0, "shape": (1,), "dtype": 1, "body": body, "num_scan_inputs": 1}
            given = {name: given.get(name, ()) for name in schema.defaults}
            inputs = ("x", "y") if schema.op == "Scan" else ("x", "y")[: schema.inputs]
            inputs = ("", *inputs) if (schema.op, schema.version) == ("Scan", 8) else inputs
            EXPANSIONS[schema.op](stages := Stages(OnnxNode(schema.op, schema.version, "", inputs, ("z",), given)))
            assert stages.understood >= given.keys(), schema


def test_no_function_of_an_operator_has_a_parameter_that_it_does_not_read():
    modules = [module for module in vars(ops).values() if inspect.ismodule(module)]
    functions = {f for m in modules for f in vars(m).values() if inspect.isfunction(f) and f.__module__ == m.__name__}
    assert not unread_parameters(functions | {entry.function for entries in OPERATORS.values() for entry in entries})


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        (one_node("Relu", floats(2), leak=0.5), fw.UnsupportedError, "'leak'"),
        (one_node("HannWindow", np.int64(5), odd=1), fw.UnsupportedError, "'odd'"),
        (one_node("NonZero", floats(2), odd=1), fw.UnsupportedError, "'odd'"),
        (one_node("com.microsoft.QuickGelu", floats(2), floats(2)), fw.UnsupportedError, "input 1"),
        (one_node("Split", floats(6), outputs=2, num_outputs=3), fw.ModelError, "num_outputs"),
        (one_node("ConvTranspose", floats(1, 1, 4), floats(1, 1, 3), kernel_shape=[2]), fw.ModelError, "kernel_shape"),
        (
            one_node("com.microsoft.MatMulNBits", *floats(3, 1), K=1, N=1, block_size=16, weight_prepacked=1),
            fw.UnsupportedError,
            "'weight_prepacked' is implemented for 0",
        ),
    ],
)
def test_what_would_have_no_effect_is_refused(node, error, message):
    model, feed = node
    with pytest.raises(error, match=message):
        fw.load(model, device="cpu").run(feed)


def test_a_quantizer_divides_in_the_precision_that_it_names():
    x, scale = floats(500) * 300, np.float32(0.37)
    model, feed = one_node("QuantizeLinear", x, scale, np.int16(0), opset=23, precision=onnx.TensorProto.FLOAT16)
    expected = np.rint(x.astype(np.float16) / np.float16(scale)).astype(np.int16)
    assert (expected != np.rint(x / scale)).any()
    assert_same(fw.load(model, device="cpu").run(feed)["y0"], expected)


def test_a_norm_computes_in_the_type_that_it_names():
    x = np.float32([[1e30, -1e30, 3e30]])
    model, feed = one_node("LayerNormalization", x, list(np.ones(3, np.float32)), stash_type=onnx.TensorProto.DOUBLE)
    assert_same(fw.load(model, device="cpu").run(feed)["y0"], np.float32([[0, -(1.5**0.5), 1.5**0.5]]))
