"""Background work as typed functions. `routerctl worker MODULE:APP` runs them."""

from router.tasks.app import App
from router.tasks.running import CurrentJob, Reject, Snooze, current_job
from router.tasks.task import Call, Task

__all__ = ["App", "Call", "CurrentJob", "Reject", "Snooze", "Task", "current_job"]
