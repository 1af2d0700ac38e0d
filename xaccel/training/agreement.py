"""What the ranks agree on between updates: whether to stop or save, and who has data.

Each question is a flag, and one `Ranks.any` on the host answers them all, on every device. The next
update's data is settled in the same message as stopping if it can be read early without harm.
Otherwise reading might draw random numbers that a checkpoint is about to save, so it is read only
once no rank wants to stop or save, and is settled in a second message.
"""

from __future__ import annotations

from typing import NamedTuple

from xaccel.distributed.ranks import Ranks
from xaccel.training.training_data import TrainingData


class Plan(NamedTuple):
    """The same on every rank.

    Attributes:
        has_update: whether any rank has a batch left in the epoch.
        all_ranks_busy: True if every rank is known to have rows in every micro-batch.
    """

    has_update: bool
    all_ranks_busy: bool


_ALONE = Plan(has_update=True, all_ranks_busy=False)


class Agreement:
    """Every rank makes each call.

    Attributes:
        stop_requested: whether this rank wants to stop after the update under way.
        stopping: whether any rank does, as they last agreed.
    """

    def __init__(self, ranks: Ranks, data: TrainingData, *, may_read_early: bool) -> None:
        self._ranks, self._data = ranks, data
        self._reads_early = may_read_early and ranks.size > 1
        self.stop_requested = self.stopping = False
        self._plan: Plan | None = None

    def agree_on_stopping(self) -> None:
        """Outside the loop, where the data may have been replaced or loaded since the last plan."""
        (self.stopping,) = self._ranks.any(self.stop_requested)
        self._plan = None

    def before_update(self) -> Plan:
        plan, self._plan = self._plan, None
        if plan is None:
            has_batch = self._data.has_batch()
            if has_batch and self._ranks.size == 1:
                return _ALONE
            has_update, some_idle = self._ranks.any(has_batch, not self._data.surely_has_rows())
            plan = Plan(has_update, not some_idle)
        if not plan.has_update:
            if not self._ranks.any(self._data.cursor.position > 0)[0]:
                raise self._data.empty_error()
            self._data.finish()
        return plan

    def after_update(self, save_is_due: bool, *, goes_on: bool) -> bool:
        """Return whether any rank's clock says that a save is due.

        Unless the loop `goes_on`, nothing is read early: the script may change its data first.
        """
        data = self._data
        if self._ranks.size == 1 and data.may_have_more():
            self.stopping = self.stop_requested
            return save_is_due
        is_read = self._reads_early and goes_on and data.read_early()
        self.stopping, save, more, unread, some_idle = self._ranks.any(
            self.stop_requested,
            save_is_due,
            data.may_have_more(),
            not is_read,
            is_read and not data.surely_has_rows(),
        )
        if not more:
            data.finish()
        self._plan = None if unread else Plan(more, not some_idle)
        return save
