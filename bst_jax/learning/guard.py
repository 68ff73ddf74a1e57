"""The guard notices when learning does harm, so that the last good weights can be brought back.

A round's first batch is new to the model, so its loss is an honest measure. The guard compares it
with the loss of the *last good* weights, and sums the differences over the rounds:

- Once enough examples show that the newer weights are no worse, those from before the round become
  the good ones. That is a *promotion*.
- Once they are clearly worse, that is a *setback*. So is a loss that is not a number, and a step
  that clearly raises the loss of its own batch.

A setback halves the learning rate. The rate recovers slowly while learning goes well.

The guard also notices a *change of taste*: the loss on new examples lies well above its usual
level. A rate that was chosen in steady times is far too low for that. So the rate doubles with
each promotion, until the loss is back to normal.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

NAN = "nan"
HARM = "harm"

# Over n examples, a loss is clearly higher if it is higher by this share of itself, over √n. An
# example's loss differs between two similar models by less than the loss's own size, so that is
# more than two standard errors.
_MARGIN = 2.0
_RECOVERY = 1.05  # With each promotion, a changed rate moves back by this factor.
_MIN_CHANGE = 0.1  # A loss that is not above its usual level by this share is no change of taste.
_UNUSUAL_RATIO = 1.5  # An unusual loss is higher or lower than the usual one by this factor.
_USUAL_DECAY = 0.98  # of the usual loss, for each promotion


class Losses(NamedTuple):
    """These are two mean losses over some examples, of which the later should not be higher."""

    examples: int
    earlier: float  # such as that of the weights which have learned less
    later: float


@dataclass(frozen=True)
class Guard:
    """A `Guard` holds the evidence on the current weights since the last good ones were kept."""

    examples: int = 0
    good_loss: float = 0.0  # summed over those examples
    current_loss: float = 0.0  # likewise, each time with the weights of that moment
    # It multiplies the learning rate: below 1 after a setback, and above after a change of taste.
    rate_multiplier: float = 1.0
    usual_loss: float | None = None  # the moving average of the mean loss on new examples

    def after(self, new_batch: Losses) -> "Guard":
        """Returns the guard with the losses of the good and the current weights on a new batch."""
        return replace(
            self,
            examples=self.examples + new_batch.examples,
            good_loss=self.good_loss + new_batch.examples * new_batch.earlier,
            current_loss=self.current_loss + new_batch.examples * new_batch.later,
        )

    def setback(self, last_step: Losses) -> str | None:
        """Returns NAN, HARM or None, given the loss of a round's last batch around its step."""
        all_losses = (self.good_loss, self.current_loss, last_step.earlier, last_step.later)
        if not all(map(math.isfinite, all_losses)):
            return NAN
        since_good = Losses(
            self.examples, self.good_loss / self.examples, self.current_loss / self.examples
        )
        return HARM if _is_clearly_worse(since_good) or _is_clearly_worse(last_step) else None

    def is_unusual(self, new_batch: Losses) -> bool:
        """Returns whether a new batch's loss lies far from its usual level, above or below.

        Faulty labels look like that, and the comparison of two weights cannot tell them from true
        ones. If all clicks are lost, weights that predict none have the lower loss.
        """
        if self.usual_loss is None or self.usual_loss <= 0:
            return False
        ratio = new_batch.later / self.usual_loss
        is_far = not 1 / _UNUSUAL_RATIO <= ratio <= _UNUSUAL_RATIO
        # At a low click rate p, a click costs ln(1/p), and the clicks make up most of the loss. So
        # its variance is about its mean times that cost. This estimate errs on the high side.
        loss_of_a_click = max(1 - math.log(self.usual_loss), 1)
        standard_error = math.sqrt(self.usual_loss * loss_of_a_click / new_batch.examples)
        return is_far and abs(new_batch.later - self.usual_loss) > 3 * standard_error

    @property
    def is_no_worse(self) -> bool:
        """This says whether the current weights have done as well as the good ones."""
        return self.current_loss <= self.good_loss

    def after_setback(self) -> "Guard":
        """Returns the guard of weights that have just gone back to the good ones."""
        return Guard(rate_multiplier=self.rate_multiplier / 2, usual_loss=self.usual_loss)

    def after_promotion(self, max_multiplier: float) -> "Guard":
        """Returns the guard of weights that have just become the good ones.

        Args:
            max_multiplier: The limit of `rate_multiplier` after a change of taste, at least 1.
        """
        loss = self.current_loss / self.examples
        usual_loss = loss if self.usual_loss is None else self.usual_loss
        is_well_above = loss - usual_loss > _MIN_CHANGE * abs(usual_loss)
        if is_well_above and _is_clearly_worse(Losses(self.examples, usual_loss, loss)):
            multiplier = min(self.rate_multiplier * 2, max_multiplier)
        elif self.rate_multiplier > 1:
            multiplier = max(self.rate_multiplier / _RECOVERY, 1.0)
        else:
            multiplier = min(self.rate_multiplier * _RECOVERY, 1.0)
        # One absurd loss must not set the usual level for good.
        bounded_loss = min(loss, usual_loss + 2 * abs(usual_loss))
        usual_loss = _USUAL_DECAY * usual_loss + (1 - _USUAL_DECAY) * bounded_loss
        return Guard(rate_multiplier=multiplier, usual_loss=usual_loss)


def _is_clearly_worse(losses: Losses) -> bool:
    margin = abs(losses.earlier) * _MARGIN / math.sqrt(losses.examples)
    return losses.later - losses.earlier > margin
