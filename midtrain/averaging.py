"""The making of a soup, which a recipe's soup stage and `midtrain soup` share."""

from collections.abc import Callable, Sequence

from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.record import CheckpointRecord, Ingredient
from megatron_ext.checkpoint.same_model import refuse_repeats
from megatron_ext.checkpoint.soup import Soup, check_compatible, greedy_shares
from megatron_ext.job_specs import SoupSpec


class SoupMaker:
    """Checks a soup's ingredients, chooses among them if asked to, and averages them."""

    def __init__(self, checkpoints: list[Checkpoint], weights: Sequence[float] | None) -> None:
        """`weights` has one entry for each checkpoint. None makes them equal."""
        check_compatible(checkpoints)
        refuse_repeats(checkpoints)
        self.checkpoints = checkpoints
        self.shares = list(weights or [1.0] * len(checkpoints))
        """Each ingredient's weight, not normalized. It is 0 for one that is left out."""

    def select_greedily(self, losses: Sequence[float], loss_of: Callable[[SoupSpec], float]) -> None:
        """Keeps the best ingredient, and each next best that does not raise `loss_of`. `losses` are their own."""
        self.shares = greedy_shares(self.shares, losses, lambda shares: loss_of(SoupSpec(self.checkpoints, shares)))

    def average(self, ingredients: Sequence[Ingredient]) -> tuple[Soup, CheckpointRecord]:
        """A reader of the mean, and its record. `ingredients` has each checkpoint's name and losses for that."""
        soup = Soup(self.checkpoints, self.shares)
        return soup, soup.record(ingredients)
