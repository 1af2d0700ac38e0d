"""The contract with a backend: the tensor work that the core cannot do without a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from xaccel.arguments import choice, whole
from xaccel.contract import tree as trees
from xaccel.contract.capabilities import Capabilities
from xaccel.contract.loader_view import LoaderView
from xaccel.contract.profiling import DeviceProfiler
from xaccel.contract.randomness import Generators, NumpyRandom, PythonRandom, RandomSource
from xaccel.contract.types import Array, Batch, Dataset, Indices, Model, Tensor, Tree, Variable
from xaccel.contract.weights import Averaging, BatchNorms, Weights
from xaccel.distributed.cluster import Cluster
from xaccel.distributed.mesh import Mesh
from xaccel.distributed.ranks import Ranks, Transport
from xaccel.errors import DataError
from xaccel.optim.factory import OptimizerFactory
from xaccel.storage import HostTensor, Tiling, stored


@dataclass(frozen=True)
class Request:
    """What `get_backend` asks a spec to create."""

    name: str
    framework: str
    precision: str
    options: Mapping[str, Any]
    cluster: Cluster
    simulated: bool
    master_weights: bool = True
    deterministic: bool = False

    def settle_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """`defaults` overridden by the user's options. An unknown one is an error."""
        for key in self.options:
            choice(f"{self.name} option", key, defaults)
        return {**defaults, **self.options}


class BackendHooks(ABC):
    """What a backend implements, besides its classes, and all that the core may ask of it."""

    name: str
    framework: str
    capabilities: Capabilities
    optimizers: OptimizerFactory
    ranks: Ranks
    mesh: Mesh
    master_weights = True
    _cluster: Cluster
    _seed = 0
    _has_seed = False

    def to_numpy(self, tree: Tree) -> Tree:
        """Copy each tensor in a nested batch to a NumPy array. A sharded one needs every rank."""
        return trees.map_leaves(lambda x: self.fetch(x) if self.is_tensor(x) else x, tree)

    def generators(self, models: Iterable[Model] = (), *, host_only: bool = False) -> Generators:
        """The process's random generators, and those of `models`."""
        sources: dict[str, RandomSource] = {stored.PYTHON_RANDOM: PythonRandom()}
        sources[stored.NUMPY_RANDOM] = NumpyRandom()
        sources.update(self.host_generators())
        if not host_only:
            sources.update(self.device_generators())
        for place, weights in enumerate(filter(None, map(self.weights, models))):
            for name, source in weights.generators().items():
                sources[stored.MODEL_RANDOM.format(place=place, name=name)] = source
        return Generators(sources)

    def step_generators(self, model: Model) -> Generators:
        """For backends: `generators`, as a runner seeds them and sets them aside."""
        return self.generators([model])

    def _resolve_seed(self, seed: int | None) -> int:
        return self._seed if seed is None else whole("seed", seed, least=0)

    def _not_implemented(self, feature: str) -> NoReturn:
        self.capabilities.require(feature, self.name)
        raise NotImplementedError(
            f"{self.name} does not implement the feature {feature!r}, nor list it in its "
            "Capabilities.lacks. Its plugin must do one of the two."
        )

    @abstractmethod
    def is_tensor(self, value: object) -> bool:
        """Whether `value` is one of the framework's tensors or variables."""

    @abstractmethod
    def place(self, leaf: Tensor) -> Tensor:
        """An array or a tensor on the device, float64 as float32. Anything else as it is."""

    def keeps_float64(self) -> bool:
        """Whether `place` leaves float64 as it is after all, as the script has asked."""
        return False

    def fetch(self, tensor: Tensor) -> Array:
        """A NumPy copy of a tensor, bfloat16 as float32."""
        copy = self.to_host(tensor)
        if copy.dtype == "bfloat16":  # Its bits are the upper half of a float32's.
            return np.asarray(copy.array.astype(np.uint32) << np.uint32(16)).view(np.float32)
        if copy.dtype != copy.array.dtype.name:
            raise DataError(f"NumPy has no {copy.dtype}. Convert the tensor to float32 first.")
        return copy.array

    def set_aside(self, leaf: Tree) -> Tree:
        """Copy an output of `predict`. A small tensor may stay on the device, until `fetch_all`."""
        return self.fetch(leaf) if self.is_tensor(leaf) else leaf

    def fetch_all(self, tensors: list[Tensor]) -> list[Array]:
        """`fetch` for several small tensors. Override it to wait for the device only once."""
        return [self.fetch(tensor) for tensor in tensors]

    @abstractmethod
    def to_host(self, tensor: Tensor) -> HostTensor:
        """A copy of a tensor, bit for bit, for a checkpoint."""

    @abstractmethod
    def from_host(self, saved: HostTensor, like: Tensor) -> Tensor:
        """The reverse: a tensor where the tensor `like` is, or on the host if that is None."""

    @abstractmethod
    def assign(self, parameter: Variable, value: Tensor) -> None:
        """Copy a host tensor into a parameter that an optimizer holds."""

    @abstractmethod
    def weights(self, model: object) -> Weights | None:
        """The weights of one of the framework's models, or None for anything else."""

    @abstractmethod
    def host_generators(self) -> dict[str, RandomSource]:
        """The framework's generators that a dataset may draw from, under the framework's name."""

    def device_generators(self) -> dict[str, RandomSource]:
        """The generators that only a model draws from, under the device's name."""
        return {}

    @staticmethod
    def take(tensor: Tensor, rows: Indices) -> Tensor:
        """Rows of one of the framework's tensors. It is static because workers get it."""
        return np.asarray(tensor)[rows]

    @staticmethod
    def stack(tensors: list[Tensor]) -> Tensor:
        """The framework's tensors along a new first axis. It is static because workers get it."""
        return np.stack([np.asarray(tensor) for tensor in tensors])

    def concatenate(self, tensors: list[Tensor]) -> Tensor:
        """All their elements as one float32 vector, with NumPy's operators and `sum`.

        Override it and `histogram` together, so that `"auc"` does not wait for the device.
        """
        return np.concatenate([np.ravel(x) for x in self.to_numpy(tensors)]).astype(np.float32)

    def histogram(self, places: Tensor, weights: Tensor, size: int) -> Tensor:
        """`size` sums of `weights`, by the whole part of their `places`. A NaN's place is 0."""
        return np.bincount(np.nan_to_num(places).astype(np.int64), weights, size)

    def deliver(self, batches: Iterator[Batch], prefetch: int) -> Iterator[Batch]:
        """Each batch on the device. An accelerator may copy up to `prefetch` of them ahead."""
        return (trees.map_leaves(self.place, batch) for batch in batches)

    def make_transport(self) -> Transport:
        """What carries `ranks`' messages between the hosts. By default, TCP connections."""
        from xaccel.distributed.connections import tcp_transport  # It is slow to import.

        return tcp_transport(self._cluster)

    def gather_with_gradient(self, tensor: Tensor) -> Tensor:
        """`gather(tensor, grad=True)`."""
        self._not_implemented("gather_with_gradient")

    def needs_gradient(self, value: object) -> bool:
        """Whether `value` is a tensor whose graph is being recorded, which `gather` must keep."""
        return False

    def share_rows(self, array: Array) -> list[Array]:
        """The arrays that `gather` joins on the host. Override it so that a step may gather."""
        return self.ranks.share(array)

    def map_in_workers(
        self, function: Callable[[Tree], Tree], jobs: Iterator[Tree], workers: int, prefetch: int
    ) -> Iterator[Tree]:
        """`map(function, jobs)`, in order, run ahead by workers: by default, forked processes.

        Here and in `iterate_in_worker`, the host's generators are seeded for this loader, epoch and
        rank. A framework that gives its workers seeds takes them from there.
        """
        from xaccel.distributed import worker_pool

        return worker_pool.map_in_workers(function, jobs, workers, prefetch, self.prepare_worker)

    def iterate_in_worker(
        self, start: Callable[[], Iterator[Tree]], prefetch: int
    ) -> Iterator[Tree]:
        """The items of `start()`, read ahead by one worker: by default, a forked process."""
        from xaccel.distributed import worker_pool

        return worker_pool.iterate_in_worker(start, prefetch, self.prepare_worker)

    def prepare_worker(self) -> None:  # noqa: B027
        """Called first in each default worker, to guard what does not survive a fork."""

    def take_peak_memory(self) -> int | None:
        """The most bytes in use on the device since the last call, if it keeps count."""
        return None

    def find_non_finite(self, tensors: list[Tensor]) -> list[int]:
        """The places of those that hold a NaN or an infinity. By default, found on the host."""
        return [n for n, tensor in enumerate(tensors) if not self.to_host(tensor).is_finite()]

    def averaging(self, model: Model) -> Averaging:
        """The tensor work of `callbacks.EMA` for this model."""
        self._not_implemented("ema")

    def batch_norms(self, model: Model) -> BatchNorms | None:
        """The model's, for training on several ranks. None will do if it has none."""
        if (weights := self.weights(model)) and weights.batch_norms():
            self._not_implemented("batch_norms")
        return None

    def profiler(self) -> DeviceProfiler:
        """The device's profiler, for `callbacks.Profiler`."""
        self._not_implemented("profiler")

    def fingerprints(self, tensors: list[Tensor]) -> list[Hashable]:
        """For each, a small value that changes when it does, worked out where it is. Or None.

        `Checkpoints(frozen=False)` leaves out only the weights that have one.
        """
        if tensors:
            self._not_implemented("fingerprints")
        return []

    def shard_count(self, value: object) -> int:
        """Over how many ranks a tensor is divided, from rank 0 on. 0 for anything else.

        For such a tensor `to_host` gives a `HostSlice`, and `from_host` a tensor sharded `like` it.
        """
        return 0

    def tiling(self, value: object) -> Tiling | None:
        """Which elements of a tensor each of those ranks holds, or None for anything else."""
        return None

    def own_rows(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a tensor."""
        return tensor

    def sparse_rows(self, tensor: Tensor) -> tuple[Array, Array] | None:
        """If it is a sparse gradient: the numbers of its rows, each once, and their values."""
        return None

    def unsharded(self, tensor: Tensor) -> Tensor:
        """All of a tensor. If it is sharded, every rank must call this."""
        return tensor

    def is_stream(self, data: object) -> bool:
        """Whether `data` can only be iterated, although it has `__len__` and `__getitem__`."""
        return False

    def view_loader(self, data: Iterable[Dataset]) -> LoaderView:
        """What can be known of an iterable, which may be one of the framework's own loaders."""
        return LoaderView(data)
