"""What Session and Job are built on: devices that hold state, and run one planned graph after another."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparcel.cluster.checkpoint_file import CheckpointFile, Choices, Record, write_checkpoint
from sparcel.cluster.checkpoint_folder import Folder, open_checkpoint
from sparcel.cluster.cluster import Cluster, as_cluster
from sparcel.cluster.dispatcher import Dispatcher
from sparcel.cluster.fit_calls import FitCalls
from sparcel.cluster.forks import this_process
from sparcel.cluster.programs import Computation, Loaded, Programs
from sparcel.cluster.recovery import Checkpoints, Recovery
from sparcel.cluster.timeline import Events
from sparcel.cluster.variables import Variables, first_sources
from sparcel.graph.codec import unpack
from sparcel.graph.errors import DeviceLostError, FormatError, SparcelError, StepError, warn
from sparcel.graph.feeds import RANDOM_KEY
from sparcel.graph.initializers import Initializer
from sparcel.graph.ops.random import checked_seed, derive_key
from sparcel.graph.schedules import rate_at
from sparcel.partition.plan import Plan
from sparcel.partition.strategy import Strategy, check_patterns

T = TypeVar("T")
_PIPELINE_DEPTH, _KEPT_FUNCTIONS = 8, 64


class Request(NamedTuple):
    """`applied` gets the result together with the commit, before any checkpoint or interrupt."""

    computation: Computation
    feeds: Mapping[str, np.ndarray]
    applied: Callable[[Any], None] | None = None
    part: int = 0  # its number among the batches that are read between two steps, so that each has its own draws


class _Flight:
    loaded: Loaded
    feeds: Mapping[str, np.ndarray]

    def __init__(self, request: Request, timed: bool = False) -> None:
        self.request, self.timed, self.ticket = request, timed, 0


def _keep_freed_memory() -> None:
    """Or glibc would return the larger batches and buffers after each step. The user's own settings still stand.

    It keeps up to twice the largest block that it has seen freed, of those under 32 MiB. This one is never touched.
    """
    np.empty(31 << 20, np.uint8)


class Engine:
    def __init__(
        self,
        initial: Mapping[str, np.ndarray | Initializer],
        devices: int | Cluster | None,
        strategy: Strategy | None,
        seed: int,
        checkpoints: Checkpoints | None = None,
        optional: Iterable[str] = (),
    ) -> None:
        self.strategy, self.seed = strategy or Strategy(), checked_seed(seed)
        check_patterns(self.strategy, initial)
        self.steps = 0
        self._leads: dict[str, int] = {}  # of counters over `steps`; known while each step adds one to them
        self.plan: Plan | None = None
        self._locks = {os.getpid(): threading.RLock()}
        self._resumed = False  # from the job's own folder, with no step since
        self._restored = False  # by hand, likewise
        self.fit_calls = FitCalls(remembers=checkpoints is not None)
        self.recovery: Recovery | None = None
        self._computations: dict[tuple[Hashable, Hashable], Computation] = {}  # the latest used is the last
        _keep_freed_memory()
        with ExitStack() as held:
            if checkpoints is not None:
                self.recovery = held.enter_context(closing(Recovery(checkpoints, first_sources(initial))))
            self.cluster = as_cluster(devices)
            if self.cluster is not devices:
                held.enter_context(self.cluster)
            owner = this_process() if self.recovery or self.cluster._provider else None  # a fork shares no threads
            self.dispatcher = held.enter_context(closing(Dispatcher(self.cluster, owner)))
            self.variables = Variables(self.dispatcher, initial, optional)
            self._programs = Programs(self.dispatcher, self.variables, self.strategy)
            if self.recovery and (newest := self.recovery.newest()):
                self._resume(newest)
            self.close = weakref.finalize(self, held.pop_all().close)

    @property
    def lock(self) -> threading.RLock:
        """Threads take turns, a request at a time. A forked process has its own, since it lacks the holder's thread."""
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())

    def cached(self, function: Hashable, signature: Hashable, make: Callable[[], Computation]) -> Computation:
        with self.lock:
            known = self._computations.pop((function, signature), None)
            self._computations[function, signature] = found = known or make()
            if not known:
                self._forget_oldest()
        return found

    def _forget_oldest(self) -> None:
        """A step with ragged weights takes two computations. A function keeps alive whatever it has captured."""
        newest = [*reversed(self._computations)][: 2 * self._programs.kept]
        functions = {*islice(dict.fromkeys(function for function, _ in newest), _KEPT_FUNCTIONS)}
        self._computations = {key: self._computations[key] for key in reversed(newest) if key[0] in functions}

    def run(self, request: Request) -> Any:
        return self._advance([_Flight(request)])

    def timed(self, request: Request) -> tuple[Any, Events]:
        """Like `run`, with what each device did and when."""
        flight = _Flight(request, timed=True)
        with self.lock:
            result = self._advance([flight])
            ticket = self.dispatcher.submit("events", dict.fromkeys(flight.loaded.inputs, ((), ())))
            answers = self.dispatcher.finish(ticket)
        return result, {self.dispatcher.names[k]: list(unpack(answers[k][0].tobytes())) for k in sorted(answers)}

    def stream(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Like `run` on each, but the next is fed while this one runs.

        A request is applied only when its result is asked for, so between results the state is what they say.
        """
        flights, window = (_Flight(request) for request in requests), deque[_Flight]()
        failure: Exception | None = None  # it waits until all before it has been run
        for position in count(1):
            try:
                while len(window) < self._depth(window) and (flight := next(flights, None)):
                    window.append(flight)
            except Exception as error:
                failure = error
            if not window:
                break
            try:
                result = self._advance(window)
            except StepError as error:
                taken = " and ".join(f"batch {position + k}" for k in range(len(window)))
                raise StepError(f"{error}. No state changed; taken and not applied, counting from 1: {taken}") from None
            window.popleft()
            yield result
        if failure is not None:
            raise failure

    def random_key(self, step: int, part: int = 0) -> np.ndarray:
        return np.array(derive_key(self.seed, step, part) if part else derive_key(self.seed, step))

    def read(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self._surviving(partial(self.variables.read, name, ids))

    def write(self, name: str, ids: np.ndarray, rows: np.ndarray) -> None:
        self._warn_if_resumed()
        with self.lock:
            self._leads.pop(name, None)
            if self.recovery:  # first, since writing twice does no harm
                self.dispatcher.check_owner()
                self.recovery.journal.add(name, {"ids": ids, "rows": rows})
                self.recovery.due |= self._restored  # a rerun would skip this set-up, and find only the restore
            self._surviving(partial(self.variables.write, name, ids, rows))

    def save(self, path: str | os.PathLike[str]) -> None:
        if self.recovery and Path(path).resolve() == self.recovery.folder.path:
            return self.checkpoint()
        with closing(Folder(path)) as folder:
            self._publish(folder, keep=1)

    def checkpoint(self) -> None:
        """Save to the job's own folder, which a recovery then starts from."""
        assert self.recovery
        with self.lock:
            path = self._publish(self.recovery.folder, self.recovery.options.keep)
            with self.dispatcher.shield:
                self.recovery.rebase(path)

    def restore(self, path: str | os.PathLike[str], grow: bool, resume: bool) -> None:
        self._warn_if_resumed()
        self._adopt(open_checkpoint(path), grow)
        self.fit_calls.restored(resume)
        self._restored = True
        self.checkpoint_soon()  # or a restart would go back to the state before this one

    def _resume(self, file: CheckpointFile) -> None:
        try:
            self._adopt(file, grow=False)
        except FormatError as error:
            way_out = "restore() if its tables only grew, and else its first values from sp.read_checkpoint()"
            raise FormatError(f"{error}. A changed model needs a new folder in checkpoints=, and {way_out}") from None
        self._resumed = self.steps > 0

    def _warn_if_resumed(self) -> None:
        if self._resumed:
            self._resumed = False
            warn(f"this overwrites state that was resumed at step {self.steps}; put set-up under `if not job.steps:`")

    def _adopt(self, file: CheckpointFile, grow: bool) -> None:
        sources, record = self.variables.sources_in(file, grow), file.record
        has_grown = any(saved.shape != self.variables.all[name].shape for name, saved in file.types.items())
        with self.lock, self.dispatcher.shield:
            if self.dispatcher.has_lost_a_device():
                self.dispatcher.restart()
            self._programs.reset(sources)
            self._programs.inherited = Choices() if has_grown else record.choices
            self.steps, self.seed = record.steps, record.seed
            self.fit_calls.expect(record.positions)
            self._leads = {}
            if self.recovery:
                self.recovery.rebase(sources)

    def _publish(self, folder: Folder, keep: int) -> Path:
        def publish() -> Path:
            self.dispatcher.check()
            record = Record(self.steps, self.seed, self.fit_calls.recorded(), self._programs.choices())
            write = partial(write_checkpoint, record=record, types=self.variables.all, blocks=self.variables.stream)
            return folder.publish(self.steps, write, keep)

        return self._surviving(publish)

    def _surviving(self, work: Callable[[], T]) -> T:
        with self.lock:
            if self.recovery:
                return self.recovery.surviving(self._programs, work)
            try:
                return work()
            except DeviceLostError as error:
                way_out = "restore() a saved one, or give the job checkpoints="
                raise DeviceLostError(f"{error}. Its state is gone: {way_out}") from None

    def _advance(self, window: Sequence[_Flight]) -> Any:
        """The result of the first request. Those behind it are started."""
        recovery = self.recovery if window[0].request.computation.is_step else None
        if recovery and (recovery.due or recovery.journal.full):
            self.checkpoint()
        result = self._surviving(partial(self._attempt, window))
        if recovery:
            self._resumed = self._restored = False
            self._checkpoint_if_due()
        return result

    def checkpoint_soon(self) -> None:
        """Now if it can, and else before the next step."""
        if self.recovery:
            self.recovery.due = True
            self._checkpoint_if_due()

    def _checkpoint_if_due(self) -> None:
        """What has just been done stands even if this fails. The next step then tries again, before it does more."""
        try:
            if self.recovery and self.recovery.due:
                self.checkpoint()
        except SparcelError as error:
            warn(f"{error}. The next step tries again")

    def _attempt(self, window: Sequence[_Flight]) -> Any:
        starting, dispatcher, flight = self._prepared(window), self.dispatcher, window[0]
        request, loaded, computation = flight.request, flight.loaded, flight.request.computation
        with dispatcher.shield:  # the commit and all that records it go together
            for new in starting:
                new.ticket = self._programs.submit(new.loaded, new.feeds, new.timed)
            answers = dispatcher.finish(flight.ticket, loaded.updates, loaded.spares_a_core)
            if computation.is_step:
                self.steps, self.plan = self.steps + 1, loaded.plan
                self._leads = {name: lead for name, lead in self._leads.items() if name in computation.counters}
                if self.recovery:
                    self.recovery.due |= self.steps % self.recovery.options.every == 0
                    if loaded.updates:
                        self.recovery.journal.add(computation, flight.feeds)
            result = computation.finish([answers[device][k].copy() for device, k in loaded.outputs])
            if request.applied:
                request.applied(result)
        return result

    def _depth(self, window: Sequence[_Flight]) -> int:
        stateless = window and not window[0].request.computation.graph.updates
        return _PIPELINE_DEPTH if stateless and self.strategy.objective == "throughput" else 2

    def _prepared(self, window: Sequence[_Flight]) -> list[_Flight]:
        """Those to start: new requests, and those that gave way to something else in between."""
        first, *later = window
        step, before, starting = self.steps, first.request.computation, []
        if first.ticket not in self.dispatcher.open:
            self.dispatcher.cancel()
            first.loaded = self._programs.load(before)
            first.feeds = self._feeds(first.request, step)
            starting.append(first)
        for flight in later:
            step, computation = step + before.is_step, flight.request.computation
            if flight.ticket not in self.dispatcher.open:
                if computation not in self._programs.loaded or computation.counters - before.counters:
                    break  # planning may fail or move variables, and a counter must be read, so it waits its turn
                if not self._prepare_ahead(flight, step):
                    return self._prepared([first])
                starting.append(flight)
            before = computation
        return starting

    def _prepare_ahead(self, flight: _Flight, step: int) -> bool:
        """False if a schedule fails or reads the state, and so must wait its turn."""
        flight.loaded, last = self._programs.load(flight.request.computation), self.dispatcher.last
        try:
            flight.feeds = self._feeds(flight.request, step)
        except Exception:
            return False
        return self.dispatcher.last == last

    def _feeds(self, request: Request, step: int) -> dict[str, np.ndarray]:
        feeds = dict(request.feeds)
        for name, (schedule, counter) in request.computation.per_step.items():
            feeds.setdefault(name, np.array(rate_at(schedule, step + (self._lead(counter.name) if counter else 0))))
        if RANDOM_KEY in request.computation.graph and RANDOM_KEY not in feeds:
            feeds[RANDOM_KEY] = self.random_key(step, request.part)
        return feeds

    def _lead(self, counter: str) -> int:
        if counter not in self._leads:
            self._leads[counter] = int(self.variables.read(counter, np.zeros(1, np.int64))[0]) - self.steps
        return self._leads[counter]
