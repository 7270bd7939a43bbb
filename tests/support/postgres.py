"""A PostgreSQL of our own, on loopback and in a temporary folder."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.processes import free_port, needs, until

PASSWORD = "hunter2"
_USER = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
_numbers = itertools.count()


class Postgres:
    """The role `router` owns the database `router`, and has no other privilege."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()

    @classmethod
    @contextmanager
    def started(cls, durable=True):
        with cls._in_new_folder() as cluster:
            auth = "--auth-local=trust", "--auth-host=scram-sha-256"
            cluster._run("initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-U", "admin", *auth)
            cluster.configure(fsync="on" if durable else "off", dynamic_shared_memory_type="mmap")
            cluster.start()
            cluster.admin(f"CREATE ROLE router LOGIN PASSWORD '{PASSWORD}'")
            cluster.admin("CREATE DATABASE router OWNER router")
            yield cluster

    @contextmanager
    def with_replica(self, port):
        """A synchronous one. Its own commits wait for nobody, once it is promoted."""
        with self._in_new_folder() as replica:
            replica.port = port
            source = "-h", self.folder.parent, "-p", self.port, "-U", "admin"
            replica._run("pg_basebackup", *source, "-R", "--no-sync", "--checkpoint=fast")
            replica.configure(synchronous_standby_names="")
            replica.start()
            self.configure(synchronous_standby_names="*")
            self._run("pg_ctl", "reload")
            until(lambda: self.admin("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))
            yield replica

    @contextmanager
    def pooler(self, **settings):
        """A PgBouncer in front of it. Gives the port."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        needs(program, "PgBouncer is not installed")
        port = free_port()
        users, config = (self.folder.parent / f"{name}-{port}" for name in ("users", "pooler"))
        users.write_text(f'"router" "{PASSWORD}"\n')
        settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
        settings |= {"auth_type": "scram-sha-256", "auth_file": users}
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        with subprocess.Popen([program, "-q", config], user=_USER, cwd="/") as process:
            try:
                until(lambda: _listens(port))
                yield port
            finally:
                process.kill()

    def new_url(self):
        return url(f"127.0.0.1:{self.port}", f"s{next(_numbers)}")

    def new_role(self, clauses="IN ROLE router", **defaults):
        """Give the name of one that can log in, with these settings."""
        name = f"r{next(_numbers)}"
        self.admin(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}' {clauses}")
        for setting, value in defaults.items():
            self.admin(f"ALTER ROLE {name} SET {setting} = '{value}'")
        return name

    def admin(self, statement, database="postgres"):
        where = {"host": str(self.folder.parent), "port": self.port, "dbname": database}
        with psycopg.connect(user="admin", autocommit=True, **where) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def configure(self, **settings):
        with (self.folder / "postgresql.auto.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self, env=None):
        sockets = self.folder.parent
        self.configure(
            port=self.port, listen_addresses="127.0.0.1", unix_socket_directories=sockets
        )
        self._run("pg_ctl", "start", "-l", self.folder.parent / "log", env=env)

    def crash(self):
        """Nothing is written or said on the way out."""
        postmaster = psutil.Process(int((self.folder / "postmaster.pid").read_text().split()[0]))
        postmaster.suspend()
        processes = [postmaster, *postmaster.children()]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not any(map(_is_alive, processes)))
        for lock in (self.folder / "postmaster.pid", *self.folder.parent.glob(".s.PGSQL.*")):
            lock.unlink()

    def promote(self):
        self._run("pg_ctl", "promote")

    @classmethod
    @contextmanager
    def _in_new_folder(cls):
        with tempfile.TemporaryDirectory() as name:
            _programs()
            if _USER:
                shutil.chown(name, _USER)
            cluster = cls(Path(name, "data"))
            try:
                yield cluster
            finally:
                if (cluster.folder / "postmaster.pid").exists():
                    cluster._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *arguments, env=None):
        command = list(map(str, (_programs() / program, "-D", self.folder, *arguments)))
        place = {"user": _USER, "cwd": "/", "env": os.environ | (env or {})}
        done = subprocess.run(command, capture_output=True, text=True, **place)
        assert done.returncode == 0, done.stderr


def url(hosts, schema):
    return f"postgresql://router:{PASSWORD}@{hosts}/router?schema={schema}"


def as_role(role, url):
    return url.replace("//router:", f"//{role}:")


def session(url):
    """A connection to the store's schema. Its statements are one transaction."""
    base, _, schema = url.partition("?schema=")
    return psycopg.connect(base, options=f"-c search_path={schema}")


def in_database(url, statement):
    with session(url) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def _listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def _programs():
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    needs(found[0], "PostgreSQL is not installed")
    return Path(found[0]).parent


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
