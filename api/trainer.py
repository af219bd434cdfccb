"""Training a loss with an optimiser: a Job whose step is written for you."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparcel.batches import Batches, example_count
from sparcel.cluster.cluster import Cluster
from sparcel.cluster.session import Runner
from sparcel.graph import tree
from sparcel.graph.errors import TraceError
from sparcel.graph.gradients import value_and_grad
from sparcel.graph.initializers import Initializer
from sparcel.job import Job
from sparcel.optim import Optimizer, Rule, clip_by_global_norm
from sparcel.partition.strategy import Strategy
from sparcel.progress import Progress


@dataclass
class History:
    """`loss` has a value for each step, and `validation` one for each epoch."""

    loss: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)


class Trainer(Runner):
    """Minimises `loss(params, batch)`. With `state`, it is `loss(params, state, batch) -> (loss, new_state)`."""

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Any,
        optimizer: Optimizer,
        *,
        state: Any = None,
        clip_norm: float | None = None,
        devices: int | Cluster | None = None,
        strategy: Strategy | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TraceError(f"the optimizer must be one of sp.optim's, such as sp.optim.SGD(0.1); got {optimizer!r}")
        self._model = _Model(loss, optimizer, clip_norm, has_state=state is not None)
        whole = {"params": params, "state": state, "optimizer": optimizer.init(_described(params, optimizer, seed))}
        self._job = _TrainingJob(self._model.step, whole, devices=devices, strategy=strategy, seed=seed)
        self._engine = self._job._engine

    @property
    def steps(self) -> int:
        """How many steps have been applied."""
        return self._job.steps

    @property
    def params(self) -> Any:
        """The parameters' tree, with a handle for each leaf."""
        return self._job.state["params"]

    @property
    def state(self) -> Any:
        """The tree of the loss's state, with a handle for each leaf."""
        return self._job.state["state"]

    def step(self, batch: Any) -> float:
        """Apply one step, and give the loss before it."""
        return float(self._job.step(batch))

    def run(self, batches: Iterable[Any]) -> Iterator[float]:
        """Each step's loss. It takes one batch ahead, and applies it only when its loss is asked for."""
        return (float(loss) for loss in self._job.run(batches))

    def apply(self, fn: Callable[..., Any], batch: Any) -> Any:
        """`fn(params, batch)`, or `fn(params, state, batch)`, computed on the devices."""
        return self._job.apply(_Reading(fn, self._model.has_state), batch)

    def predict(self, fn: Callable[..., Any], data: Any, *, batch_size: int | None) -> Any:
        """`apply` on each batch of `data`, joined along the first axis."""
        results = list(self._applied(fn, Batches(data, batch_size).epoch(0)))
        if not results:
            raise TraceError("the data has no batches to predict for")
        parts = [tree.flatten(result) for result in results]
        return tree.map_paths(lambda path, _: np.concatenate([np.atleast_1d(part[path]) for part in parts]), results[0])

    def fit(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        shuffle: bool = True,
        validation: Any = None,
        callbacks: Sequence[Callable[["Trainer", History], bool | None]] = (),
    ) -> History:
        """Train on a tree of arrays, or on a function from the epoch to its batches.

        After each epoch come the mean loss on `validation`, then each `callback(trainer, history)`; `True` stops.
        """
        if not hasattr(epochs, "__index__") or epochs < 0:
            raise TraceError(f"epochs must be a whole number that is not negative, not {epochs!r}")
        training, history = Batches(data, batch_size, shuffle, self._engine.seed), History()
        held_out = None if validation is None else Batches(validation, batch_size)
        with Progress(training.count and training.count * epochs, epochs) as progress:
            for epoch in range(epochs):
                for loss, examples in _counted(self.run, training.epoch(epoch)):
                    history.loss.append(loss)
                    progress.advance(epoch, loss, examples)
                progress.show()
                if held_out:
                    history.validation.append(self._mean_loss(held_out.epoch(epoch)))
                if any([callback(self, history) for callback in callbacks]):  # noqa: C419 (each one runs)
                    break
        return history

    def _applied(self, fn: Callable[..., Any], batches: Iterable[Any]) -> Iterator[Any]:
        reading = _Reading(fn, self._model.has_state)
        return self._engine.stream(self._job._request(reading, batch, is_step=False) for batch in batches)

    def _mean_loss(self, batches: Iterable[Any]) -> float:
        found = list(_counted(lambda given: self._applied(self._model.loss_only, given), batches))
        if not found:
            raise TraceError("the validation data has no batches")
        return float(np.average([float(loss) for loss, _ in found], weights=[examples for _, examples in found]))


def _counted(run: Callable[[Iterable[Any]], Iterable[Any]], batches: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    """Each result with the size of its batch."""
    sizes: deque[int] = deque()

    def noted(batch: Any) -> Any:
        sizes.append(example_count(batch))
        return batch

    return ((result, sizes.popleft()) for result in run(map(noted, batches)))


@dataclass(frozen=True, eq=False)
class _Model:
    loss: Callable[..., Any]
    optimizer: Optimizer
    clip_norm: float | None
    has_state: bool

    def step(self, whole: Mapping[str, Any], batch: Any) -> tuple[Any, Any]:
        params, state = whole["params"], whole["state"]
        if self.has_state:
            (loss, state), grads = value_and_grad(self.loss, has_aux=True)(params, state, batch)
        else:
            loss, grads = value_and_grad(self.loss)(params, batch)
        if self.clip_norm is not None:  # frozen parameters have no part in the norm
            trained = {path: grad for path, grad in tree.flatten(grads).items() if path in whole["optimizer"]["slots"]}
            grads = tree.unflatten(grads, tree.flatten(grads) | clip_by_global_norm(trained, self.clip_norm))
        params, slots = self.optimizer.update(params, grads, whole["optimizer"])
        return {"params": params, "state": state, "optimizer": slots}, loss

    def loss_only(self, *arguments: Any) -> Any:
        return self.loss(*arguments)[0] if self.has_state else self.loss(*arguments)


@dataclass(frozen=True)
class _Reading:
    """A user's function on the job's whole state. Equal for the same function, so that its trace is reused."""

    fn: Callable[..., Any]
    has_state: bool

    def __call__(self, whole: Mapping[str, Any], batch: Any) -> Any:
        return self.fn(whole["params"], whole["state"], batch) if self.has_state else self.fn(whole["params"], batch)


class _TrainingJob(Job):
    """Variables go by their paths in the user's own trees, and each slot follows its parameter."""

    def __init__(self, step: Callable[..., Any], whole: Mapping[str, Any], **options: Any) -> None:
        params, state = tree.flatten(whole["params"]), tree.flatten(whole["state"])
        self._renamed = {tree.join("params", path) if path else "params": path or "params" for path in params}
        self._renamed |= {f"state/{path}": path for path in state if path and path not in params}
        self._follows = {"optimizer/step": "optimizer/step"} | {
            slot: path or "params"
            for path, slots in whole["optimizer"]["slots"].items()
            for slot in tree.flatten(slots, f"optimizer/slots/{path}")
        }
        super().__init__(step, whole, **options)

    def _name(self, path: str) -> str:
        return self._renamed.get(path, path)

    def _variable_attrs(self, name: str) -> Mapping[str, Any]:
        return {"follows": self._follows[name]} if name in self._follows else {}


def _described(params: Any, optimizer: Optimizer, seed: int) -> Any:
    """Initialisers in place of arrays, so that slots come back as initialisers and only the devices hold them."""

    def describe(path: str, leaf: Any) -> Any:
        if isinstance(leaf, Initializer):
            return leaf.keyed(int(seed), path or "params")
        array = np.asarray(leaf)
        # A user's rule may read the values.
        return (
            array
            if isinstance(optimizer._rule_for(path, array), Rule)
            else Initializer("full", array.shape, array.dtype)
        )

    return tree.map_paths(describe, params)
