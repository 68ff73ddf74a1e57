"""This module lists the benchmark's tasks, with the log and the model of each.

The headline tasks come first, so a run that is cut short loses the least.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from experiments.speed.release import tasks
from experiments.speed.release.logs import SOURCES, Logs, title_of
from experiments.speed.release.results import Figures
from experiments.speed.release.sides import Side
from experiments.speed.release.tasks import BRIEF_TRAINING, BRIEF_UNRANKED, Job

# These are a small and a large log with labels, and the same for the next item.
INTERFACE_LOGS = ["ml-100k", "ebnerd-demo", "lastfm", "online-retail"]


class Task(NamedTuple):
    """A `Task` is one piece of work, which gives one or more rows of the table."""

    name: str  # It has the form "work/log/recipe".
    subject: str  # the log and the model, as the table shows them
    log: str
    figures: Callable[[Side, Logs, int], Figures]  # Its last argument is the number of rounds.


def all_tasks(interface_logs: list[str]) -> list[Task]:
    """Returns every task, in the order in which they run."""
    headline = [
        _training("globo", "timeline", rows=160_000),
        _training("trivago", "timeline", rows=120_000),
        _training("globo", "", rows=160_000),
        _training("globo", "", rows=50_000, blocks=2),
        _task("small_run", tasks.small_run, "ml-100k-start", "timeline", {}),
        _simulated("quick_sweep", tasks.quick_sweep),
        _task("first_rank", tasks.first_rank, "globo", "timeline", BRIEF_UNRANKED),
        _task("methods", tasks.methods, "globo", "timeline", BRIEF_UNRANKED),
        _task("methods", tasks.methods, "globo", "", BRIEF_UNRANKED),
    ]
    interfaces = [task for log in interface_logs for task in _interfaces(log)]
    others = [
        _training("ebnerd-demo", "timeline", rows=40_000),
        _training("online-retail", "next_item", rows=2_000, blocks=2),
        _training("random", "paper", rows=30_000),
        _training("random-long", "timeline", rows=50_000, blocks=2),
        _simulated("base_run", tasks.base_run),
    ]
    return headline + interfaces + others


def _interfaces(log: str) -> list[Task]:
    """Returns a task for each command that suits the log's model, and one for its methods."""
    recipe = SOURCES[log].recipe
    works: dict[str, Callable[[Job], Figures]] = {"train": tasks.train}
    if recipe == "next_item":
        keys = BRIEF_TRAINING
        works["recommend"] = tasks.recommend
        works["similar"] = tasks.similar
        works["export_vectors"] = partial(tasks.export, export_format="vectors")
    else:
        keys = {"train.num_epochs": 1}
        works["sweep"] = tasks.sweep
        works["update"] = tasks.update
        works["predict"] = tasks.predict
        works["export_jax"] = partial(tasks.export, export_format="jax")
        works["export_onnx"] = partial(tasks.export, export_format="onnx")
    works["methods"] = tasks.methods
    return [_task(name, work, log, recipe, keys) for name, work in works.items()]


def _training(log: str, recipe: str, rows: int, blocks: int = 1) -> Task:
    """Returns the task of the training loop. `rows` makes a round last a few seconds."""
    work = partial(tasks.training_loop, rows=rows)
    task = _task("loop", work, log, recipe, {"model.num_blocks": blocks})
    if blocks == 1:
        return task
    return task._replace(name=f"{task.name}/{blocks}", subject=f"{task.subject}, {blocks} blocks")


def _task(
    name: str, work: Callable[[Job], Figures], log: str, recipe: str, keys: dict[str, Any]
) -> Task:
    model = recipe or "bst"
    run_name = "-".join([log, model, *keys])

    def figures(side: Side, logs: Logs, rounds: int) -> Figures:
        return work(Job(side, rounds, run_name, logs.files(log), recipe, keys))

    return Task(f"{name}/{log}/{model}", f"{title_of(log)}, {recipe or 'BST'}", log, figures)


def _simulated(name: str, work: Callable[[Side], Figures]) -> Task:
    """Returns a task whose config simulates its own log."""
    return Task(name, "the simulated shop", "", lambda side, logs, rounds: work(side))
