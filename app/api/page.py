"""The web page. It is open to everyone, since it holds no data: it asks the API like any other client."""

from fastapi import APIRouter
from fastapi.responses import FileResponse, HTMLResponse

from app import web
from app.api.prefix import Prefix
from workers.errors import NotFound

router = APIRouter(include_in_schema=False)

_POLICY = (
    "default-src 'none'",
    "base-uri 'self'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # The browser itself then refuses to read any string as markup.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # A browser must not mix cached modules with those of a newer release.
}
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_ASSETS = {path.relative_to(web.ROOT).as_posix(): path for path in web.ROOT.rglob("*") if path.suffix in _MEDIA_TYPES}


@router.api_route("/", methods=["GET", "HEAD"])
def get_page(prefix: Prefix) -> HTMLResponse:
    page = (web.ROOT / "index.html").read_text(encoding="utf-8")
    if prefix:  # The page's URLs are relative, so at `/kiln` with no last slash they would lead out of the prefix.
        page = page.replace("<head>", f'<head><base href="{prefix}/">', 1)
    return HTMLResponse(page, headers=_HEADERS)


@router.api_route("/web/{name:path}", methods=["GET", "HEAD"])
async def get_asset(name: str) -> FileResponse:
    if (path := _ASSETS.get(name)) is None:
        raise NotFound(f"The web page has no file {name!r}.")
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)
