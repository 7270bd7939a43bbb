from django.db import connection

from router.contrib.django.interface import tasks
from router.tasks import current_job
from shop.models import Run

task = tasks.task


@task
def record(number, note=""):
    Run.objects.create(number=number, job=current_job().id)
    return (number, len(note))


@task
async def count():
    return await Run.objects.acount()


@task
def fail():
    raise connection.Database.DataError("no good")


@task(takes_context=True)
def flaky(context):
    if context.attempt < 3:
        raise KeyError(context.attempt)
    result = context.task_result
    return [result.id, result.status, len(result.errors), len(result.worker_ids)]


@task
def break_connection():
    Run.objects.count()
    connection.connection.close()
    Run.objects.count()


def no_task():
    Run.objects.create(number=-1)
