"""A web service of your own around a model: python examples/summary_server.py BUNDLE [PORT]

POST {"text": "..."} to /summary, and the summary streams back. Requests that overlap are batched,
and one whose client has gone is cancelled.
"""

import sys
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from specc.runtime import Model, SpeccError, load


def create_app(model: Model) -> FastAPI:
    app = FastAPI()

    @app.post("/summary")
    async def summary(text: Annotated[str, Body(embed=True)]) -> StreamingResponse:
        try:
            stream = model.stream_async(f"Summarise this text:\n\n{text}", max_tokens=96)
        except SpeccError as error:
            raise HTTPException(400, str(error)) from error

        async def pieces() -> AsyncIterator[str]:
            with closing(stream):
                async for piece in stream:
                    yield piece

        return StreamingResponse(pieces(), media_type="text/plain")

    return app


def main(bundle: str, port: str = "8000") -> None:
    with load(bundle) as model:
        uvicorn.run(create_app(model), host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
