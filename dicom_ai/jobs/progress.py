"""Progress reporting for long-running jobs, independent of the display."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol


class Progress(Protocol):
    """A receiver of progress updates. The commands pass a `rich.progress.Progress`, which implements it."""

    def add_task(self, description: str, *, total: float | None, completed: int = 0) -> Any:
        """Start a task of `total` steps, of which `completed` are done, and return its ID."""

    def advance(self, task_id: Any, advance: float = 1, /) -> None:
        """Add `advance` completed steps to the task `task_id`."""

    def remove_task(self, task_id: Any, /) -> None:
        """Remove the task `task_id` from the display."""


class NullProgress:
    """A `Progress` that displays nothing."""

    def add_task(self, description: str, *, total: float | None, completed: int = 0) -> None:
        """Ignore the task's `description`, `total` and `completed` steps."""

    def advance(self, task_id: Any, advance: float = 1, /) -> None:
        """Ignore the update of `task_id`."""

    def remove_task(self, task_id: Any, /) -> None:
        """Ignore the removal of `task_id`."""


NO_PROGRESS = NullProgress()


def track_progress[Item](progress: Progress, items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield `items`, and advance a task of `total` steps on `progress` after the caller has processed each one."""
    task_id = progress.add_task(description, total=total)
    for item in items:
        yield item
        progress.advance(task_id)
