"""The status page, its JSON, the metrics and the probes."""

from functools import partial
from urllib.parse import urlsplit

from flask import Flask, Response, abort, jsonify, render_template, request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from werkzeug.exceptions import HTTPException

from router_admin.access import FindReader, guard, may_see_payloads
from router_admin.metrics import expose
from router_admin.source import NotFound, NotNow, Source

_PAGES = "overview", "group", "jobs", "job", "batch", "schedules"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def create_app(source: Source, find_reader: FindReader | None, *, loopback: bool = True) -> Flask:
    app = Flask(__package__)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.before_request(partial(guard, find_reader, loopback))
    for name in _PAGES:
        path = "/" if name == "overview" else f"/{name}"
        app.add_url_rule(path, path, partial(render_template, f"{name}.html", page=name))
    for name in app.jinja_env.list_templates():
        app.jinja_env.get_template(name)  # compile it now, and not while routing

    @app.get("/api/status")
    def status() -> Response:
        filters = {name: request.args.get(name, "") for name in ("filter", "queue_filter")}
        numbers = _numbers("page", "queue_page", "rows", "unused", "by_name")
        host_name = urlsplit(request.host_url).hostname or ""
        return jsonify(source.snapshot(host_name, **filters, **numbers))

    @app.get("/api/group")
    def one_group() -> Response:
        return jsonify(source.group(*_texts("pattern", "name")))

    @app.get("/api/partitions")
    def partitions() -> Response:
        return jsonify(source.partitions(*_texts("pattern", "name", "place")))

    @app.get("/api/deaths")
    def deaths() -> Response:
        return jsonify(source.deaths(*_texts("pattern", "name", "place")))

    @app.get("/api/jobs")
    def jobs() -> Response:
        names = "queue", "partition", "cause", "waits"
        filters = dict(zip(names, _texts(*names), strict=True))
        return jsonify(source.jobs(*_texts("pattern", "name", "state", "place"), **filters))

    @app.get("/api/search")
    def search() -> Response:
        return jsonify(source.search(*_texts("q")))

    @app.get("/api/job")
    def one_job() -> Response:
        found = source.job(*_texts("id"))
        for job in found["jobs"]:
            if not may_see_payloads(job["pattern"], job["group"]):
                job["failures"] = [it | {"traceback": False} for it in job.get("failures", ())]
        return jsonify(found)

    @app.get("/api/batch")
    def batch() -> Response:
        return jsonify(source.batch(*_texts("name")))

    @app.get("/api/batch-jobs")
    def batch_jobs() -> Response:
        return jsonify(source.batch_jobs(*_texts("name", "place")))

    @app.get("/api/schedules")
    def all_schedules() -> Response:
        return jsonify(source.schedules(request.args.get("q", ""), **_numbers("page", "rows")))

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(expose(source), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    def healthz() -> Response:
        return Response("ok\n", mimetype="text/plain")

    @app.get("/readyz")
    def readyz() -> Response:
        if why := source.unready():
            abort(503, why)
        return Response("ready\n", mimetype="text/plain")

    @app.errorhandler(HTTPException)
    def explain(error: HTTPException) -> Response:
        headers = [header for header in error.get_headers() if header[0] != "Content-Type"]
        return Response(f"{error.description}\n", error.code, headers, mimetype="text/plain")

    @app.errorhandler(ValueError)
    @app.errorhandler(NotFound)
    @app.errorhandler(NotNow)
    def decline(error: Exception) -> Response:
        code = {NotFound: 404, NotNow: 503}.get(type(error), 400)
        return Response(f"{error}\n", code, mimetype="text/plain")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    return app


def _texts(*names: str) -> list[str]:
    return [request.args.get(name, "") for name in names]


def _numbers(*names: str) -> dict[str, int]:
    given = {name: request.args[name] for name in names if name in request.args}
    for name, text in given.items():
        if not (text.isdecimal() and len(text) <= 18):
            abort(400, f"{name} must be a whole number of up to 18 digits")
    return {name: int(text) for name, text in given.items()}
