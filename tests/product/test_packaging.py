"""Installing it outside the checkout, and the Docker files without an engine."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from urllib.request import Request, urlopen

import pytest
import yaml

from router.units import parse_size
from soak.memory import documented_sum
from tests.support.processes import BIN, ROOT, environment, free_port, one_line, python, tool

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]


def instructions(name):
    return re.findall(rf"^{name} +(.*)$", DOCKERFILE, re.MULTILINE)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def context(tmp_path):
    """The files that the Dockerfile copies, which .dockerignore must let through."""
    folder = tmp_path / "src"
    folder.mkdir()
    copies = [line.split()[:-1] for line in instructions("COPY") if "--from" not in line]
    for name in itertools.chain(*copies):
        assert f"!{name}" in (ROOT / ".dockerignore").read_text().split()
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def test_the_compose_file_passes_both_checkers_and_needs_a_token(tmp_path, spawn):
    run("check-jsonschema", "--builtin-schema", "vendor.compose-spec", "compose.yaml", cwd=ROOT)
    for name in ("compose.yaml", "Makefile"):
        shutil.copy(ROOT / name, tmp_path)
    config = [tool("docker-compose"), "--profile", "load", "config"]
    code, _, errors = spawn(config, cwd=tmp_path).finish()
    assert (code, "make .env" in errors) == (1, True)
    run(tool("make"), ".env", cwd=tmp_path)
    assert (tmp_path / ".env").stat().st_mode & 0o777 == 0o600
    settings = yaml.safe_load(spawn(config, cwd=tmp_path).finish()[1])["services"]["router"]
    assert re.fullmatch("[0-9a-f]{64}", settings["environment"]["ROUTER_TOKEN"])


def test_the_containers_limits_fit_its_settings():
    service = SERVICES["router"]
    slots = int(service["environment"]["ROUTER_SLOTS"])
    process = documented_sum(slots, parse_size(service["environment"]["ROUTER_QUEUE_MEMORY"]))
    assert parse_size(service["mem_limit"]) > process + slots * 768 * 1024
    assert service["ulimits"]["nofile"] >= slots + 160
    (volume,) = (volume.partition(":")[2] for volume in service["volumes"])
    owner, group = instructions("USER")[0].split(":")
    assert f"ROUTER_STORE={volume}" in instructions("ENV")
    assert f"install -d -o {owner} -g {group} -m 700 {volume}" in instructions("RUN")
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])


@pytest.mark.timeout(170)
@pytest.mark.soak
def test_the_dockerfiles_own_commands_work(context, tmp_path, spawn):
    port, admin = free_port(), free_port()

    def here(text):
        moves = {
            "/opt/slot-router": tmp_path / "opt",
            "/var/lib/slot-router": tmp_path / "volume",
            "-o 10001 -g 10001": f"-o {os.getuid()} -g {os.getgid()}",
            "$PATH": environment()["PATH"],
            SERVICES["router"]["environment"]["ROUTER_TOKEN"]: "t",
            "0.0.0.0": "127.0.0.1",
            "router:9003": f"127.0.0.1:{port}",
            ":9003": f":{port}",
            ":9004": f":{admin}",
        }
        return re.sub("|".join(map(re.escape, moves)), lambda match: str(moves[match[0]]), text)

    def start(service, command):
        env = (
            dict(line.split("=", 1) for line in instructions("ENV"))
            | SERVICES[service]["environment"]
        )
        return spawn(command, env={name: here(value) for name, value in env.items()}, cwd="/")

    for line in instructions("RUN"):
        run(*shlex.split(here(line)), cwd=context)
    shutil.rmtree(context)
    probe = json.loads(here(instructions("HEALTHCHECK")[0].partition("CMD")[2]))
    assert start("router", probe).finish()[0] == 1

    server = start("router", json.loads(instructions("ENTRYPOINT")[0]))
    assert server.line() == str(port)
    assert start("router", probe).finish()[0] == 0
    for path in ("", "static/page.js", "static/status.css"):
        url = f"http://127.0.0.1:{admin}/{path}"
        assert urlopen(Request(url, headers={"Authorization": "Bearer t"})).read()
    load = SERVICES["load"]
    assert start("load", [*load["entrypoint"], *load["command"], "--count", 5_000]).finish()[0] == 0
    server.terminate()
    assert server.finish()[0] == 0

    server = start("router", [*json.loads(instructions("ENTRYPOINT")[0]), "--no-admin"])
    assert server.line() == str(port)
    assert start("router", probe).finish()[0] == 0


def test_the_image_alone_refuses_to_run_without_a_token(spawn):
    env = dict(line.split("=", 1) for line in instructions("ENV") if line.startswith("ROUTER_"))
    assert "set a token" in one_line(spawn(["slot-router"], env=env).finish(), 2)


@pytest.mark.timeout(170)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(context, tmp_path, spawn, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=context)
        (package,) = context.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=t -c user.email=t@example.com commit -m t"):
            run(tool("git"), *command.split(), cwd=context)
        package = f"git+file://{context}"
    target = tmp_path / "installed"
    run(BIN / "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, package)
    assert (target / "router/py.typed").exists()

    options, admin = {"env": {"PYTHONPATH": str(target)}, "cwd": "/"}, free_port()
    port = spawn([target / "bin/slot-router", "--ephemeral", "--admin", admin], **options).line()
    assert spawn([target / "bin/routerctl", "ping", "--server", port], **options).finish()[0] == 0
    assert b"Slot Router" in urlopen(f"http://127.0.0.1:{admin}/").read()
    assert urlopen(f"http://127.0.0.1:{admin}/static/page.js").read()


EVERY_DEPENDENCY = """
    import subprocess, sys, urllib.request, router
    with router.start_server_random_port(router.ServerConfig(admin=":0")) as server:
        for path in ("", "api/status", "metrics"):
            assert urllib.request.urlopen(f"http://{server.admin_addr}/{path}").read()
        for words in (["stats"], ["load", "--count", "100"]):
            ctl = [sys.prefix + "/bin/routerctl", "--server", server.addr]
            subprocess.run(ctl + words, check=True)
    subprocess.run([sys.prefix + "/bin/slot-router", "--help"], check=True)
"""


@pytest.mark.timeout(170)
@pytest.mark.soak
def test_it_works_with_the_lowest_versions_that_it_allows(context, tmp_path):
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest, inside = [need.replace(">=", "==") for need in allowed], tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(BIN / "pip", "--python", inside, "install", "--no-compile", context, *lowest)
    run(inside, *python(EVERY_DEPENDENCY)[1:], cwd=tmp_path)


def test_a_users_own_admin_module_is_left_alone(tmp_path, spawn):
    (tmp_path / "admin.py").write_text("OWNER = 'the user'")
    source = """
        import admin, urllib.request, router
        with router.start_server_random_port(router.ServerConfig(admin=":0")) as server:
            print(admin.OWNER, urllib.request.urlopen(f"http://{server.admin_addr}/").status)
    """
    assert spawn(python(source), cwd=tmp_path).finish() == (0, b"the user 200\n", "")
