"""The `specc` program: runs a command, and turns every expected failure into one line."""

import io
import pkgutil
import signal
import sys
from typing import NoReturn

_INTERRUPTED = 130


def main(command: str = "specc.tools.cli.program:cli", program: str = "specc") -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up runs
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the terminal cannot show
    try:
        _run(command, program)
    except KeyboardInterrupt:
        _fail("interrupted", _INTERRUPTED)


def _run(command: str, program: str) -> None:
    # Imported here, so that Ctrl-C during start-up is caught too.
    import click

    from specc.runtime import SpeccError

    try:
        pkgutil.resolve_name(command).main(prog_name=program, standalone_mode=False)
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(f"{error.format_message()} See --help.", error.exit_code)
    except SpeccError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _fail("out of memory; close other programs, or use a smaller model")


def _fail(message: str, status: int = 1) -> NoReturn:
    print("specc:", *message.splitlines(), file=sys.stderr)
    sys.exit(status)
