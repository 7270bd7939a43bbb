"""The core's state as plain data. It holds no payload and no secret."""

from router.core.broker import Broker
from router.core.region import PAGE_BYTES, SLOT_BYTES, region_bytes
from router.core.status.diagnostics import Conditions, Facts, Pace
from router.core.status.findings import find_trouble
from router.core.status.query import Query
from router.core.status.slots import list_slots
from router.core.status.subscriptions import list_subscriptions


def snapshot(broker: Broker, conditions: Conditions, query: Query, pace: Pace = iter) -> Facts:
    """Its `findings` are for `router_admin.trouble` to put into words."""
    counters, engine, now = broker.counters, broker.engine, broker.scheduler.now
    pool, letters = engine.pool, engine.dead_letters
    findings = find_trouble(broker, conditions, pace)
    return {
        "findings": findings,
        "region": {
            "bytes": region_bytes(broker.settings.slots, broker.settings.queue_memory),
            "used_bytes": broker.slots.used * SLOT_BYTES + pool.used * PAGE_BYTES,
            "slot_bytes": SLOT_BYTES,
            "page_bytes": PAGE_BYTES,
            "pages": pool.total,
            "pages_used": pool.used,
            "shared_pages": pool.shared,
            "shared_pages_used": pool.shared - pool.shared_free,
        },
        "messages": {
            "accepted": counters.accepted,
            "busy": counters.busy,
            "unavailable": counters.unavailable,
            "refused": counters.refused,
            "published": counters.published,
            "forbidden": counters.forbidden,
            "duplicates": counters.duplicates,
            "written": counters.written,
            "copies": counters.copies,
            "acked": counters.acked,
            "retries": counters.retries,
            "dead": counters.dead,
        },
        "discards": {reason.value: count for reason, count in counters.discards.items()},
        "disconnects": {cause.value: count for cause, count in counters.disconnects.items()},
        "recent_disconnects": [
            {
                "age": round(now - end.at, 3),
                "client": end.client,
                "peer": end.peer,
                "cause": end.cause.value,
                "detail": end.detail,
            }
            for end in counters.recent_disconnects
        ],
        "slots": list_slots(broker, query, pace),
        "subscriptions": list_subscriptions(broker, conditions, query, pace),
        "dead_letters": {
            "count": len(letters),
            "bytes": letters.size(),
            "limit_bytes": letters.plain_limit,
        },
        "store": _store(broker) | {"is_full": bool(findings["refusing"]["worst"])},
    }


def _store(broker: Broker) -> Facts:
    room, health = broker.engine.room, broker.engine.journal.health
    buckets, seconds = health.commits.read()
    return {
        "used_bytes": room.used,
        "limit_bytes": room.limit,
        "history_bytes": room.history,
        "history_dropped": broker.counters.history_dropped,
        "results_dropped": broker.counters.results_dropped,
        "disk_free_bytes": room.disk_free,
        "read_ahead_bytes": broker.engine.commons.heads.used,
        "commits": buckets["inf"],
        "commit_seconds": seconds,
        "commit_buckets": buckets,
        "recent_commit_seconds": health.commit_seconds(),
        "slow_commit_seconds": health.slowness(),
    }
