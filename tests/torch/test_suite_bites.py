"""Each backend here has one deliberate fault, and the conformance suite must find it."""

import dataclasses

import pytest
import torch

import xaccel
from xaccel.distributed.cluster import Cluster
from xaccel.plugin import Average, Request, tree
from xaccel.testing.registry import all_checks
from xaccel.testing.worker import attempt
from xaccel_torch.devices.cpu import CpuBackend
from xaccel_torch.loading.sampler import TorchSampler
from xaccel_torch.optimizers.factory import TorchOptimizers
from xaccel_torch.optimizers.state import parameters_of
from xaccel_torch.runner import TorchRunner
from xaccel_torch.training.engine import TorchEngine
from xaccel_torch.training.gradients import Gradients
from xaccel_torch.training.scaler import TorchScaler
from xaccel_torch.training.stepping import step_optimizers
from xaccel_torch.training.steps import Steps

FAULTS = []


def fault(area, slot=None):
    """Registers a class as the faulty part of a backend, with the area that must notice."""

    def register(part):
        if slot == "engine":

            def make_engine(runner, recipe):
                device, gradients = runner.backend, Gradients(runner.backend, recipe, [])
                weights = device.weights(recipe.model)
                return part(device, recipe, weights, gradients, Steps(device, weights, gradients))

            runner = type("Runner", (TorchRunner,), {"make_engine": make_engine})
            backend = type("Broken", (CpuBackend,), {"runner_class": runner})
        else:
            backend = type("Broken", (CpuBackend,), {slot: part}) if slot else part
        FAULTS.append(pytest.param(backend, area, id=part.__name__))
        return part

    return register


def clear(backend, parameters):
    for parameter in parameters:
        parameter.grad = None
    backend.end_gradients()


@fault("scaler", "scaler_class")
class NoUnscale(TorchScaler):
    def apply(self, optimizers, gradients, clip_norm):
        applied = step_optimizers(self.backend, optimizers, 1.0, clip_norm)
        clear(self.backend, parameters_of(optimizers))
        return applied


@fault("scaler", "scaler_class")
class ScheduleMovesOnASkip(TorchScaler):
    def apply(self, optimizers, gradients, clip_norm):
        applied = super().apply(optimizers, gradients, clip_norm)
        self.backend.optimizers.count_update([] if applied else optimizers)
        return applied


@fault("scaler", "scaler_class")
class OptimizersSkipSeparately(TorchScaler):
    def apply(self, optimizers, gradients, clip_norm):
        applied = [
            step_optimizers(self.backend, [each], self.value, clip_norm) for each in optimizers
        ]
        clear(self.backend, parameters_of(optimizers))
        return all(applied)


@fault("scaler", "scaler_class")
class ClipsBeforeUnscaling(TorchScaler):
    def apply(self, optimizers, gradients, clip_norm):
        return super().apply(optimizers, gradients, clip_norm and clip_norm / self.value)


@fault("runner", "engine")
class MeanOfMeans(TorchEngine):
    def __init__(self, backend, recipe, *parts):
        super().__init__(backend, recipe, *parts)
        step = self._step

        def unweighted(*arguments):
            found = step(*arguments)
            if isinstance(found["loss"], xaccel.Mean):
                found["loss"] = Average(found["loss"].total / found["loss"].count, 1)
            return found

        self._step = unweighted


@fault("processes", "engine")
class PaddedEvaluation(TorchEngine):
    def evaluate(self, batch, rows):
        padded = tree.map_leaves(lambda x: torch.cat([x, x[:1]]), batch)
        return super().evaluate(padded, rows)


@fault("runner", "engine")
class EvaluatesWithDropout(TorchEngine):
    def mode(self, training):
        return super().mode(True) if training else torch.no_grad()


@fault("runner", "engine")
class KeepsHalfAnUpdate(TorchEngine):
    def _discard(self):
        pass

    def mode(self, training):
        return torch.enable_grad() if training else super().mode(False)


@fault("precision", "engine")
class IgnoresPrecision(TorchEngine):
    def __init__(self, backend, recipe, *parts):
        super().__init__(backend, dataclasses.replace(recipe, precision="fp32"), *parts)


@fault("checkpoints", "optimizers_class")
class LosesOptimizerState(TorchOptimizers):
    def prepare_import(self, optimizer, saved):
        return lambda: None


@fault("optimizers", "optimizers_class")
class AdamWithDecoupledDecay(TorchOptimizers):
    def build(self, name, groups, implementation):
        return super().build("adamw" if name == "adam" else name, groups, implementation)


@fault("optimizers", "optimizers_class")
class SchedulesOnlyTheFirstGroup(TorchOptimizers):
    def set_rates(self, optimizer, rates):
        super().set_rates(optimizer, rates[:1])


@fault("sampler", "sampler_class")
class ForgetsItsEpoch(TorchSampler):
    def set_epoch(self, epoch):
        super().set_epoch(0)


@fault("checkpoints")
class LosesRandomState(CpuBackend):
    def host_generators(self):
        return {}


@fault("backend")
class KeepsFloat64(CpuBackend):
    def place(self, leaf):
        return torch.from_numpy(leaf.copy()) if hasattr(leaf, "flags") else leaf


@fault("loader")
class WorkersLoseTheOrder(CpuBackend):
    def map_in_workers(self, function, jobs, workers, prefetch):
        return map(function, reversed(list(jobs)))


def fails(backend_class, area, folder):
    for check in all_checks():
        if check.area == area:
            request = Request("torch-cpu", "torch", check.precision, {}, Cluster(), False)
            status, detail = attempt(check, backend_class(request), folder / "1" / check.id)
            if status == "failed":
                assert "TypeError" not in detail, "The fault itself is out of date."
                return True
    return False


@pytest.mark.parametrize(("backend_class", "area"), FAULTS)
def test_the_suite_fails_a_broken_backend(backend_class, area, tmp_path):
    assert fails(backend_class, area, tmp_path)


@pytest.mark.parametrize("area", sorted({case.values[1] for case in FAULTS}))
def test_the_same_harness_passes_the_sound_one(area, tmp_path):
    assert not fails(CpuBackend, area, tmp_path)
