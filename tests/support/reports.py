"""Reads what a command prints."""

import re

from click.testing import CliRunner


def printed(command, *arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def cells(table):
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()]
