import pytest

from support import tiny
from support.bundles import with_text

DROPS_THINKING = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content.split('</think>')[-1] | trim }}</s>"
    "{% endfor %}<s>assistant: {% if ponder or enable_thinking %}<think>{% endif %}"
)


@pytest.fixture(scope="session")
def thinker(endless_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker") / "bundle"
    ends = [tiny.END_TOKEN]
    return with_text(endless_bundle, folder, chat_template=DROPS_THINKING, stop_token_ids=ends)


@pytest.fixture
def scripted(thinker):
    from support.services.openai_server import serving  # It skips if the server is not installed.

    with serving(thinker) as running:
        yield running
