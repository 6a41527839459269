"""Having kernels take schedules of one kind, whatever the estimates say."""

import random

from fusewright.compiler.tuner import Tuner


def take_turns(monkeypatch, tmp_path, kind, count):
    """In each turn, every kernel that can gets another schedule of one kind."""
    for seed in range(count):
        taken = []

        def choose(_, problems, seed=seed, taken=taken):
            for problem in problems:
                own = [s for s in problem.schedules if f"_{kind}" in f"_{s.name}"]
                taken.append(random.Random(seed).choice(own or problem.schedules))
            return taken

        monkeypatch.setattr(Tuner, "__call__", choose)
        monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / str(seed)))
        yield seed
        assert any(kind in schedule.name for schedule in taken)
