"""A PyOpenCL program that knows nothing of Carpool. As `server`, it answers a request every 20 ms
and prints how long each took. As `batch`, it runs long kernels until its input ends."""

import select
import sys
import time

import numpy as np
import pyopencl as cl

SOURCE = """
kernel void work(global uint *values, uint rounds) {
    uint x = values[get_global_id(0)];
    for (uint n = rounds + (x & 1); n; n--)
        x = x * 1664525u + 1013904223u;
    values[get_global_id(0)] = x;
}"""
PERIOD, GROUP = 0.02, 64


class Work:
    def __init__(self, groups_of_a_unit: int) -> None:
        device = cl.get_platforms()[0].get_devices()[0]
        self.queue = cl.CommandQueue(cl.Context([device]))
        self.kernel = cl.Program(self.queue.context, SOURCE).build().work
        self.values = np.arange(groups_of_a_unit * device.max_compute_units * GROUP, dtype="u4")
        flags = cl.mem_flags.COPY_HOST_PTR
        self.buffer = cl.Buffer(self.queue.context, flags, hostbuf=self.values)
        self.launches = 0

    def run(self) -> float:
        began = time.perf_counter()
        self.kernel(self.queue, self.values.shape, (GROUP,), self.buffer, np.uint32(400)).wait()
        self.launches += 1
        return time.perf_counter() - began

    def check(self) -> None:
        """Works out some of the values again."""
        result, x = np.empty_like(self.values), self.values[::4099].copy()
        cl.enqueue_copy(self.queue, result, self.buffer)
        for _ in range(self.launches):
            odd = x & 1 == 1
            for number in range(401):
                np.putmask(x, odd | (number < 400), x * np.uint32(1664525) + np.uint32(1013904223))
        if not np.array_equal(x, result[::4099]):
            sys.exit("the results are wrong")


def serve(requests: int) -> None:
    work = Work(64)
    work.run()
    for _ in range(requests):
        time.sleep(PERIOD - time.monotonic() % PERIOD)
        print(work.run())
    work.check()


def batch() -> None:
    work = Work(8192)
    work.run()
    print("running", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        work.run()
    work.check()


if __name__ == "__main__":
    serve(int(sys.argv[2])) if sys.argv[1] == "server" else batch()
