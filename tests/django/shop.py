"""Running the Django project in project/, on a database of its own."""

import json
import secrets
import sqlite3
import sys
from contextlib import closing

from tests.support.postgres import PASSWORD
from tests.support.processes import ROOT, Process

PROJECT = ROOT / "tests/django/project"


class Shop:
    def __init__(self, folder, port, cluster=None):
        """Without a PostgreSQL `cluster`, its database is a file in `folder`."""
        self._folder, self._cluster = folder, cluster
        if cluster:
            self._name = f"shop_{secrets.token_hex(4)}"
            user = cluster.new_role("CREATEDB")
            cluster.admin(f"CREATE DATABASE {self._name} OWNER {user}")
            database = {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1"}
            database |= {"PORT": cluster.port, "USER": user, "PASSWORD": PASSWORD}
        else:
            self._name = str(folder / "shop.db")
            options = {"timeout": 60, "transaction_mode": "IMMEDIATE"}
            database = {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": options}
        self._env = {
            "SHOP_DATABASE": json.dumps(database | {"NAME": self._name, "CONN_MAX_AGE": 60}),
            "DJANGO_SETTINGS_MODULE": "settings",
            "PYTHONPATH": str(PROJECT),
            "PYTHONDONTWRITEBYTECODE": "1",
            "ROUTER_SERVER": str(port),
        }

    def python(self, *arguments, **options):
        return Process([sys.executable, *arguments], env=self._env, cwd=self._folder, **options)

    def manage(self, *arguments, **options):
        return self.python("-m", "django", *arguments, **options)

    def migrate(self):
        code, _, errors = self.manage("migrate", "--run-syncdb").finish()
        assert code == 0, errors

    def query(self, statement):
        if self._cluster:
            return self._cluster.admin(statement, self._name)
        with closing(sqlite3.connect(self._name, timeout=60)) as connection:
            return connection.execute(statement).fetchall()
