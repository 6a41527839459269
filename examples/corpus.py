"""Embed a text corpus with Ray Data, on a local cluster of two workers.

The model is built once and travels to the workers as a pickle.

python examples/corpus.py CORPUS.txt EMBEDDINGS.npy
"""

import argparse
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, this keeps Ray on the loopback interface
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import numpy as np
import ray
from search import Embedder

WORKERS = 2


class Worker:
    def __init__(self, embedder):
        self.embedder = ray.get(embedder)

    def __call__(self, batch):
        return {"number": batch["number"], "embedding": self.embedder(batch["text"].tolist())}


def embed_corpus(embedder, texts, batch_size=32):
    """One vector for each text, in order. Ray must be running."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[Embedder.__module__])  # workers cannot import the examples
    rows = ray.data.from_items([{"number": number, "text": text} for number, text in enumerate(texts)])
    embedded = rows.map_batches(
        Worker,
        fn_constructor_args=[ray.put(embedder)],
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=WORKERS),
        num_cpus=1,
    )
    return np.stack([row["embedding"] for row in sorted(embedded.take_all(), key=lambda row: row["number"])])


@contextmanager
def local_cluster():
    """For several machines, drop this and the two settings above, and call `ray.init(address=...)`."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the cloud providers' metadata services where it runs, even if it reports nothing.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        with patch.dict(os.environ, HOME=home):
            cluster = ray.init("local", num_cpus=WORKERS, include_dashboard=False, object_store_memory=1 << 30)
        with cluster:
            yield


def lines_of(path):
    """Not `splitlines`, which also cuts at form feeds and the like, and would shift every later row."""
    with path.open(encoding="utf-8-sig") as file:
        return [line.removesuffix("\n") for line in file]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="one text on each line, in UTF-8")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    if not (texts := lines_of(arguments.corpus)):
        parser.error(f"{arguments.corpus} is empty")

    embedder = Embedder(device="cpu", threads=max(1, (os.cpu_count() or 1) // WORKERS))
    with local_cluster():
        vectors = embed_corpus(embedder, texts)
    np.save(arguments.output, vectors)
    print(f"wrote {len(vectors)} embeddings to {arguments.output}")


if __name__ == "__main__":
    main()
