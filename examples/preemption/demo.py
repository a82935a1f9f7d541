"""A server's latency on an OpenCL device: alone, beside a batch job, and with `carpool run`."""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PROGRAM = [sys.executable, str(Path(__file__).with_name("program.py"))]
RUN = [sys.executable, "-m", "carpool", "run"]


def serve(prefix: Sequence[str], requests: int) -> list[float]:
    output = subprocess.check_output([*prefix, *PROGRAM, "server", str(requests)])
    return [float(line) * 1e3 for line in output.split()]


def serve_beside(ahead: Sequence[str], behind: Sequence[str], requests: int) -> list[float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*behind, *PROGRAM, "batch"], **pipes) as batch:
        batch.stdout.readline()
        times = serve(ahead, requests)
    if batch.returncode:
        raise subprocess.CalledProcessError(batch.returncode, batch.args)
    return times


def show(what: str, times: list[float]) -> None:
    worst = statistics.quantiles(times, n=20)[-1]
    print(f"  {what:<48}{statistics.median(times):8.1f}{worst:8.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200, help="in each case (default: 200)")
    requests = max(parser.parse_args().requests, 2)
    os.environ.setdefault("POCL_AFFINITY", "1")
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # a cached binary could not be cut
    print(f"\n{'An unmodified OpenCL server, in ms':<50}{'median':>8}{'P95':>8}")
    show("Alone", serve([], requests))
    show("Beside a batch job", serve_beside([], [], requests))
    high, low = [*RUN, "--priority", "high"], [*RUN, "--priority", "low", "--preempt", "guard"]
    show("The same, with 'carpool run' in front of each", serve_beside(high, low, requests))
    print("Both programs checked their results. On PoCL, the device is the processor.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError as error:
        sys.exit(f"demo: {error}")
