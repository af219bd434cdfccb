"""One device's life: take the driver's commands in order, and run steps.

A step has a ticket, which rises. Each device computes, reports to the driver, and waits. Only when all have
reported success does the driver say `commit`; `cancel` voids every ticket up to its own, wherever it is waiting.
"""

import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparcel.graph.codec import decode_graph, pack, unpack
from sparcel.graph.errors import DeviceLostError, SparcelError
from sparcel.graph.ir import Graph
from sparcel.runtime.mailbox import CUT, DRIVER, Mailbox, Message
from sparcel.runtime.program import Event, Program
from sparcel.runtime.store import Store

# The compiler for each kind of device: from a subgraph and its peers to something with `run`.
COMPILERS: dict[str, Callable[..., Program]] = {"cpu": Program}
_IDLE_SECONDS = 1.0
_BRIEF_SECONDS = 0.001  # after a longer step a device sleeps until the commit, and the driver takes its core


class Cancelled(BaseException):
    """The driver gave up the step in progress."""


class Worker:
    """`on_room` is told whether the plans leave this device memory to spare."""

    def __init__(
        self, number: int, mailbox: Mailbox, kind: str = "cpu", on_room: Callable[[bool], None] = lambda _: None
    ) -> None:
        self._number, self._mailbox, self._compile, self._on_room = number, mailbox, COMPILERS[kind], on_room
        self._store = Store()
        self._programs: dict[int, Program | np.ndarray] = {}  # packed, until a step first needs it
        self._commands: deque[Message] = deque()
        self._values: dict[tuple[int, int], deque[Sequence[np.ndarray]]] = {}  # by ticket and key
        self._ticket = self._committed = self._cancelled = 0
        self._stopped = False
        self._events: list[Event] = []  # of the last timed step

    def serve(self) -> None:
        with np.errstate(all="ignore"):
            while not self._stopped:
                if self._commands:
                    self._obey(*self._commands.popleft())
                else:
                    self._collect(_IDLE_SECONDS)

    def send(self, peer: int, key: int, arrays: Sequence[Any]) -> None:
        self._mailbox.send(peer, ("values", self._ticket, key), arrays)

    def receive(self, peer: int, key: int) -> Sequence[np.ndarray]:
        while not (arrived := self._values.get((self._ticket, key))):
            self._check()
            self._collect(_IDLE_SECONDS)
        return arrived.popleft()

    def wait(self, timeout: float) -> None:
        """Take in messages during a step, and leave it if it has been cancelled."""
        self._check()
        self._collect(timeout)
        self._check()

    def _check(self) -> None:
        if self._stopped or self._cancelled >= self._ticket:
            raise Cancelled

    def _collect(self, timeout: float, spin: bool = True) -> None:
        for message in self._mailbox.poll(timeout, spin):
            match message[0]:
                case "values", ticket, key:
                    self._values.setdefault((ticket, key), deque()).append(message[1])
                case "commit", ticket:
                    self._committed = ticket
                case "cancel", ticket:
                    self._cancelled = ticket
                case ("stop",):
                    self._stopped = True
                case "cut", peer, cause:
                    if peer == DRIVER:
                        raise DeviceLostError(f"its link to the driver broke: {cause}")
                    self._mailbox.send(DRIVER, (CUT, peer, f"{cause}, as seen from device {self._number}"))
                case _:
                    self._commands.append(message)

    def _obey(self, header: Sequence[Any], arrays: Sequence[np.ndarray]) -> None:
        match header:
            case "run", ticket, program, updates, timed:
                self._ticket = ticket
                self._step(program, updates, timed, arrays)
                self._values = {key: waiting for key, waiting in self._values.items() if key[0] > ticket}
            case "room", has_room:
                self._on_room(has_room)
            case "load", program:
                self._programs[program] = arrays[0].copy()
            case "unload", program:
                self._programs.pop(program, None)
            case ("clear",):
                self._programs.clear()
                self._store.arrays.clear()
            case "events", ticket:
                self._ticket = ticket
                self._answer(lambda: [np.frombuffer(pack(self._events), np.uint8)])
            case "store", ticket, request, arguments:
                self._ticket = ticket
                self._answer(lambda: getattr(self._store, request)(*arguments, *arrays))

    def _step(self, number: int, updates: bool, timed: bool, feeds: Sequence[np.ndarray]) -> None:
        commits, began = [], time.time()
        options: dict[str, Any] = {}
        if timed:
            options["events"] = self._events = []

        def compute() -> list[Any]:
            outputs, commit = self._program(number).run(feeds, self._store.arrays, **options)
            commits.append(commit)
            return outputs

        try:
            if self._cancelled < self._ticket and self._answer(compute) and updates:
                answered = time.time()
                while self._committed != self._ticket:  # a commit counts even if a cancel came right behind it
                    self._check()
                    self._collect(_IDLE_SECONDS, spin=answered - began < _BRIEF_SECONDS)
                allowed = time.time()
                commits[0]()
                if timed:
                    self._events.append(("wait for commit", "wait", None, answered, allowed))
                    self._events.append(("commit", "commit", None, allowed, time.time()))
        except Cancelled:
            pass

    def _program(self, number: int) -> Program:
        program = self._programs[number]
        if isinstance(program, np.ndarray):
            graph: Graph = decode_graph(unpack(program.tobytes()))
            program = self._programs[number] = self._compile(graph, self)
        return program

    def _answer(self, work: Callable[[], Sequence[Any]]) -> bool:
        try:
            self._mailbox.send(DRIVER, (self._ticket, self._number, None), work())
        except Exception as error:
            cause = str(error) if isinstance(error, SparcelError) else traceback.format_exc(limit=-3)
            self._mailbox.send(DRIVER, (self._ticket, self._number, cause))
            return False
        return True
