"""The web page at `/`, and the API reference at `/docs` and `/openapi.json`. None loads from another host."""

from functools import cache
from pathlib import Path

from fastapi import Request, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from deformserve.service.http.openapi import encode_openapi_document
from deformserve.service.settings import Settings

_STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
_HEADERS = {
    # Swagger UI needs inline styles. Inline scripts stay blocked, so a label or a file name cannot inject one.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline';"
    " base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    # Browsers revalidate every file, so they never mix the files of two versions.
    "Cache-Control": "no-cache",
}


class _Assets(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def build_page_routes(settings: Settings) -> list[BaseRoute]:
    assets = _Assets(directory=_STATIC_DIRECTORY, packages=[("fastapi_swagger", "resources")])
    encode_document = cache(lambda: encode_openapi_document(settings))

    async def get_index_page(request: Request) -> Response:
        return await assets.get_response("index.html", request.scope)

    async def get_docs_page(request: Request) -> Response:
        return await assets.get_response("docs.html", request.scope)

    async def get_openapi_document(_: Request) -> Response:
        return Response(encode_document(), media_type="application/json")

    return [
        Route("/openapi.json", get_openapi_document),
        Route("/", get_index_page),
        Route("/docs", get_docs_page),
        Mount("/assets", assets),
    ]
