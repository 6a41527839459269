"""Compiling PyTorch code, and comparing it with PyTorch's own results on the CPU."""

import copy

import pytest

torch = pytest.importorskip("torch")


def compiled(function, **options):
    return torch.compile(function, backend="fusewright", fullgraph=True, **options)


def moved(tree, place):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(place), tree)


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(moved(found, "cpu"), expected, rtol=tolerance, atol=tolerance / 5, equal_nan=True)


def assert_like_eager(place, function, *calls, **options):
    """Each call is a tuple of arguments or a dict of keywords."""
    ours = compiled(copy.deepcopy(function).to(place) if isinstance(function, torch.nn.Module) else function, **options)
    for call in calls:
        arguments, keywords = ((), call) if isinstance(call, dict) else (call, {})
        assert_close(ours(*moved(arguments, place), **moved(keywords, place)), function(*arguments, **keywords))
