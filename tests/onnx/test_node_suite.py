"""ONNX's own node tests, through its back-end interface: a seeded sample, or all with FUSEWRIGHT_FULL_TESTS=1."""

import random
import re
import warnings

import onnx
import pytest
from onnx.backend.test.runner import Runner
from onnx_models import FULL

import fusewright as fw
from fusewright import onnx_backend

SHARDS = 8

# Only NumPy can give these values: draws from its generator, and its own rounding errors (1.9e-7 where a transform is
# exactly 0; float16 rounded after every step). onnxruntime differs from them too.
UNREPRODUCIBLE = re.compile("test_(bernoulli|dft_inverse|attention_4d_causal_fp16)")
# Of the tests on tensors of our element types, only these may be refused.
UNSUPPORTED = re.compile(
    "test_(adagrad|adam|momentum|nesterov|training_dropout|ai_onnx_ml|dequantizepacked|image_decoder|tfidf)"
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        found = sorted(
            (case for case in collect_testcases(None) if not UNREPRODUCIBLE.match(case.name)),
            key=lambda case: case.name,
        )
    return random.Random(0).sample(found, len(found))


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def has_plain_types(case):
    types = (value.type.tensor_type.elem_type for value in (*case.model.graph.input, *case.model.graph.output))
    return set(types) <= {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, onnx.TensorProto.BFLOAT16}


def check(case, device):
    prepared = onnx_backend.prepare(case.model, device.upper())
    for inputs, outputs in case.data_sets:
        results = prepared.run(list(map(as_array, inputs)))
        Runner.assert_similar_outputs(list(map(as_array, outputs)), list(results), case.rtol, case.atol)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests(cases, device, shard):
    count = (len(cases) if FULL else 160) if device == "cpu" else 240 if FULL else 16
    failures = []
    for case in cases[shard:count:SHARDS]:
        try:
            check(case, device)
        except fw.UnsupportedError as error:
            if has_plain_types(case) and not UNSUPPORTED.match(case.name):
                failures.append(f"{case.name}: {error}")
        except AssertionError as error:
            failures.append(f"{case.name}: {error}")
    assert not failures
