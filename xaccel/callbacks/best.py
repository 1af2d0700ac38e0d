"""The checkpoint of a run's best evaluation, which holds its own score."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from xaccel.callbacks.monitor import Monitor
from xaccel.checkpoints import files, transfer
from xaccel.distributed.ranks import Ranks
from xaccel.errors import CheckpointError

if TYPE_CHECKING:
    from xaccel.training.totals import EpochResult


class Best:
    """Knows the score in `directory/best`. Every rank has the same."""

    def __init__(self, directory: Path, monitor: Monitor, ranks: Ranks) -> None:
        self.folder, self._monitor = directory / "best", monitor
        self._score = self._read_score(ranks)

    def is_beaten_by(self, result: EpochResult) -> bool:
        """Whether `result` has a better score. If so, that becomes the score to beat."""
        value = self._monitor.read(result)
        beaten = self._monitor.improves(value, self._score)
        self._score = value if beaten else self._score
        return beaten

    def _read_score(self, ranks: Ranks) -> float | None:
        if transfer.is_absent(ranks, self.folder):
            return None
        try:
            state = transfer.read(ranks, self.folder, lazily=True).validated()
        except CheckpointError as error:
            ours = ranks.from_main(files.is_checkpoint(self.folder))
            if isinstance(error, files.NewerFormatError) or not ours:
                raise CheckpointError(
                    f"{self.folder} cannot hold the best checkpoint. {error}"
                ) from error
            ranks.notice(f"The next evaluation replaces the best checkpoint. {error}")
            return None
        if self._monitor.name not in state.get("evaluation", {}):
            raise CheckpointError(
                f"{self.folder} was not chosen by {self._monitor.name!r}, and has no such value to "
                "compare with. Rename it to keep it, or delete it."
            )
        return state["evaluation"][self._monitor.name]
