"""Records a run's next updates for `xaccel compare`, and then ends the process."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Optional

import numpy as np

from xaccel.callbacks.callback import Callback
from xaccel.contract.engine import Engine, WindowItem
from xaccel.contract.metrics import Average, Metrics
from xaccel.contract.types import Settings
from xaccel.diagnostics import record
from xaccel.diagnostics.batches import BatchStatistics
from xaccel.diagnostics.outputs import OutputStatistics
from xaccel.diagnostics.parameters import ParameterStatistics
from xaccel.diagnostics.record import Record, Step
from xaccel.diagnostics.request import Request
from xaccel.errors import DataError
from xaccel.hooks import BackendHooks
from xaccel.training.recipe import Recipe
from xaccel.training.run_state import RunState

_Result = tuple[list[Optional[Metrics]], bool]
_HALVES = {"bfloat16": "bf16", "float16": "fp16"}


class Recorder(Callback):
    """One runner's. It comes between the loop and the engines only in a run that records."""

    def __init__(
        self, host: BackendHooks, device: str, request: Request, recipe: Recipe, state: RunState
    ) -> None:
        self._host, self._device, self._request = host, device, request
        self._recipe, self._state = recipe, state
        weights = host.weights(recipe.model)
        assert weights is not None
        self._weights = weights
        self._parameters = ParameterStatistics(host, host.ranks, weights)
        self._record: Record | None = None
        self._skipped = 0

    def watching(self, make_engine: Callable[[Recipe], Engine], recipe: Recipe) -> Engine:
        """The engine that `make_engine` gives, with its updates recorded."""
        engine = make_engine(recipe)
        if recipe.optimizers:
            engine.watch_gradients(self._parameters.take_gradients)
            phase = next((p.name for p in self._recipe.phases if p.step is recipe.step), "")
            recorded = functools.partial(self._run_window, engine.run_window, recipe, phase)
            engine.run_window = recorded  # type: ignore[method-assign]
        return engine

    def on_update(self, runner: object) -> None:
        if self._record and self._state.updates - self._record.start >= self._request.updates:
            self._end(f"Recorded {self._request.updates} updates in {self._request.folder}.")

    def _end(self, message: str) -> None:
        self._host.ranks.notice(message)
        raise SystemExit(0)

    def _begin(self) -> Record:
        ranks, request = self._host.ranks, self._request
        if request.owner is not None:
            self._end(f"Another runner starts to train, so the record in {request.folder} ends.")
        request.owner = self
        ranks.notice(
            f"Recording {request.updates} updates. Dropout is off, and nothing is written to "
            "checkpoints or trackers."
            + " Compiled modules are not watched one by one."
            * self._recipe.compile
        )
        dtypes = {each[1] for each in self._weights.layout().values() if each}
        kept = next((short for name, short in _HALVES.items() if name in dtypes), "fp32")
        precision = self._recipe.precision
        if precision == "fp32":
            precision = kept if self._host.capabilities.float32_products else "fp16"
        run = f"{self._device}, {self._recipe.precision}, {ranks.size} process" + "es" * (
            ranks.size > 1
        )
        run += ", sharded" * any(map(self._host.shard_count, self._weights.tensors().values()))
        run += f", accumulate={self._recipe.accumulate}" * (self._recipe.accumulate > 1)
        return Record(run, precision, kept, self._state.updates, {}, self._parameters.all(), [])

    def _run_window(
        self,
        run_window: Callable[[Iterator[WindowItem]], _Result],
        recipe: Recipe,
        phase: str,
        batches: Iterator[WindowItem],
    ) -> _Result:
        host, ranks, weights = self._host, self._host.ranks, self._weights
        self._record = self._record or self._begin()
        data, outputs, generators = BatchStatistics(), OutputStatistics(host), host.generators([])
        drew_random = False

        def watched() -> Iterator[WindowItem]:
            nonlocal drew_random
            for batch, rows, last in batches:
                if batch is not None:
                    data.add(host.to_numpy(batch), rows)
                    outputs.next_batch(rows)
                before = generators.get_state()
                yield batch, rows, last
                drew_random |= generators.get_state() != before

        self._parameters.before_step()
        with weights.without_dropout(), weights.watch_outputs(outputs.watch):
            results, applied = run_window(watched())
        if not applied:
            self._skipped += 1
            return results, applied

        counts, moments, sources = outputs.over_ranks(host.mesh.data)
        gradients, changes, after = self._parameters.after_step(list(counts))
        step = Step(
            update=self._state.updates + 1,
            phase=phase,
            skipped=self._skipped,
            loss=self._loss(results),
            batches=sorted(batch for each in ranks.share(data.batches) for batch in each),
            drew_random=ranks.any(drew_random)[0],
            batch_norms=weights.batch_norms(),
            data=data.over_ranks(host.mesh.data),
            output_counts=counts,
            output_moments=moments,
            sources=sources,
            gradients=gradients,
            changes=changes,
            weights=after,
            groups=self._groups(recipe),
        )
        self._skipped = 0
        shapes = {key: list(each[0]) for key, each in weights.layout().items() if each}
        steps = [*self._record.steps, step]
        self._record = dataclasses.replace(self._record, shapes=shapes, steps=steps)
        with ranks.failing_together(DataError):
            if ranks.is_main:
                record.write(self._request.folder, self._record)
        return results, applied

    def _loss(self, results: list[Metrics | None]) -> float:
        sums = np.zeros(2)
        for loss in (metrics["loss"] for metrics in results if metrics):
            value, count = map(float, self._host.to_numpy(tuple(loss)))
            sums += [value * count if isinstance(loss, Average) else value, count] if count else 0
        total, count = np.sum(self._host.ranks.share(sums), 0)
        return float(total / count) if count else 0.0

    def _groups(self, recipe: Recipe) -> list[Settings]:
        factory, keys, groups = self._host.optimizers, self._weights.parameter_keys(), []
        for optimizer in recipe.optimizers:
            factory.gather_state(optimizer)
            if self._host.ranks.is_main:
                state = factory.export_state(optimizer)
                for settings, group in zip(state.settings, factory.parameters(optimizer)):
                    numbers = {k: v for k, v in settings.items() if _is_numbers(v)}
                    own = [keys[id(each)] for each in group if id(each) in keys]
                    groups.append({**numbers, "optimizer": state.kind, "keys": own})
        return groups


def _is_numbers(value: object) -> bool:
    values = value if isinstance(value, (tuple, list)) else [value]
    return all(isinstance(each, (int, float)) for each in values)
