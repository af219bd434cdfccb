"""One device's life: take the driver's commands in order, and run steps.

A step has a ticket, which rises. Each device computes, reports to the driver, and waits. Only when all have
reported success does the driver say `commit`; `cancel` voids every ticket up to its own, wherever it is waiting.
"""

import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparcel.graph.codec import decode_graph, unpack
from sparcel.graph.errors import SparcelError
from sparcel.graph.ir import Graph
from sparcel.runtime.mailbox import DRIVER, Mailbox, Message
from sparcel.runtime.program import Program
from sparcel.runtime.store import Store

# The compiler for each kind of device: from a subgraph and its peers to something with `run`.
COMPILERS: dict[str, Callable[..., Program]] = {"cpu": Program}
_IDLE_SECONDS = 1.0


class Cancelled(BaseException):
    """The driver gave up the step in progress."""


class Worker:
    def __init__(self, number: int, mailbox: Mailbox, kind: str = "cpu") -> None:
        self._number, self._mailbox, self._compile = number, mailbox, COMPILERS[kind]
        self._store = Store()
        self._programs: dict[int, Program | np.ndarray] = {}  # packed, until a step first needs it
        self._commands: deque[Message] = deque()
        self._values: dict[tuple[int, int], deque[Sequence[np.ndarray]]] = {}  # by ticket and key
        self._ticket = self._committed = self._cancelled = 0
        self._stopped = False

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
            self.wait(_IDLE_SECONDS)
        return arrived.popleft()

    def wait(self, timeout: float) -> None:
        """Take in messages during a step, unless it has been cancelled."""
        if self._stopped or self._cancelled >= self._ticket:
            raise Cancelled
        self._collect(timeout)

    def _collect(self, timeout: float) -> None:
        for message in self._mailbox.poll(timeout):
            match message[0]:
                case "values", ticket, key:
                    self._values.setdefault((ticket, key), deque()).append(message[1])
                case "commit", ticket:
                    self._committed = ticket
                case "cancel", ticket:
                    self._cancelled = ticket
                case ("stop",):
                    self._stopped = True
                case _:
                    self._commands.append(message)

    def _obey(self, header: Sequence[Any], arrays: Sequence[np.ndarray]) -> None:
        match header:
            case "load", program:
                self._programs[program] = arrays[0].copy()
            case "unload", program:
                self._programs.pop(program, None)
            case "run", ticket, program, updates:
                self._ticket = ticket
                self._step(program, updates, arrays)
                self._values = {key: waiting for key, waiting in self._values.items() if key[0] > ticket}
            case "store", ticket, request, arguments:
                self._ticket = ticket
                self._answer(lambda: getattr(self._store, request)(*arguments, *arrays))

    def _step(self, number: int, updates: bool, feeds: Sequence[np.ndarray]) -> None:
        commits = []

        def compute() -> list[Any]:
            outputs, commit = self._program(number).run(feeds, self._store.arrays)
            commits.append(commit)
            return outputs

        try:
            if self._cancelled < self._ticket and self._answer(compute) and updates:
                while self._committed != self._ticket:
                    self.wait(_IDLE_SECONDS)
                commits[0]()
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
