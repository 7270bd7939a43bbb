"""The server as `router_admin` sees it: plain data, read without holding up the loop."""

import ipaddress
import os
import time
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Protocol

from gevent.event import AsyncResult

from router.core.queues.groups.group import Group
from router.core.scheduler import Verb, reporting, run
from router.core.status import inside, jobs
from router.core.status.diagnostics import Conditions, Facts, survey
from router.core.status.query import Query
from router.core.status.snapshot import snapshot
from router.core.status.subscriptions import measure_groups
from router.net.tcp import DEFAULT_ADDRESS, Endpoint
from router.server.config import ServerConfig
from router.server.log import BoundedLog
from router.server.pacing import Pacer
from router.server.runtime import Runtime
from router_admin.source import NotFound, NotNow
from router_admin.trouble import explain, explain_standby

STORE_SECONDS = 2  # for which a page waits for the store


class Watchable(Protocol):
    endpoint: Endpoint
    runtime: Runtime
    is_standby: bool
    store_location: str | None

    def store_problem(self) -> str:
        """Why a standby sees no leader, if so."""


class StatusSource:
    """`router_admin.source.Source` says what the methods mean. They are for the pacer's turns."""

    def __init__(
        self, host: Watchable, config: ServerConfig, log: BoundedLog, pacer: Pacer
    ) -> None:
        self._host, self._config, self._log, self.pace = host, config, log, pacer.pace
        self._version, self._started = version("slot-router"), time.monotonic()

    def unready(self) -> str:
        is_draining = self._host.runtime.broker.draining
        return "standby" if self._host.is_standby else "draining" * is_draining

    def snapshot(self, host_name: str = "", **query: Any) -> Facts:
        runtime = self._host.runtime
        return self._snapshot(runtime, survey(runtime.broker, self.pace), Query(**query), host_name)

    def summary(self) -> Facts:
        """The snapshot, cut to fit one frame."""
        summary = self.snapshot(rows=10, unused=False)
        del summary["history"], summary["slots"]["map"], summary["settings"]["groups"]
        return summary

    def figures(self) -> Facts:
        runtime, most = self._host.runtime, self._config.metric_groups
        conditions = survey(runtime.broker, self.pace)
        return self._snapshot(runtime, conditions, Query(rows=0)) | {
            "groups": measure_groups(conditions, most, self.pace),
            "all_groups": len(runtime.broker.engine.groups),
            "late_schedules": inside.late_schedules(runtime.broker, most, self.pace),
        }

    def group(self, pattern: str, name: str) -> Facts:
        group, runtime = self._find(pattern, name), self._leader()
        history = runtime.history.of_group(group)
        return inside.describe_group(runtime.broker, group) | {"history": history}

    def partitions(self, pattern: str, name: str, place: str) -> Facts:
        return self._ask(inside.count_partitions(self._find(pattern, name), place))

    def deaths(self, pattern: str, name: str, place: str) -> Facts:
        return self._ask(inside.count_deaths(self._find(pattern, name), place))

    def jobs(self, pattern: str, name: str, state: str, place: str, **filters: str) -> Facts:
        group = self._find(pattern, name)
        return self._ask(jobs.list_jobs(self._leader().broker, group, state, place, **filters))

    def search(self, text: str) -> Facts:
        return self._ask(jobs.search(self._leader().broker, text))

    def job(self, id: str) -> Facts:
        return self._ask(jobs.describe_job(self._leader().broker, id))

    def batch(self, name: str) -> Facts:
        return self._ask(jobs.describe_batch(self._leader().broker, name.encode()))

    def batch_jobs(self, name: str, place: str) -> Facts:
        return self._ask(jobs.list_batch(self._leader().broker, name.encode(), place))

    def schedules(self, filter: str = "", page: int = 1, rows: int = 100) -> Facts:
        broker, states = self._leader().broker, None
        found = inside.list_schedules(broker, filter, page, rows, self.pace)
        with suppress(NotNow):
            states = self._ask(
                jobs.states_of(broker, [r["job"] for r in found["rows"] if r["job"]])
            )
        return found | {"states": states}

    def _snapshot(
        self, runtime: Runtime, conditions: Conditions, query: Query, host_name: str = ""
    ) -> Facts:
        host = self._host
        if host.is_standby:
            status: Facts = explain_standby(host.store_problem()) | {"store": {}}
        else:
            status = snapshot(runtime.broker, conditions, query, self.pace)
            status = explain(status, self._address(host_name)) | {
                "history": runtime.history.rates(),
                "counting_for": round(time.monotonic() - runtime.started_at, 3),
            }
        status["store"]["location"] = host.store_location
        return {
            "version": self._version,
            "uptime": round(time.monotonic() - self._started, 3),
            "time": time.time(),
            "address": self._address(host_name),
            **status,
            "log_lines_dropped": self._log.dropped,
            "settings": self._settings(runtime),
        }

    def _address(self, host_name: str) -> str | None:
        """For routerctl, unless it is the default. A certificate is for the name that was used."""
        (host, port), is_tls = self._host.endpoint, bool(self._config.tls_cert)
        if ipaddress.ip_address(host).is_unspecified:
            host = host_name or "localhost"
        address = (
            f"tls://{Endpoint(host_name or host, port)}" if is_tls else str(Endpoint(host, port))
        )
        return None if address == DEFAULT_ADDRESS else address

    def _settings(self, runtime: Runtime) -> Facts:
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in vars(self._config).items()
        }
        return {"listen": str(self._host.endpoint), **given} | {
            "token": self._config.token is not None,
            "store": self._host.store_location,
            "groups": list(self._config.groups),
            "first_generation": str(runtime.broker.slots.first_generation),
        }

    def _leader(self) -> Runtime:
        if self._host.is_standby:
            raise NotNow("This router stands by. Ask the one that leads.")
        return self._host.runtime

    def _find(self, pattern: str, name: str) -> Group:
        groups = self._leader().broker.engine.groups
        if (group := groups.get((pattern.encode(), name.encode()))) is None:
            raise NotFound(f"There is no group {name} on {pattern}.")
        return group

    def _ask(self, verb: Verb[Facts]) -> Facts:
        """A store that hangs is asked nothing more, so that questions cannot pile up."""
        runtime = self._host.runtime
        outcome: AsyncResult[Facts] = AsyncResult()
        if self._host.store_location is None:
            raise NotNow("This server has no queues, and so no jobs.")
        if runtime.broker.engine.journal.health.running_for() < STORE_SECONDS:
            run(reporting(verb, outcome.set))
            runtime.flusher.flush()
            if (facts := outcome.wait(STORE_SECONDS)) is not None:
                return facts
        raise NotNow("The store is not answering.")
