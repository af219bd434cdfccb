"""Training a loss with an optimiser: a Job whose step is written for you."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparcel.batches import Batches
from sparcel.cluster.checkpoint_file import Position
from sparcel.cluster.cluster import Cluster
from sparcel.cluster.recovery import Checkpoints
from sparcel.cluster.runner import Runner
from sparcel.graph import tree
from sparcel.graph.arguments import Arguments
from sparcel.graph.errors import TraceError, warn
from sparcel.optim import Optimizer
from sparcel.partition.strategy import Strategy
from sparcel.progress import Progress
from sparcel.training_job import Model, TrainingJob, described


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
        checkpoints: Checkpoints | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TraceError(f"the optimizer must be one of sp.optim's, such as sp.optim.SGD(0.1); got {optimizer!r}")
        if not tree.flatten(params):
            warn("params holds no array, so nothing will be trained")
        if whole_numbers := [path for path, leaf in tree.flatten(params).items() if type(leaf) is int]:
            warn(f"the params {whole_numbers[:8]} are integers, which are not trained; write 0.0 in place of 0")
        self._model = Model(loss, optimizer, clip_norm, has_state=state is not None)
        whole = {"params": params, "state": state, "optimizer": optimizer.init(described(params, optimizer, seed))}
        self._job = TrainingJob(
            self._model.step, whole, devices=devices, strategy=strategy, checkpoints=checkpoints, seed=seed
        )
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
        return self._job.apply(self._model.reading(fn), batch)

    def timeline(self, batch: Any, path: str | os.PathLike[str]) -> float:
        """Apply one step, give its loss, and write what each device did when, in the Chrome trace format."""
        return float(self._job.timeline(batch, path))

    def predict(self, fn: Callable[..., Any], data: Any, *, batch_size: int | None) -> Any:
        """`apply` on each batch of `data`, joined along the first axis."""
        results = list(self._applied(fn, Batches(data, batch_size).taken_apart(0)))
        if not results:
            raise TraceError("the data has no batches to predict for")
        parts = [tree.flatten(result) for result in results]
        if odd := {path for part in parts for path in part.keys() ^ parts[0].keys()}:
            raise ValueError(f"predict joins the batches' results, but only some have {sorted(odd)}")
        return tree.map_paths(lambda path, _: _joined(path, [np.atleast_1d(part[path]) for part in parts]), results[0])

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
        If a checkpoint was taken during the same call, it goes on from there, with the history so far.
        """
        if not hasattr(epochs, "__index__") or epochs < 0:
            raise TraceError(f"epochs must be a whole number that is not negative, not {epochs!r}")
        if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
            raise TraceError(f"callbacks must be a list of functions, not {callbacks!r}")
        training = Batches(data, batch_size, shuffle, self._engine.seed)
        held_out = None if validation is None else Batches(validation, batch_size)
        identity = f"{batch_size} {shuffle} {training.fingerprint()}"
        with self._engine.fit_calls.call(identity, self._engine.checkpoint_soon) as (position, over):
            history, first = History(list(position.loss), list(position.validation)), position.epoch
            with Progress(training.count and training.count * epochs, epochs, len(history.loss)) as progress:
                for epoch in range(first, first if over else epochs):
                    # The step at which an epoch begins seeds its order, so that another call gets another.
                    batches = training.taken_apart(epoch, position.batch, max(0, self.steps - position.batch))
                    for loss, examples in _counted(lambda given: self._tracked(given, position), batches):
                        history.loss.append(float(loss))
                        progress.advance(epoch, float(loss), examples)
                    if not position.batch:
                        warn(f"epoch {epoch} has no batches; a function must give a new iterator for each epoch")
                    scores = [self._mean_loss(held_out.taken_apart(epoch))] if held_out else []
                    history.validation += scores
                    progress.end_epoch(*scores)
                    position.epoch, position.batch, position.validation = epoch + 1, 0, position.validation + scores
                    answers = [callback(self, history) for callback in callbacks]
                    if any(answer is True or answer is np.True_ for answer in answers):
                        position.stopped = True
                        break
        return history

    def _tracked(self, batches: Iterable[Arguments], position: Position) -> Iterator[Any]:
        """Like `run`, with a position that moves at each commit, so that any checkpoint holds the right one."""

        def applied(loss: Any) -> None:
            self._engine.fit_calls.advance(position, float(loss))

        requests = (self._job._request(self._model.step, batch, is_step=True) for batch in batches)
        return self._engine.stream(request._replace(applied=applied) for request in requests)

    def _applied(self, fn: Callable[..., Any], batches: Iterable[Arguments]) -> Iterator[Any]:
        reading = self._model.reading(fn)
        requests = (self._job._request(reading, batch, is_step=False) for batch in batches)
        return self._engine.stream(request._replace(part=k) for k, request in enumerate(requests))

    def _mean_loss(self, batches: Iterable[Arguments]) -> float:
        found = list(_counted(lambda given: self._applied(self._model.loss_only, given), batches))
        if not found:
            raise TraceError("the validation data has no batches")
        return float(np.average([float(loss) for loss, _ in found], weights=[examples for _, examples in found]))


def _joined(path: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    if other := next((part.shape for part in parts if part.shape[1:] != parts[0].shape[1:]), None):
        shapes = f"{path or 'the result'} has the shape {parts[0].shape} in one batch and {other} in another"
        raise ValueError(f"predict joins along the first axis, but {shapes}; put the examples first, or use apply()")
    return np.concatenate(parts)


def _counted(run: Callable[[Iterable[Any]], Iterable[Any]], batches: Iterable[Arguments]) -> Iterator[tuple[Any, int]]:
    """Each result with the size of its batch."""
    sizes: deque[int] = deque()

    def noted(batch: Arguments) -> Arguments:
        sizes.append(batch.example_count())
        return batch

    return ((result, sizes.popleft()) for result in run(map(noted, batches)))
