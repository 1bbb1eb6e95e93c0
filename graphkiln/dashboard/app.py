"""The dashboard's routes. Every page is also JSON, under /api."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from flask import Flask, Response, request, url_for
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug.exceptions import HTTPException

from graphkiln.dashboard import documents
from graphkiln.dashboard.access import check_access
from graphkiln.dashboard.layout import arrange_grid
from graphkiln.dashboard.metrics import FarmCollector
from graphkiln.dashboard.rendering import render
from graphkiln.dashboard.speeds import plot_speeds
from graphkiln.farm.base import Farm
from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.tasks.reports.documents import Document
from graphkiln.tasks.schedules.cron import in_zone

_BATCHES_SHOWN, _MOST_BATCHES = 50, 5000
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def _latest_batches(farm: Farm) -> Document:
    limit = request.args.get("limit", _BATCHES_SHOWN, int)
    return documents.batches(farm, min(max(limit, 1), _MOST_BATCHES))


_PAGES: dict[str, tuple[str, Callable[..., Document]]] = {
    "batches": ("/batches", _latest_batches),
    "batch": ("/batches/<batch>", documents.batch),
    "job": ("/batches/<batch>/jobs/<int:index>", documents.job),
    "workers": ("/workers", documents.workers),
    "schedules": ("/schedules", documents.schedules),
    "schedule": ("/schedules/<name>", documents.schedule),
}
"""Each page's path and document, by the name of its template."""


def create_app(farm: Farm, token: str | None) -> Flask:
    app, ledger = Flask(__package__), documents.redis_ledger(farm)
    reporting = ledger.broker.reporting if ledger else nullcontext

    def page(template: str, **place: Any) -> Response:
        with reporting():
            return _respond(template, _PAGES[template][1](farm, **place))

    @app.get("/metrics")
    def metrics() -> Response:
        with reporting():
            return Response(generate_latest(FarmCollector(farm)), content_type=CONTENT_TYPE_LATEST)

    @app.get("/healthz")
    def health() -> Response:
        try:
            with reporting():
                farm.records.batches(1)
        except GraphKilnError:
            return Response("unreachable\n", 503, mimetype="text/plain")
        return Response("ok\n", mimetype="text/plain")

    @app.before_request
    def admit() -> None:
        if request.endpoint not in ("health", "static"):  # These say nothing about the farm.
            check_access(request, token)

    app.add_url_rule("/", "home", partial(page, "batches"))
    for name, (path, _) in _PAGES.items():
        app.add_url_rule(path, name, partial(page, name))
        app.add_url_rule(f"/api{path}", f"api_{name}", partial(page, name))
    app.after_request(_add_headers)
    app.register_error_handler(GraphKilnError, _explain)
    app.register_error_handler(HTTPException, _explain)
    return app


def _respond(template: str, document: Document, status: int = 200) -> Response:
    if request.path.startswith("/api/"):
        return Response(json.dumps(document), status, mimetype="application/json")
    helpers = {
        "request": request,
        "url_for": url_for,
        "arrange_grid": arrange_grid,
        "in_zone": in_zone,
        "plot_speeds": plot_speeds,
    }
    return Response(render(template, page=template, doc=document, **helpers), status)


def _explain(error: GraphKilnError | HTTPException) -> Response:
    if isinstance(error, GraphKilnError):
        status = 404 if isinstance(error, RequestError) else 503
        return _respond("error", {"error": {"message": error.message, "hint": error.hint}}, status)
    hint = "There is no such page." if error.code == 404 else error.description
    document = {"error": {"message": error.name, "hint": hint}}
    response = _respond("error", document, error.code or 500)
    response.headers.extend(h for h in error.get_headers() if h[0] != "Content-Type")
    return response


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
