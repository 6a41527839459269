"""Float32 matrix products on OpenCL beside CLBlast, which must be installed (on Debian: libclblast1).

python benchmarks/clblast.py [--device opencl:N] [--tune]

Both matrices are run-time arrays on the device, the result goes to one that is given, and each call is waited for.
CLBlast runs with the parameters that it ships, and is given its temporary buffer.
"""

import argparse
import ctypes
import statistics
import time

import numpy as np
import pyopencl as cl
import pyopencl.array

import fusewright as fw
from fusewright.devices import open_device

SIZES = [  # M, K, N
    (144, 384, 64),
    (256, 256, 256),
    (49, 2048, 512),
    (3136, 576, 64),
    (333, 777, 555),
    (197, 768, 2304),
    (1024, 1024, 1024),
    (1500, 1000, 2500),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
]
ROW_MAJOR, NOT_TRANSPOSED = 101, 111
ROUNDS, ROUND_SECONDS = 5, 0.01


def clblast(queue, a, b, y):
    library, size, pointer = ctypes.CDLL("libclblast.so.1"), ctypes.c_size_t, ctypes.c_void_p
    (m, k), n, handle, needed = a.shape, b.shape[1], ctypes.pointer(pointer(queue.int_ptr)), size()
    problem = ROW_MAJOR, NOT_TRANSPOSED, NOT_TRANSPOSED, *map(size, (m, n, k))
    library.CLBlastSGemmTempBufferSize(*problem, *map(size, (0, k, 0, n, 0, n)), handle, ctypes.byref(needed))
    temporary = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(1, needed.value))
    left, right, result = ((pointer(x.data.int_ptr), size(0), size(x.shape[1])) for x in (a, b, y))
    arguments = *problem, ctypes.c_float(1), *left, *right, ctypes.c_float(0), *result, handle, None

    def run():
        if status := library.CLBlastSgemmWithTempBuffer(*arguments, pointer(temporary.int_ptr)):
            raise RuntimeError(f"CLBlast failed with status {status}")

    return run


def generated(a, b, y, **options):
    sketch, inputs, out = fw.Sketch(), {"a": a, "b": b}, {"y": y}
    sketch.output("y", sketch.input("a", a.shape) @ sketch.input("b", b.shape))
    model = sketch.compile(**options)
    return lambda: model.run(inputs, out=out)


def latencies(run, queue):
    ticks = [time.perf_counter()]
    while len(ticks) < 4 or ticks[-1] < ticks[0] + ROUND_SECONDS:
        run()
        queue.finish()
        ticks.append(time.perf_counter())
    return np.diff(ticks).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--tune", action="store_true")
    options = vars(parser.parse_args())
    device, random, ratios = open_device(options["device"]), np.random.default_rng(0), []
    queue = device.queue
    print(f"{device.description}\n{'M x K x N':>20}{'CLBlast, us':>13}{'Fusewright':>12}{'GFLOP/s':>10}{'ratio':>8}")
    for m, k, n in SIZES:
        host = [random.standard_normal(shape, np.float32) for shape in ((m, k), (k, n))]
        rows = [0, *random.integers(m, size=14), m - 1]
        expected = host[0][rows].astype(np.float64) @ host[1]
        a, b, y = (pyopencl.array.to_device(queue, x) for x in (*host, np.zeros((m, n), np.float32)))
        times = {clblast(queue, a, b, y): [], generated(a, b, y, **options): []}
        for run in times:
            y.set(np.ones((m, n), np.float32))
            run()
            np.testing.assert_allclose(y.get()[rows], expected, atol=1e-6 * k)
        for run in [*times] * ROUNDS:
            times[run] += latencies(run, queue)
        theirs, ours = (statistics.median(seconds) * 1e6 for seconds in times.values())
        ratios.append(theirs / ours)
        print(f"{f'{m} x {k} x {n}':>20}{theirs:13.1f}{ours:12.1f}{2e-3 * m * k * n / ours:10.0f}{ratios[-1]:8.2f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
