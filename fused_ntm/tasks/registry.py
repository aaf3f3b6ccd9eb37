"""The built-in tasks, by name."""

from fused_ntm.tasks.copy import Copy
from fused_ntm.tasks.ngrams import NGrams
from fused_ntm.tasks.recall import Recall
from fused_ntm.tasks.repeat_copy import RepeatCopy
from fused_ntm.tasks.sort import Sort
from fused_ntm.tasks.task import Task
from fused_ntm.training.validation import check_choice

TASKS: dict[str, Task] = {task.name: task for task in (Copy(), RepeatCopy(), Recall(), NGrams(), Sort())}


def find_task(task: str | Task) -> Task:
    """Return the built-in task of that name, or a `Task` instance after validating it."""
    if isinstance(task, type) and issubclass(task, Task):
        raise TypeError(f"task must be an instance: pass {task.__name__}(), not {task.__name__}")
    if not isinstance(task, Task):
        check_choice("task", task, tuple(TASKS))
        return TASKS[task]
    task.check_attributes()
    # A run stores only the name, so `eval` and `--resume` would silently take the built-in task's data.
    if task.name in TASKS and _get_data_definition(task) != _get_data_definition(TASKS[task.name]):
        raise ValueError(
            f"{type(task).__name__} samples other sequences than the built-in {task.name}: "
            "give it another name"
        )
    return task


def _get_data_definition(task: Task) -> tuple[object, ...]:
    """Everything that determines which sequences a task trains on."""
    methods = [
        getattr(type(task), name, None) for name in ("sample", "encode_batch", "sample_training_batch")
    ]
    return *methods, {name: (size.low, size.high) for name, size in task.sizes.items()}
