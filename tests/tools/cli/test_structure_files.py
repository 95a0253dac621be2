"""The files that `specc generate` takes a schema or tools from."""

import pytest
from click.testing import CliRunner

from specc.runtime import SpeccError
from specc.tools.cli.program import cli


@pytest.mark.parametrize("flag", ["--json-schema", "--tools"])
@pytest.mark.parametrize(
    ("text", "cause"), [('{\n"a": }', "not valid JSON .*line 2"), ("", "not valid"), ("3", "must")]
)
def test_a_bad_file_is_named_before_the_model_is_opened(tmp_path, flag, text, cause):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(SpeccError, match=rf"mine\.json: .*{cause}"):
        CliRunner().invoke(cli, ["generate", "absent", flag, str(path)], catch_exceptions=False)
