import pytest


@pytest.fixture
def ctl(spawn, server):
    """Start `routerctl` against the test's server."""

    def start(*arguments, **options):
        return spawn(["routerctl", *arguments], env={"ROUTER_SERVER": server.addr}, **options)

    return start


@pytest.fixture
def ready(ctl):
    """Start a command that receives, and wait until it says that it does."""

    def start(*arguments, **options):
        process = ctl(*arguments, **options)
        process.greeting = process.notice()
        assert process.greeting.startswith(("listening as", "subscribed to")), process.greeting
        return process

    return start
