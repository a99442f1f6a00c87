"""The `fastenc` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fastenc.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastenc", description="Fast drop-in speech encoders.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check the encoders on this machine against float64 and the original modules"
    verify = commands.add_parser("verify", help=summary, description=summary)
    verify.add_argument(
        "audio", nargs="*", type=Path, metavar="AUDIO", help="audio files (default: bundled speech)"
    )
    given = parser.parse_args(arguments)

    from fastenc.cli.verify import run

    try:
        return run(given.audio)
    except InputError as error:
        print(f"fastenc: {error}", file=sys.stderr)
        return 2
