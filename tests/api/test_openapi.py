"""Schemathesis makes requests from the API's own document, and checks each answer against it."""

from tests.support.processes import BIN

CHECKS = "not_a_server_error status_code_conformance content_type_conformance"
CHECKS += " response_schema_conformance response_headers_conformance unsupported_method"
# Half of the time these are used, so that the requests get as far as real groups and jobs.
CONFIG = """
[dictionaries]
queues = {{ values = ["q"] }}
groups = {{ values = ["g"] }}
ids = {{ values = {ids} }}
leases = {{ values = {leases} }}
waits = {{ values = [0, "10ms"] }}

[parameters]
"path.queue" = {{ dictionary = "queues", probability = 0.5 }}
"query.pattern" = {{ dictionary = "queues", probability = 0.5 }}
"query.group" = {{ dictionary = "groups", probability = 0.5 }}
"path.id" = {{ dictionary = "ids", probability = 0.5 }}
"path.lease" = {{ dictionary = "leases", probability = 0.5 }}
"query.wait" = {{ dictionary = "waits" }}
"body.pattern" = {{ dictionary = "queues", probability = 0.5 }}
"body.group" = {{ dictionary = "groups", probability = 0.5 }}
"body.wait" = {{ dictionary = "waits" }}
"""


def schemas_in(value):
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value:
        yield from schemas_in(each) if isinstance(each, dict | list) else ()


def test_a_generated_client_can_send_every_parameter_and_loses_no_digit(web):
    document = web("GET", "openapi.json").body
    types = {
        (each["name"], each["schema"]["type"])
        for each in schemas_in(document)
        if each.get("in") == "query"
    }
    assert {("wait", "number"), ("timeout", "number"), ("delay", "string")} <= types
    for schema in schemas_in(document):
        if "number" in schema.get("type", ()):
            assert schema["format"] == "double"
        if "integer" in schema.get("type", ()):
            assert schema["maximum"] < 2 ** (int(schema["format"].removeprefix("int")) - 1)
    id = web.post("queues/q", b"", delay="1e+06").body["id"]  # as Go writes its numbers
    assert web("GET", f"jobs/{id}", wait="1e-05").body["state"] == "delayed"


def test_every_answer_is_one_that_the_document_allows(server, web, spawn, tmp_path):
    web.post("batches/q", [*["text"] * 40, *[{"payload_base64": "/w==", "priority": 1}] * 9])
    jobs = web.take(count=20)
    known = {f"{name}s": [job[name] for job in jobs] for name in ("id", "lease")}
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(**known))
    command = [BIN / "schemathesis", "run", f"http://{server.http_addr}/v1/openapi.json"]
    command += ["--checks", CHECKS.replace(" ", ","), "--phases", "fuzzing", "--seed", 1]
    command += ["--max-examples", 15, "--generation-database", "none"]
    code, output, errors = spawn(command, cwd=tmp_path).finish(patience=85)
    assert code == 0, output.decode() + errors
    assert web.counts()["in_flight"] != 20, "no request reached a job"
