"""Checks Carpool on an NVIDIA GPU. Every step runs, whatever the others do, and one report has it
all. With --pack alone, it makes build/gpu-check for a machine that has no network."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CARPOOL = [sys.executable, "-m", "carpool"]
LAST_LINES = 400
LINES_SHOWN = 16
TIME_TO_EXPLAIN = 5
SUITES = (
    "torch_groups torch_traps conformance elastic card_transfers preempt_cuda vllm_memory keeper"
)
WITH_PYTORCH = "turns", "latency", "programs"  # in a rehearsal, these get the runtime's stand-in
# These tests measure or fill what is free on the card.
ALONE = "gets_its_memory_back or from_outsiders or never_on_the_card_twice"

MACHINE = """
import os, platform, shutil, subprocess, sys, torch
print(platform.platform(), "Python", platform.python_version(), "PyTorch", torch.__version__)
if shutil.which("nvidia-smi"):
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"])
if "CARPOOL_DOUBLE_FOLDER" not in os.environ and not torch.cuda.is_available():
    sys.exit("PyTorch finds no GPU")
"""

# With no process on it, a GPU is set up afresh for each that starts, which takes seconds.
HOLD_THE_DRIVER = """
import ctypes, sys
ctypes.CDLL("libcuda.so.1").cuInit(0)
sys.stdin.read()
"""

# There is no network, so the weights are random. Their size and the work on them are real.
MODELS = """
import sys, transformers
transformers.logging.disable_progress_bar()
for layers in 6, 12:
    config = transformers.GPT2Config(n_layer=layers)
    transformers.GPT2LMHeadModel(config).save_pretrained(f"{sys.argv[1]}/{layers}")
print("two GPT-2 models with random weights")
"""


def plan(folder, rehearse, bundle):
    """Each step's seconds and commands. The seconds add up to less than nine minutes, and what a
    step does not use goes to the next."""

    def script(name, *arguments):
        return [sys.executable, ROOT / "tests/gpu" / f"{name}.py", *arguments]

    drivers = ["--doubles", bundle / "doubles"] if rehearse else ["--real"]
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    pytest += ["-q", "-ra", "--tb=short", "--timeout=90", "--durations=5", "--kind=cuda", *drivers]
    pytest += [next(ROOT.glob(f"tests/python/*/test_{name}.py")) for name in SUITES.split()]
    side_by_side = ["-p", "xdist.plugin", "-n", str(os.cpu_count() // 2), "--dist=worksteal"]
    bench = [*CARPOOL, "bench", *["--quick"] * rehearse]
    models = ["--model", folder / "6", "--model", folder / "12"]
    return {
        "machine": (20, [[sys.executable, "-c", MACHINE], [*CARPOOL, "devices"]]),
        "questions": (30, [script("questions")]),
        "bench": (40, [[*bench, "alloc", "elastic", "sleep", "load", "--device", "cuda:0"]]),
        "transfers": (25, [script("transfers")]),
        "turns": (60, [script("turns")]),
        "latency": (50, [script("latency")]),
        "kernels": (40, [] if rehearse else [script("communicating", bundle)]),
        "programs": (70, [script("programs")]),
        "tests": (
            150,
            [
                [*pytest, *side_by_side, "-k", f"cuda and not ucx and not ({ALONE})"],
                [*pytest, "-k", ALONE],
            ],
        ),
        "switch": (
            45,
            [
                [sys.executable, "-c", MODELS, folder],
                [*CARPOOL, "bench", "switch", *models, "--device", "host" if rehearse else "cuda"],
            ],
        ),
    }


def run(command, deadline, log, environment):
    """Gives the verdict. Whatever the command started ends with it. One that is out of time is
    interrupted first, so that it says where it was and what had failed."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
    options = {"cwd": ROOT, "env": os.environ | environment, "start_new_session": True}
    with subprocess.Popen(command, **options, **streams) as process:
        try:
            return "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIME_TO_EXPLAIN)
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_step(commands, deadline, environment):
    """With a daemon of its own, so that it starts from an empty card."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "a+") as log:
        os.environ["CARPOOL_SOCKET"] = f"{folder}/socket"
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        with subprocess.Popen([*CARPOOL, "daemon"], **options) as daemon:
            try:
                if "serving" not in (line := daemon.stderr.readline()):
                    print(line, file=log, flush=True)
                verdicts = [run(command, deadline, log, environment) for command in commands]
            finally:
                os.killpg(daemon.pid, signal.SIGKILL)  # with its keeper
        log.seek(0)
        lines = log.buffer.read().decode(errors="replace").strip().splitlines()
    if len(lines) > 2 * LAST_LINES:
        lines[LAST_LINES:-LAST_LINES] = ["[...]"]
    verdict = next((each for each in verdicts if each != "passed"), "passed")
    return verdict if commands else "skipped", "\n".join(lines)


def write_report(path, title, results):
    rows = [f"| {name} | {verdict} | {took:.0f} |" for name, verdict, took, _ in results]
    parts = [f"## {name}\n\n```\n{output}\n```\n" for name, _, _, output in results]
    table = ["| Step | Result | Seconds |", "|---|---|--:|", *rows]
    path.write_text("\n".join([f"# {title}", "", *table, "", *parts]))


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    names = list(plan(Path(), False, Path()))
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"{', '.join(names)} (default: all)"
    )
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    parser.add_argument("--rehearse", action="store_true", help="on a double of the driver")
    parser.add_argument("--bundle", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.steps) - set(names):
        parser.error(f"there is no step {unknown.pop()!r}")
    source = options.bundle / "source"
    title = f"Carpool {source.read_text().strip() if source.exists() else ''} on "
    title += "a double of the CUDA driver: a rehearsal" if options.rehearse else "an NVIDIA GPU"
    options.report.parent.mkdir(parents=True, exist_ok=True)
    results, deadline = [], time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder, doubles = Path(name), options.bundle / "doubles"
        os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONUNBUFFERED="1")
        os.environ.update(USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1")
        paths = [ROOT / "tests/python/helpers", ROOT / "tests/gpu", os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        if options.rehearse:
            os.environ["CARPOOL_DOUBLE_FOLDER"] = name
            os.environ["LD_LIBRARY_PATH"] = (
                f"{doubles}:{os.environ.get('LD_LIBRARY_PATH', doubles)}"
            )
        stand_in = {"LD_PRELOAD": f"{doubles}/runtime/libcudart.so.13"}
        stand_in["CARPOOL_DOUBLE_ORDINALS"] = "1"
        holder = subprocess.Popen([sys.executable, "-c", HOLD_THE_DRIVER], stdin=subprocess.PIPE)
        for step, (seconds, commands) in plan(folder, options.rehearse, options.bundle).items():
            deadline, began = deadline + seconds, time.monotonic()
            if step in (options.steps or names):
                more = stand_in if options.rehearse and step in WITH_PYTORCH else {}
                verdict, output = run_step(commands, deadline, more)
                results.append((step, verdict, time.monotonic() - began, output))
                write_report(options.report, title, results)
                print(f"{step}: {verdict}", flush=True)
        holder.communicate()
    for step, verdict, _, output in results:
        shown = output.splitlines()[-LINES_SHOWN:]
        print("", f"== {step}: {verdict}", *(line[:160] for line in shown), sep="\n")
    print(f"\nThe whole report is {options.report}")
    good = ("passed", "skipped") if options.rehearse else ("passed",)
    return any(verdict not in good for _, verdict, _, _ in results)


if __name__ == "__main__":
    sys.exit(main())
