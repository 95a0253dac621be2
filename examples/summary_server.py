"""A web service of your own around a model: python examples/summary_server.py BUNDLE [PORT]

POST {"text": "..."} to /summary, and the summary streams back. Requests that overlap are batched,
and one whose client has gone is cancelled. Each user gets a cookie with a secret `cache_salt`, or
the model's cache would let one user find out what another has sent.
"""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Annotated

import uvicorn
from fastapi import Body, Cookie, FastAPI, HTTPException
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import StreamingResponse

from specc.runtime import Model, SpeccError, load


def create_app(model: Model) -> FastAPI:
    app = FastAPI()
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.post("/summary")
    async def summary(
        text: Annotated[str, Body(embed=True)], salt: Annotated[str, Cookie()] = ""
    ) -> StreamingResponse:
        salt = salt or secrets.token_hex()
        try:
            stream = model.stream_async(
                f"Summarise this text:\n\n{text}", max_tokens=96, cache_salt=salt
            )
        except SpeccError as error:
            raise HTTPException(400, str(error)) from error

        async def pieces() -> AsyncIterator[str]:
            with closing(stream):
                async for piece in stream:
                    yield piece

        response = StreamingResponse(pieces(), media_type="text/plain")
        response.set_cookie("salt", salt, httponly=True, samesite="strict")
        return response

    return app


def main(bundle: str, port: str = "8000") -> None:
    with load(bundle) as model:
        uvicorn.run(create_app(model), host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
