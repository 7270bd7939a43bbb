"""The same tasks for both frameworks. Workers import this, with ROUTER_SERVER set."""

import os
import signal
import threading
import time
from pathlib import Path

import dramatiq
import kombu
from celery import Celery
from celery.exceptions import Reject

import router.contrib.celery  # noqa: F401
from router.client.blocking.driver import BlockingDriver
from router.contrib import rates
from router.contrib.dramatiq import RouterBroker

TIMEOUT = float(os.environ.get("BROKER_TIMEOUT", "30"))
HOOKS = kombu.Exchange("hooks", "topic")
LIMITED = kombu.Queue(
    "limited",
    bindings=[kombu.binding(HOOKS, routing_key=key) for key in ("a.*", "b.#")],
    queue_arguments={"concurrency": 2, "rate": "100/s", "keep": 60},
)


def run_until(log, name, gate):
    """Write down that it has started, and return once the gate exists."""
    with Path(log).open("a") as file:
        file.write(f"{name}\n")
    while gate and not Path(gate).exists():
        time.sleep(0.02)
    return name


def clock(log, gate):
    run_until(log, time.monotonic(), gate)


def measure(value):
    return len(value) if isinstance(value, str) else value + 1


def stumble(log, name, gate=None):
    """Fail the first time."""
    run_until(log, name, gate)
    if Path(log).read_text().split().count(name) == 1:
        raise KeyError(name)
    return name


def fail(log):
    run_until(log, "failing", None)
    raise KeyError("size")


def give_up(self, log):
    run_until(log, "trying", None)
    raise self.retry(exc=KeyError("for good"), countdown=0, max_retries=1)


def skip():
    raise dramatiq.middleware.SkipMessage


def come_again(log, name):
    """Put its own message back, the first time."""
    run_until(log, name, None)
    if Path(log).read_text().split().count(name) == 1:
        dramatiq.get_broker().enqueue(dramatiq.middleware.CurrentMessage.get_current_message())


def inflate(size):
    return "x" * size


def opaque():
    return object()


def again(self, size, **options):
    if not self.request.retries:
        raise self.retry(args=[inflate(size)], countdown=0, **options)


def become(self, signature, step=None):
    if step:
        run_until(*step)
    return self.replace(self.app.signature(signature))


def tell_delivery(self, log, name, gate):
    run_until(log, f"{name}:{self.request.delivery_info['redelivered']}", gate)


def kill_child(self, log):
    tell_delivery(self, log, "killer", None)
    if not self.request.delivery_info["redelivered"]:
        raise Reject(requeue=True)
    os.kill(os.getpid(), signal.SIGKILL)


def quit_inside_client(cue):
    """Have SIGQUIT come while the worker's loop is in the client, once `cue` exists."""
    method, worker = BlockingDriver._read_news, os.getpid()

    def interrupted(*arguments):
        is_loop = os.getpid() == worker and threading.current_thread() is threading.main_thread()
        if is_loop and cue.exists():
            cue.unlink()
            signal.raise_signal(signal.SIGQUIT)
        return method(*arguments)

    BlockingDriver._read_news = interrupted


def celery_app(url, timeout=30, limited=False, acks_late=True):
    app = Celery("tests", broker=url, backend="rpc://", set_as_current=False)
    app.conf.update(task_acks_late=acks_late, worker_send_task_events=True)
    app.conf.broker_transport_options = {"timeout": timeout}
    app.conf.update(task_reject_on_worker_lost=True, worker_lost_wait=0.1)
    if limited:
        app.conf.task_queues = [kombu.Queue("celery"), LIMITED]
    for function in (run_until, measure, inflate, clock):
        app.task(function, name=function.__name__, shared=False)
    app.task(
        stumble, name="stumble", shared=False, autoretry_for=[KeyError], default_retry_delay=0.3
    )
    app.task(stumble, name="stumble_once", shared=False)
    app.task(run_until, name="early", shared=False, acks_late=False)
    for function in (again, give_up, become, tell_delivery, kill_child):
        app.task(function, name=function.__name__, shared=False, bind=True)
    return app


def dramatiq_broker(address, timeout=30, limited=False):
    broker = RouterBroker(address, timeout=timeout, policies={"limited": {"concurrency": 1}})
    if limited:
        dramatiq.actor(run_until, broker=broker, actor_name="limited", queue_name="limited")
    for function in (run_until, measure, stumble, fail, inflate, opaque, clock, skip, come_again):
        dramatiq.actor(function, broker=broker, max_retries=1, min_backoff=50, max_backoff=100)
    return broker


if "ASK_OFTEN" in os.environ:
    rates.ASK_SECONDS, rates.SECONDS_PER_GROUP = 0.05, 0
if address := os.environ.get("CELERY_ON"):
    limited, acks_late = "LIMITED" in os.environ, os.environ.get("ACKS") != "early"
    app = celery_app(f"slotrouter://{address}", TIMEOUT, limited, acks_late)
    if "QUIT_INSIDE" in os.environ:
        quit_inside_client(Path("quit"))
    app.conf.result_backend = os.environ.get("RESULTS", "rpc://")
if address := os.environ.get("DRAMATIQ_ON"):
    dramatiq.set_broker(broker := dramatiq_broker(address, TIMEOUT, "LIMITED" in os.environ))
    broker.add_middleware(dramatiq.middleware.CurrentMessage())
    if "NO_RETRIES" in os.environ:
        broker.middleware[:] = [m for m in broker.middleware if type(m).__name__ != "Retries"]
    if "TWO_QUEUES" in os.environ:
        broker.declare_queue("other")
