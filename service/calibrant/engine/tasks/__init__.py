"""One class for each kind of prediction."""

from calibrant.engine.rows import Layout
from calibrant.engine.tasks.base import Task
from calibrant.engine.tasks.classes import ClassificationTask
from calibrant.engine.tasks.numbers import GaussianTask, IntervalTask, PointTask, QuantileTask
from calibrant.report import TaskName
from calibrant.settings import Settings

__all__ = ["Task", "build_task"]

_TASK_TYPES: dict[TaskName, type[Task]] = {
    "binary": ClassificationTask,
    "multiclass": ClassificationTask,
    "gaussian": GaussianTask,
    "quantile": QuantileTask,
    "interval": IntervalTask,
    "point": PointTask,
}


def build_task(layout: Layout, settings: Settings) -> Task:
    """Return the task for rows of `layout`. Raise `Invalid` if `settings` conflict with it."""
    task = _TASK_TYPES[layout.task](layout, settings)
    task.get_default_outcome(settings)  # validates `outcomes.default`
    return task
