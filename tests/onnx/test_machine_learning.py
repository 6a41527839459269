"""The operators of ai.onnx.ml: trees with every kind of test, and those that prepare features."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_models import assert_like_onnxruntime, assert_same, floats, integers, one_node

import fusewright as fw

f32 = np.float32
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
EDGES = f32([-np.inf, -1, -0.0, 0, 0.5, 1, 2, np.inf, np.nan])


def random_trees(rng, sizes, targets, each):
    """Trees of so many tests, of any shape. A leaf gives weights to `each` of the targets."""
    nodes, votes = [], []
    for tree, size in enumerate(sizes):
        own, leaves = {0: None}, [0]
        for _ in range(size):  # the newest leaf is split more often than not, which makes the tree deep
            own[leaves.pop(-1 if rng.random() < 0.9 else 0)] = len(own), len(own) + 1
            leaves += [len(own), len(own) + 1]
            own |= dict.fromkeys(leaves[-2:])
        for number, children in own.items():
            test = rng.choice(MODES) if children else "LEAF", rng.integers(3), rng.choice(EDGES[1:-2]), rng.integers(2)
            nodes.append((tree, number, *test, *rng.permutation(children or (0, 0))))
        votes += [(tree, leaf, (tree + n) % targets, rng.normal()) for leaf in leaves for n in range(each)]
    names = (
        "treeids",
        "nodeids",
        "modes",
        "featureids",
        "values",
        "missing_value_tracks_true",
        "truenodeids",
        "falsenodeids",
    )
    columns = {f"nodes_{name}": column for name, column in zip(names, zip(*nodes))}
    columns |= {f"target_{name}": column for name, column in zip(("treeids", "nodeids", "ids", "weights"), zip(*votes))}
    return {name: np.array(column).tolist() for name, column in columns.items()}


@pytest.mark.parametrize(
    ("sizes", "targets", "each", "options"),
    [
        ([0, 3, 5, 2, 4], 3, 1, {"base_values": [1.0, 2.0, 3.0], "post_transform": "SOFTMAX"}),
        ([4, 4, 1], 2, 2, {"aggregate_function": "MIN"}),
        ([3, 3], 3, 1, {"aggregate_function": "MAX", "post_transform": "SOFTMAX_ZERO"}),
        ([60, 2], 1, 1, {"aggregate_function": "AVERAGE"}),
    ],
    ids=["boosted", "least", "a target without trees", "deep"],
)
def test_ties_infinities_and_missing_values_take_the_branch_that_is_named(rng, sizes, targets, each, options):
    x = np.stack(np.meshgrid(EDGES, EDGES, EDGES), -1).reshape(-1, 3)
    trees = random_trees(rng, sizes, targets, each)
    assert_like_onnxruntime(
        "cpu", *one_node("ai.onnx.ml.TreeEnsembleRegressor", x, n_targets=targets, **trees, **options)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "does not exist"),
        ({"nodes_featureids": [3, 0, 0]}, "features"),
        ({"target_ids": [0, 1]}, "targets"),
    ],
)
def test_a_damaged_tree_is_refused(rng, change, message):
    trees = random_trees(rng, [1], 1, 1) | {"nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"]} | change
    model, feed = one_node("ai.onnx.ml.TreeEnsembleRegressor", floats(2, 3), n_targets=1, **trees)
    with pytest.raises(fw.ModelError, match=message):
        fw.load(model, device="cpu").run(feed)


def test_membership_of_sets(device):
    arrays = {"nodes_modes": np.uint8([6, 6]), "nodes_splits": f32([0, 0]), "leaf_weights": f32([1, 2, 4])}
    arrays["membership_values"] = f32([9, 1, 4, 6, 3, np.nan, 2, np.nan])
    model, feed = one_node(
        "ai.onnx.ml.TreeEnsemble", f32([*range(11), np.nan])[:, None], n_targets=1, tree_roots=[0],
        nodes_featureids=[0, 0], nodes_truenodeids=[0, 1], nodes_trueleafs=[1, 1], nodes_falsenodeids=[1, 2],
        nodes_falseleafs=[0, 1], nodes_missing_value_tracks_true=[0, 1], leaf_targetids=[0, 0, 0],
        **{name: numpy_helper.from_array(x) for name, x in arrays.items()},
    )  # fmt: skip
    model.opset_import[-1].version = 5
    assert_same(fw.load(model, device=device).run(feed)["y0"].ravel(), f32([4, 1, 2, 1, 1, 4, 1, 4, 4, 1, 4, 2]))


def test_trees_may_share_leaves():
    arrays = {"nodes_modes": np.uint8([0, 0]), "nodes_splits": f32([0, 1]), "leaf_weights": f32([1, 10])}
    model, feed = one_node(
        "ai.onnx.ml.TreeEnsemble", f32([[-1], [0.5], [2]]), n_targets=1, tree_roots=[0, 1], nodes_featureids=[0, 0],
        nodes_truenodeids=[0, 0], nodes_trueleafs=[1, 1], nodes_falsenodeids=[1, 1], nodes_falseleafs=[1, 1],
        leaf_targetids=[0, 0], **{name: numpy_helper.from_array(x) for name, x in arrays.items()},
    )  # fmt: skip
    model.opset_import[-1].version = 5
    assert_same(fw.load(model, device="cpu").run(feed)["y0"].ravel(), f32([2, 11, 20]))


def test_shallow_trees_do_not_wait_for_deep_ones(rng):
    trees = random_trees(rng, [1] * 40 + [12] * 7 + [2] * 30, 2, 1)
    model, feed = one_node("ai.onnx.ml.TreeEnsembleRegressor", floats(20, 3), n_targets=2, **trees)
    assert_like_onnxruntime("cpu", model, feed)


FEATURES = {
    "Normalizer": ([f32([[1, -5, 2], [0, 0, 0], [-1, -2, -4]])], {}),
    "Binarizer": ([floats(9)], {"threshold": 0.3}),
    "Imputer": ([integers(0, 3, 4, 2)], {"imputed_value_int64s": [7, 8], "replaced_value_int64": 1}),
    "FeatureVectorizer": ([floats(2, 3), floats(2, 2)], {"inputdimensions": [2, 4]}),
    "ArrayFeatureExtractor": ([floats(5), np.array([[4, 0]])], {}),
    "OneHotEncoder": ([integers(0, 6, 5, 2)], {"cats_int64s": [4, 1, 2]}),
    "LabelEncoder": ([EDGES], {"keys_floats": [2.0, -1.0, 0.5], "values_int64s": [5, 6, 7], "default_int64": 9}),
    "LinearRegressor": ([abs(floats(4, 2)) / 9], {"coefficients": [1.0, 0.5], "post_transform": "PROBIT"}),
    "LinearClassifier": (
        [floats(6, 2)],
        {"coefficients": [1.0, -2.0], "intercepts": [0.1], "classlabels_ints": [3, 5], "outputs": 2},
    ),
    "LinearClassifier of one logistic row": (
        [floats(6, 2)],
        {
            "coefficients": [1.0, -2.0],
            "intercepts": [0.1],
            "classlabels_ints": [3, 5],
            "outputs": 2,
            "post_transform": "LOGISTIC",
        },
    ),
}


@pytest.mark.parametrize("name", FEATURES)
def test_single_operators(name):
    operands, attributes = FEATURES[name]
    assert_like_onnxruntime("cpu", *one_node(f"ai.onnx.ml.{name.split()[0]}", *operands, **attributes))
