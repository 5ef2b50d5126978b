"""`python -m jaxconv info | bench`."""

import argparse
import sys

from jaxconv import _info
from jaxconv._bench import run as bench


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxconv")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices and engines, and run a self-check")
    bench.add_arguments(commands.add_parser("bench", help="time layers against XLA and PyTorch"))
    arguments = parser.parse_args(argv)
    return _info.main() if arguments.command == "info" else bench.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
