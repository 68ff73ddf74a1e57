"""Any finished runs, grouped as a sweep's trials are, and compared by the same rules."""

from collections.abc import Sequence
from dataclasses import replace

from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.core.files import digest
from bst_jax.core.imports import refuse_code_inside
from bst_jax.evaluation.findings import Result
from bst_jax.evaluation.metrics import metric_in
from bst_jax.evaluation.pairing import paired_runs
from bst_jax.evaluation.statistics import Difference
from bst_jax.runs.stored import NEUTRAL_KEYS, StoredRun


class Run(StoredRun):
    def require(self, metric: str, split: str) -> None:
        if split not in self.metrics:
            raise UserError(f"{self.folder} has not scored its {split} rows. Give --split=valid.")
        refuse_code_inside(self.folder, [metric] if ":" in metric else [])
        try:
            metric_in(self.metrics[split], metric)
        except UserError as error:
            raise UserError(f"{self.folder}: {error} --metric picks another.") from None

    @property
    def place(self) -> tuple[int, int]:
        return self.config.data.split.period, self.config.seed

    @property
    def setting(self) -> str:
        """All that decides its scores, apart from its place."""
        free = (*NEUTRAL_KEYS, "seed", "data.split.period", "train.refit")
        keys = {key: value for key, value in flatten(self.config).items() if key not in free}
        return digest([keys, self.stamp.data, self.stamp.parent, self.metrics["code"]])


def _result(runs: Sequence[Run], metric: str) -> Result:
    periods: dict[int, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.place):
        periods.setdefault(run.place[0], []).append(run)
    if len({tuple(run.config.seed for run in own) for own in periods.values()}) > 1:
        raise UserError(
            f"The runs of {runs[0].folder}'s setting have other seeds in one period than in "
            "another. Give the same seeds for each."
        )
    metrics = [[run.metrics for run in own] for own in periods.values()]
    folders = [[run.folder for run in own] for own in periods.values()]
    return Result(str(folders[0][0]), {}, metrics, folders, None, metric=metric)


def grouped(runs: Sequence[Run], metric: str) -> list[Result]:
    """In the order of their first runs. If all runs are of one setting, each stands alone."""
    settings: list[tuple[str, list[Run]]] = []
    for run in runs:
        setting = run.setting
        same = (own for name, own in settings if name == setting)
        if fitting := next((own for own in same if all(r.place != run.place for r in own)), None):
            fitting.append(run)
        else:
            settings.append((setting, [run]))
    if len(settings) == 1:
        return [_result([run], metric) for run in runs]
    return [_result(own, metric) for _, own in settings]


def difference_of(own: Result, first: Result, split: str, others: int) -> Difference:
    """With one seed, the interval is about the trained model, and covers the users alone."""
    if len(own.folders) != len(first.folders):
        raise UserError(
            f"{own.group} comes with {len(own.folders)} period(s), and {first.group} with "
            f"{len(first.folders)}. Give the same periods of each."
        )
    found = paired_runs(own.folders, first.folders, own.metric, split, others)
    known = (part for part in found.variances if part.degrees or part.source == "users")
    return replace(found, variances=tuple(known))
