"""The body with which the chat page asks for an answer's Markdown to be parsed."""

from pydantic import Field

from specc.runtime.client import RuntimeClient
from specc.runtime.limits import MAX_MARKDOWN_CHARACTERS
from specc.runtime.values import Json
from specc.tools.serving.dialect.bodies import Body
from specc.tools.serving.page.markdown import blocks_of

MARKDOWN_ROUTE = "/page/markdown"


class MarkdownBody(Body):
    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)

    def answer(self, runtime: RuntimeClient) -> Json:
        return {"blocks": blocks_of(self.text)}
