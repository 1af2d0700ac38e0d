"""`TorchBackend`: all that the torch devices share."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch

import xaccel
from xaccel.plugin import (
    Array,
    Averaging,
    Batch,
    BatchNorms,
    DeviceProfiler,
    HostTensor,
    LoaderView,
    Mesh,
    Model,
    RandomSource,
    Ranks,
    Request,
    Transport,
    keras,
    note_progress,
    tree,
    wrong_framework,
)
from xaccel_torch import shards, tensors
from xaccel_torch.device import TorchDevice
from xaccel_torch.distributed.groups import Groups
from xaccel_torch.distributed.transport import transport_for
from xaccel_torch.generators import DeviceRandom, HostRandom
from xaccel_torch.loading import workers as worker_pool
from xaccel_torch.loading.data_loader import DataLoaderView
from xaccel_torch.loading.prefetch import copy_ahead
from xaccel_torch.loading.sampler import TorchSampler
from xaccel_torch.optimizers import bare_steps, replicas
from xaccel_torch.optimizers.factory import TorchOptimizers
from xaccel_torch.parallel.ddp import is_distributed
from xaccel_torch.parallel.gather import Gathers, needs_gradient
from xaccel_torch.parallel.sparse import distribute_with_tables
from xaccel_torch.placement import sharding_of
from xaccel_torch.profiler import TorchProfiler
from xaccel_torch.runner import TorchRunner
from xaccel_torch.screening import fingerprints, suspects
from xaccel_torch.sharding import empty, setup
from xaccel_torch.sharding import tables as table_setup
from xaccel_torch.sharding.gathered import gathered
from xaccel_torch.tables import exchange, layers
from xaccel_torch.training.averaging import TorchAveraging
from xaccel_torch.training.batch_norms import KerasBatchNorms, TorchBatchNorms
from xaccel_torch.training.scaled_passes import note_parameters
from xaccel_torch.training.scaler import TorchScaler

_STORED_GENERATOR = "torch"  # Checkpoints hold this name, so it must never change.
_backends: weakref.WeakSet[TorchBackend] = weakref.WeakSet()  # One for each precision, say.


class TorchBackend(TorchDevice):
    """A torch device. To add one, subclass this and set `device_type`.

    It drives the device through `torch.<device_type>`, and uses `set_device`, `is_bf16_supported`,
    streams and memory statistics only if that module has them.

    Attributes:
        optimizers_class: a subclass of `TorchOptimizers`, if the device has optimizers of its own.
    """

    sampler_class = TorchSampler
    scaler_class = TorchScaler
    runner_class = TorchRunner
    optimizers_class: ClassVar[type[TorchOptimizers]] = TorchOptimizers

    def __init__(self, request: Request) -> None:
        self.options = request.settle_options(self.option_defaults)
        if self.collectives is None and request.cluster.world_size > 1:
            raise xaccel.ConfigError(
                f"{request.name} has no collectives, so it cannot train in "
                f"{request.cluster.world_size} processes. Start one, and use accumulate for a "
                "larger batch."
            )
        self.module = getattr(torch, self.device_type)
        if request.deterministic:
            self.use_deterministic_algorithms()
        self.device = device = self.open_device(request)
        if device.type != "cpu":
            worker_pool.keep_inherited_garbage()
        capabilities, optimizers = self.detect_capabilities(), self.optimizers_class(self)
        if self.compiler != "inductor" or capabilities.saturates:
            capabilities = capabilities.without("compile_update")
        if obstacle := setup.obstacle(self.module):
            capabilities = capabilities.without(sharding=obstacle, tensor_parallel=obstacle)
        if torch.__version__ < "2.5":  # Before that, DTensor was private.
            capabilities = capabilities.without(shard_tables="Install torch 2.5 or later.")
        self.groups = Groups.join(request.cluster, self.collectives)
        super().__init__(request, device, capabilities, optimizers)
        self._side_stream: Any = None
        if (tensor := max((each.groups.tensor for each in _backends), default=1)) > 1:
            self._take_tensor_axis(tensor)
        _backends.add(self)

    def empty_weights(self) -> contextlib.AbstractContextManager[Any]:
        return empty.empty_weights()

    def shard(
        self,
        model: Model,
        *,
        weights: str | os.PathLike[str] | None = None,
        units: Iterable[Any] | None = None,
        replicas: int = 1,
        recompute: bool = False,
        branches: bool = False,
        tensor: int = 1,
        plan: Mapping[str, str] | None = None,
    ) -> Model:
        with table_setup.left_alone(self, model, weights) as weights:
            setup.shard(self, model, weights, units, replicas, recompute, branches, tensor, plan)
        return model

    def shard_tables(self, model: Model, tables: Iterable[Any] | None = None) -> Model:
        self.capabilities.require("shard_tables", self.name)
        table_setup.shard_tables(self, model, tables)
        return model

    def barrier(self) -> None:
        exchange.serve()
        super().barrier()

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        exchange.serve()
        return super().all_reduce(value, op)

    def save(self, directory: str | os.PathLike[str], objects: Mapping[str, object]) -> None:
        exchange.serve()
        super().save(directory, objects)

    def gathered(self, model: Model) -> contextlib.AbstractContextManager[Any]:
        if (weights := self.weights(model)) is None:
            raise wrong_framework(self.framework, model)
        return gathered(weights.model)

    def use_tensor_axis(self, size: int) -> None:
        for backend in _backends:
            TorchBackend._take_tensor_axis(backend, size)

    def _take_tensor_axis(self, size: int) -> None:
        def ranks_along(axis: str) -> Ranks:
            group = self.groups.along(axis, size, host=True)
            return Ranks(group.rank(), group.size(), transport_for(self._cluster, group))

        if size == self.groups.tensor:
            return
        self.groups = dataclasses.replace(self.groups, tensor=size)
        axes = (ranks_along("shard"), ranks_along("tensor")) if size > 1 else (self.ranks,)
        self.groups.along("shard", size)  # Now, while every rank is here to make it.
        self.take_mesh(Mesh(self.ranks, *axes))

    # For people who keep their own loop.

    def prepare(self, model: Model) -> Model:
        """Move `model` to the device, and return the module to call in your own loop.

        With several processes that is a DistributedDataParallel, which averages the gradients.
        A sharded model does that itself.
        """
        weights = self.weights(model)
        if weights is None:
            raise wrong_framework(self.framework, model)
        weights.move()
        trainable = [each for each in weights.model.parameters() if each.requires_grad]
        if self.master_weights:
            weights.widen(trainable)
        if weights.model.training:  # A model that is itself in eval mode may be a teacher.
            weights.set_training_modes(trainable)
        note_parameters(weights.model.parameters())
        layers.adopt_bags(self, layers.sparse_layers(weights.model))
        if self.world_size > 1 and (sharded := sharding_of(weights.model)):
            sharded.get_ready([])
        elif self.world_size > 1 and not is_distributed(model):
            if any(map(torch.nn.parameter.is_lazy, model.parameters())):
                raise xaccel.ConfigError(
                    "A lazy module has no weights to share yet. Call the model once before prepare."
                )
            model = distribute_with_tables(self, model)
        if self.world_size > 1:
            replicas.note_prepared(weights.model.parameters())
            bare_steps.watch_all(self)
        self.split_random_streams(model)
        return model

    def no_sync(self, model: Model) -> contextlib.AbstractContextManager[Any]:
        self.capabilities.require("no_sync", self.name)
        if (weights := self.weights(model)) is None:
            raise wrong_framework(self.framework, model)
        # A sharded model has no room for whole gradients. Reducing each batch's gives the same sum.
        if self.world_size > 1 and not (is_distributed(model) or sharding_of(weights.model)):
            raise xaccel.ConfigError(
                "no_sync needs the model that backend.prepare returned, not the one that it was "
                "given. Write model = backend.prepare(model), and call that one."
            )
        return self._without_sync(model) if is_distributed(model) else contextlib.nullcontext()

    @contextlib.contextmanager
    def _without_sync(self, model: Model) -> Iterator[None]:
        before, self.syncs_gradients = self.syncs_gradients, False
        try:
            with model.no_sync():
                yield
        finally:
            self.syncs_gradients = before

    def gather(self, array: Any, *, grad: bool | None = None) -> Any:
        gather = super().gather
        if torch.compiler.is_compiling():  # What the ranks tell each other cannot be traced.
            gather = torch.compiler.disable(gather)
        return gather(array, grad=grad)

    gather.__doc__ = xaccel.Backend.gather.__doc__

    def autocast(self, precision: str | None = None) -> contextlib.AbstractContextManager[Any]:
        """The scope for the forward pass and the loss, in the backend's precision by default."""
        precision = self.precision if precision is None else self.capabilities.resolve(precision)
        if not torch.compiler.is_compiling():
            note_progress()
        if torch.is_grad_enabled():
            self.begin_gradients()
        return tensors.autocast(self.device_type, precision)

    # The core's hooks.

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def place(self, leaf: Batch) -> Batch:
        if type(leaf) is not torch.Tensor or leaf.dtype in tensors.NARROWER:
            leaf = tensors.narrowed(leaf, self.has_float64)
        if isinstance(leaf, torch.Tensor):
            return leaf if leaf.device == self.device else leaf.to(self.device)
        moved = leaf.to(self.device) if tree.moves_itself(leaf) else None
        return leaf if moved is None else moved  # Some move in place.

    def set_aside(self, leaf: Batch) -> Batch:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.is_cpu or leaf.device != self.device or not tensors.is_small(leaf):
            return tensors.fetch(leaf)
        return leaf.detach().clone()

    def keeps_float64(self) -> bool:
        return self.has_float64 and torch.get_default_dtype() == torch.float64

    def from_host(self, saved: HostTensor, like: Any) -> torch.Tensor:
        if shards.count(like):
            rows = tensors.own_slice(saved, like)
            sharded: torch.Tensor = shards.from_local(rows.to(like.device), like)
            return sharded
        tensor = tensors.from_host(saved)
        return tensor if like is None else tensor.to(like.device)

    def assign(self, parameter: Any, value: Any) -> None:
        shards.local(parameter).detach().copy_(shards.local(value))

    def find_non_finite(self, tensors: list[torch.Tensor]) -> list[int]:
        return [n for n in suspects(tensors) if not self.to_host(tensors[n]).is_finite()]

    def averaging(self, model: Model) -> Averaging:
        return TorchAveraging()

    def batch_norms(self, model: Model) -> BatchNorms:
        weights = self.weights(model)
        assert weights is not None
        return (KerasBatchNorms if keras.is_keras(model) else TorchBatchNorms)(self, weights)

    def profiler(self) -> DeviceProfiler:
        return TorchProfiler(self.device_type)

    def fingerprints(self, tensors: list[torch.Tensor]) -> list[Hashable]:
        return fingerprints(tensors)

    def make_transport(self) -> Transport:
        return transport_for(self._cluster, self.groups.host)

    def gather_with_gradient(self, tensor: Any) -> torch.Tensor:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            given = "a sparse one" if self.is_tensor(tensor) else f"this {type(tensor).__name__}"
            raise xaccel.ConfigError(
                f"gather with grad=True needs a dense tensor, not {given}. Convert it, or leave "
                "out grad."
            )
        rows: torch.Tensor = torch.atleast_1d(tensor)
        return self._gathers().join(rows) if self.world_size > 1 else rows.clone()

    def share_rows(self, array: Array) -> list[Array]:
        return self._gathers().share(array)

    def _gathers(self) -> Gathers:
        return Gathers.current or Gathers(self)

    def host_generators(self) -> dict[str, RandomSource]:
        return {_STORED_GENERATOR: HostRandom()}

    def device_generators(self) -> dict[str, RandomSource]:
        return {self.device_type: DeviceRandom(self.device)}

    def deliver(self, batches: Iterator[Batch], prefetch: int) -> Iterator[Batch]:
        if not hasattr(self.module, "Stream"):
            return super().deliver(batches, prefetch)
        if self._side_stream is None:  # One for all passes: memory is cached for each stream.
            self._side_stream = self.module.Stream(self.device)
        return copy_ahead(
            batches, prefetch, self.device, self._side_stream, self.place, self.has_float64
        )

    def is_stream(self, data: object) -> bool:
        return isinstance(data, torch.utils.data.IterableDataset)

    def view_loader(self, data: Iterable[Any]) -> LoaderView:
        if isinstance(data, torch.utils.data.DataLoader):
            return DataLoaderView(data)
        return LoaderView(data)

    def map_in_workers(
        self, function: Callable[[Any], Any], jobs: Iterator[Any], workers: int, prefetch: int
    ) -> Iterator[Batch]:
        return worker_pool.map_in_workers(function, jobs, workers, prefetch)

    def iterate_in_worker(
        self, start: Callable[[], Iterator[Any]], prefetch: int
    ) -> Iterator[Batch]:
        return worker_pool.iterate_in_worker(start, prefetch)

    needs_gradient = staticmethod(needs_gradient)
    shard_count = staticmethod(shards.count)
    tiling = staticmethod(shards.tiling)
    own_rows = staticmethod(shards.local)
    sparse_rows = staticmethod(tensors.sparse_rows)
    unsharded = staticmethod(shards.unsharded)
    fetch = staticmethod(tensors.fetch)
    fetch_all = staticmethod(tensors.fetch_all)
    to_host = staticmethod(tensors.to_host)
    take = staticmethod(tensors.take)
    stack = staticmethod(tensors.stack)
    concatenate = staticmethod(tensors.concatenate)
    histogram = staticmethod(tensors.histogram)
