"""The earlier releases, taken from git."""

import compileall
import subprocess
import sys

from tests.support.processes import ROOT, needs, tool

RELEASES = {1: "6071aa8", 2: "1cfeb15"}  # by the format of their stores


def unpack(folder, format):
    """Put its package `router` there. Python imports that in place of today's if it runs there."""
    command = [tool("git"), "archive", RELEASES[format], "router"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    needs(not archive.returncode, f"this copy has no commit {RELEASES[format]}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)  # or many processes would, all at once
    return folder


def server(*options):
    """Its `slot-router`, to be run in that folder."""
    return [sys.executable, "-m", "router", "--no-admin", *options]
