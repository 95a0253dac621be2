import subprocess
import sys
from pathlib import Path

import pytest

SKIPPING = {
    "module": "pytest.importorskip('absent_package')",
    "test": "def test(): pytest.skip('needs a program')",
    "marker": "@pytest.mark.skipif(True, reason='needs a program')\ndef test(): pass",
    "optional": "def test(): pytest.skip('optional: needs a GPU')",
}


@pytest.mark.parametrize("kind", SKIPPING)
def test_make_test_allows_only_optional_skips(kind, tmp_path):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{SKIPPING[kind]}\n")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "support.plugins.skips",
        "--no-skips",
        "-c",
        "/dev/null",
    ]
    done = subprocess.run(
        [*command, "--rootdir", tmp_path, tmp_path], cwd=Path(__file__).parent, capture_output=True
    )
    assert (done.returncode == 0) == (kind == "optional")
    assert (b".ci/run installs it" in done.stdout) == (kind != "optional")
