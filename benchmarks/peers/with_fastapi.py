"""A server with no model, which measures FastAPI's minimum cost to read an image and send a response."""

import os

import uvicorn
from fastapi import FastAPI, Request, Response

app = FastAPI()


@app.post("/detect")
async def detect(request: Request) -> Response:
    return Response(b'{"bytes": %d}' % len(await request.body()), media_type="application/json")


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PEER_PORT"]), log_level="error", access_log=False)
