"""Becomes the `shoal` program of the wheel. It is outside the package, so that it need not import NumPy."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "shoal" / "bin" / "shoal", sys.argv)
