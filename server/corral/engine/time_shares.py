"""Sharing the engine's time among callers, without giving up the batching of their work."""

from collections.abc import Collection, Mapping

from corral.protocol.background import BACKGROUND_PRICE, is_background

_FREE_STEPS = 1.5
"""Nobody is charged for this many times the quickest step, which any caller would have needed."""


class TimeShares:
    """A caller owes the time by which its work makes steps slow, and rests until that is repaid.

    Callers whose work adds little to a step always run together. Beside a caller that sends long
    prompts or large batches, the others get half of the time for steps of their own. Beside
    background work they get four fifths, and they never rest for its sake.
    """

    def __init__(self) -> None:
        self._debts: dict[str, float] = {}
        self._quickest = 0.0

    def resting(self, callers: Collection[str]) -> set[str]:
        """The callers that are to rest for a step, which are never all of `callers`."""
        if len(callers) < 2:
            return set()
        allowed = self._least_debt(callers) + _FREE_STEPS * self._quickest
        return {caller for caller in callers if self._debts.get(caller, 0) > allowed}

    def charge(
        self, spent: Mapping[str, float], present: Collection[str], *, single_token: bool = False
    ) -> None:
        """`spent` divides a step's seconds among its callers. `present` are all that have work."""
        if not (seconds := sum(spent.values())):
            return
        if single_token:
            self._quickest = min(self._quickest or seconds, seconds)
        free = min(seconds, _FREE_STEPS * self._quickest)
        # Only differences matter, so a caller that has been alone owes at most its last step.
        forgiven = self._least_debt({*present, *spent})
        debts = {
            caller: max(debt - forgiven - (0 if caller in spent else free), 0)
            for caller, debt in self._debts.items()
        }
        for caller, own in spent.items():
            price = BACKGROUND_PRICE if is_background(caller) else 1
            debts[caller] = debts.get(caller, 0) + price * (seconds - free) * own / seconds
        self._debts = debts

    def _least_debt(self, callers: Collection[str]) -> float:
        interactive = [caller for caller in callers if not is_background(caller)]
        return min(self._debts.get(caller, 0) for caller in interactive or callers)
