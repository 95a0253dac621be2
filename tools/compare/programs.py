"""Finds and runs a peer's own programs."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from specc.runtime import SpeccError


class MissingPeerError(Exception):
    """A peer is not installed. The message says how to get it."""


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        raise MissingPeerError(f"pip install {package}") from None


def run_tool(command: Sequence[object], **variables: str) -> str:
    """Runs the command, and returns all that it printed."""
    words = list(map(str, command))
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=os.environ | variables
    )
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise SpeccError(f"`{shlex.join(words)}` failed: {last_line(output)}")
    return output


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]
