"""`Progress` records how far a run has come: its step, its curves and where its time went."""

from dataclasses import dataclass, field

from bst_jax.evaluation.metrics import best_validation


@dataclass
class Progress:
    """This is the record of a run so far. A checkpoint stores its fields, under these names."""

    step: int = 0
    losses: list[tuple[int, float]] = field(default_factory=list)  # (step, mean training loss)
    evaluations: list[dict] = field(default_factory=list)  # each validation's metrics, with `step`
    train_metrics: dict[str, float] = field(default_factory=dict)  # means over the latest steps
    train_seconds: float = 0.0  # spent on training, without validations and checkpoints
    starting_seconds: float = 0.0  # the part of it spent compiling and drawing the first weights
    waiting_seconds: float = 0.0  # the part of it in which the devices waited for a batch
    checkpoint_seconds: float = 0.0
    select_by: str = "auc"  # the metric that says which validation is the best

    @property
    def best(self) -> dict:
        """The metrics of the best validation so far."""
        return best_validation(self.evaluations, self.select_by)

    @property
    def waiting_share(self) -> float:
        """The share of the training steps' time in which the devices waited for a batch."""
        return self.waiting_seconds / (self.train_seconds - self.starting_seconds)

    def stalled(self, patience: int) -> bool:
        """Returns whether none of the last `patience` validations is the best.

        A `patience` of 0 turns early stopping off.
        """
        if not patience or not self.evaluations:
            return False
        return self.best not in self.evaluations[-patience:]
