"""What the ranks agree on between updates: whether to stop or save, and who has data.

Each question is a flag, and one `Ranks.any` on the host answers them all, on every device. The next
update's data is settled in the same message as stopping if it can be read early without harm.
Otherwise reading might draw random numbers that a checkpoint is about to save, so it is read only
once no rank wants to stop or save, and is settled in a second message.

Where no callback will run after an update, the flags go along with a message that the engine sends
during it. Then nobody waits between updates, and a signal may take effect one update later.

So an ordinary update has one message between the hosts. These add more:

- Up to two in a call's first update, after a callback or a log's record, with `EMA` or `Profiler`,
  and with a stream, another library's loader, or a user's `collate` without workers.
- One when a rank has no rows, since it must learn whether the other ranks' steps gather. In the
  cases above, also whenever a rank has several micro-batches. `SyncBatchNorm` then adds one for
  each micro-batch.
- Some for each `gather` in a step, for lazy modules until they have weights, and after a callback's
  `on_update` while a parameter is frozen: the ranks compare shapes, or agree on what to reduce.
- Some for embedding tables, and on a CPU one for batch norms' statistics.
- One for a loss scaler on a device that saturates, where each rank has an overflow flag.

Half-precision weights, or a step that gathers or makes collectives, add an all-reduce of one
number, since the ranks then need each other's counts before the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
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
_UNANSWERED = (True,) * 5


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
        self._early_answer: Callable[[], tuple[bool, ...]] | None = None

    def agree_on_stopping(self) -> None:
        """Outside the loop, where the data may have been replaced or loaded since the last plan."""
        (self.stopping,) = self._ranks.any(self.stop_requested)
        self._plan = self._early_answer = None

    def before_update(self) -> Plan:
        plan, self._plan = self._plan, None
        if plan is None:
            has_batch = self._data.has_batch()
            if has_batch and self._ranks.size == 1:
                return _ALONE
            has_update, some_idle = self._ranks.any(has_batch, not self._data.surely_has_rows(0))
            plan = Plan(has_update, not some_idle)
        if not plan.has_update:
            if not self._ranks.any(self._data.cursor.position > 0)[0]:
                raise self._data.empty_error()
            self._data.finish()
        return plan

    def ask_early(self, save_is_due: Callable[[], bool], *, undisturbed: bool) -> None:
        """Before an update. It is `undisturbed` if the next follows it with no callback between."""
        if self._ranks.size > 1:
            data = self._data
            is_read = self._reads_early and undisturbed and data.read_early(1)
            of_data = (data.may_have_more(1), not is_read, not data.surely_has_rows(1))
            self._early_answer = self._ranks.any_later(
                lambda: (self.stop_requested, save_is_due(), *of_data)
            )

    def after_update(self, save_is_due: Callable[[], bool], *, goes_on: bool) -> bool:
        """Return whether any rank's clock says that a save is due.

        Unless the loop `goes_on`, nothing is read early: the script may change its data first.
        """
        data, early, self._early_answer = self._data, self._early_answer, None
        if self._ranks.size == 1 and data.may_have_more(0):
            self.stopping = self.stop_requested
            return save_is_due()
        stop, save, more, unread, some_idle = early() if early else _UNANSWERED
        if unread:
            is_read = self._reads_early and goes_on and data.read_early(0)
            of_data = (data.may_have_more(0), not is_read, not data.surely_has_rows(0))
            stop, save, more, unread, some_idle = self._ranks.any(
                self.stop_requested, save_is_due(), *of_data
            )
        if not more:
            data.finish()
        self.stopping, self._plan = stop, None if unread else Plan(more, not some_idle)
        return save
