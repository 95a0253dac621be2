"""The `specc` program: runs a command, and turns every expected failure into one line."""

import atexit
import gc
import io
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from typing import NoReturn

_INTERRUPTED = 130
_PIPE_ENCODING = "utf-8" if sys.platform == "win32" else None  # Windows defaults to a code page.


def main(command: str = "specc.tools.cli.program:cli", program: str = "specc") -> None:
    atexit.register(gc.freeze)  # A last garbage collection of torch's objects would take a second.
    interruption = _Interruption()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(number, interruption.handle)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write what the terminal cannot show.
        sys.stdout.reconfigure(encoding=_PIPE_ENCODING, errors="replace")
    try:
        _run(command, program)
    except KeyboardInterrupt:
        interruption.report()
        sys.exit(_INTERRUPTED)


class _Interruption:
    """The first signal unwinds the program, so that clean-up runs. Ctrl-C again ends it at once."""

    def __init__(self) -> None:
        self._begun = self._reported = False

    def handle(self, number: int, frame: object) -> None:
        if not self._begun:
            self._begun = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:  # A terminal that hangs up can send several signals.
            self.report()
            os._exit(_INTERRUPTED)

    def report(self) -> None:
        if not self._reported:
            self._reported = True
            with suppress(OSError):  # The terminal may have gone.
                os.write(2, b"specc: interrupted\n")


def _run(command: str, program: str) -> None:
    # These are imported here, so that Ctrl-C during start-up is caught too.
    import click

    from specc.runtime import SpeccError

    stdout = sys.stdout
    try:
        pkgutil.resolve_name(command).main(prog_name=program, standalone_mode=False)
    except click.Abort:
        raise KeyboardInterrupt from None
    except SystemExit:
        if sys.stdout is not stdout:  # On a broken pipe, click wraps stdout and exits.
            _fail("the reader of the output has closed the pipe")
        raise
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
    with suppress(OSError):  # stderr may be the same broken pipe.
        print("specc:", *message.splitlines(), file=sys.stderr)
    sys.exit(status)
