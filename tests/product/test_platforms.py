"""Other systems, simulated by taking away what they lack."""

from tests.support.processes import python

WITHOUT = """
    import importlib, sys
    def without(**lacks):
        for module, names in lacks.items():
            contents = vars(importlib.import_module(module))
            for name in names.split():
                contents.pop(name, None)
            if "__all__" in contents:
                contents["__all__"] = [name for name in contents["__all__"] if name in contents]
"""
LINUX_SOCKET_OPTIONS = "TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT TCP_INFO TCP_USER_TIMEOUT"
TRAFFIC = """
    with router.connect(addr, name="me") as client:
        jobs = client.subscribe("q", group="g")
        client.publish("q", "job"), client.send("me", "direct")
        with jobs.receive(30) as job:
            print(job.payload, client.receive(30).payload)
    async def main():
        async with router.aio.connect(addr) as client:
            print(await client.ping() > 0, flush=True)
    asyncio.run(main())
"""


def test_the_clients_work_without_what_windows_lacks(server, spawn, connect):
    source = f"""{WITHOUT}
    import asyncio, logging, random, threading  # on Windows, these would do without by themselves
    without(os="register_at_fork fork", select="poll epoll", socket="{LINUX_SOCKET_OPTIONS}")
    sys.modules.update(fcntl=None, resource=None, termios=None)
    import router, router.aio, router.cli.ctl
    addr = sys.argv[1]
    {TRAFFIC}
    sys.argv = ["routerctl", "listen", "--server", addr, "--name", "ctl", "--count", "1"]
    router.cli.ctl.main()
    """
    program = spawn(python(source, server.addr))
    assert program.notice().startswith("listening as")
    connect(server).send("ctl", "last")
    assert program.finish() == (0, b"b'job' b'direct'\nTrue\nlast\n", "")


def test_the_server_works_without_what_macos_lacks(spawn):
    source = f"""{WITHOUT}
    without(select="epoll POLLRDHUP", socket="{LINUX_SOCKET_OPTIONS}", mmap="MADV_NOHUGEPAGE")
    without(os="fdatasync posix_fallocate")
    import asyncio, errno, fcntl, router, router.aio
    def ioctl(*_): raise OSError(errno.ENOTTY, "Inappropriate ioctl for device")
    fcntl.ioctl = ioctl
    server = router.start_server_random_port()
    addr = server.addr
    {TRAFFIC}
    server.shutdown()
    """
    assert spawn(python(source)).finish() == (0, b"b'job' b'direct'\nTrue\n", "")
