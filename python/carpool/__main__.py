"""Runs the `carpool` command that is installed inside this package."""

import os
import signal
import sys


def main() -> None:
    command = os.path.join(os.path.dirname(__file__), "bin", "carpool")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.environ.setdefault("CARPOOL_PYTHON", sys.executable)
    os.execv(command, ["carpool", *sys.argv[1:]])


if __name__ == "__main__":
    main()
