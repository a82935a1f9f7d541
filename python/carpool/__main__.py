"""Runs the `carpool` command that is installed inside this package."""

import os
import signal
import sys


def main() -> None:
    command = os.path.join(os.path.dirname(__file__), "bin", "carpool")
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if sys.argv[1:2] == ["bench"]:
        os.environ.setdefault("CARPOOL_PYTHON", sys.executable)
    os.execv(command, ["carpool", *sys.argv[1:]])


if __name__ == "__main__":
    main()
