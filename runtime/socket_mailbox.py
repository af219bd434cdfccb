"""The mailbox of a process: shared memory to peers on its host, and the network to the others."""

from __future__ import annotations

import hmac
import os
import select
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from sparcel.runtime import local_channel
from sparcel.runtime.mailbox import Message

if TYPE_CHECKING:
    from sparcel.runtime.network_channel import Network

_BACKLOG_SECONDS, _SPIN_SECONDS = 0.001, 0.002


class Address(NamedTuple):
    host: str
    local: str
    network: str | None


class SocketMailbox:
    """With an `ip`, it also listens on the network, where a peer that is silent for `timeout` seconds is reported.

    Unless it `spins`, no wait stays awake before it sleeps.
    """

    def __init__(
        self,
        host: str,
        secret: bytes,
        ip: str | None = None,
        ports: Sequence[int] | None = None,
        spins: bool = False,
        timeout: float = 60,
    ) -> None:
        self._token, self._spins = hmac.digest(secret, b"local", "sha256"), spins
        self._listener, local = local_channel.listen()
        self._senders: dict[int, local_channel.Sender] = {}
        self._receivers: dict[int, local_channel.Receiver] = {}
        self._backlogged: set[local_channel.Sender] = set()
        self._peers: Sequence[Address] = ()
        self._network: Network | None = None
        self._poller: Any = select.poll()
        if ip:
            import zmq

            from sparcel.runtime import network_channel

            self._network, self._poller = network_channel.Network(ip, secret, ports, timeout), zmq.Poller()
            self._poller.register(self._network.inbox, zmq.POLLIN)
        self._poller.register(self._listener.fileno(), select.POLLIN)
        self.address = Address(host, local, self._network.address if self._network else None)

    def meet(self, peers: Sequence[Sequence[Any]]) -> None:
        """Learn every device's address, and the driver's last. Connections are made on first use."""
        self._peers = [Address(*peer) for peer in peers]

    def send(self, peer: int, header: Sequence[Any], arrays: Sequence[Any] = ()) -> None:
        if peer not in self._senders:
            address = self._peers[peer]
            if address.host != self.address.host:
                assert self._network and address.network
                if peer not in self._network.peers:
                    self._poller.register(self._network.connect(peer, address.network), select.POLLIN)
                self._network.send(peer, header, arrays)
                return
            self._senders[peer] = local_channel.Sender(address.local, self._token)
        sender = self._senders[peer]
        sender.send(header, arrays)
        if sender.backlog:
            self._backlogged.add(sender)

    def poll(self, timeout: float, spin: bool = True) -> list[Message]:
        if self._backlogged:
            for sender in self._backlogged:
                sender.flush()
            self._backlogged = {sender for sender in self._backlogged if sender.backlog}
            timeout = min(timeout, _BACKLOG_SECONDS)
        messages: list[Message] = []
        for source, _ in self._wait(timeout) if spin and self._spins else self._poller.poll(timeout * 1000):
            if source in self._receivers:
                messages += self._read(source)
            elif source == self._listener.fileno():
                self._accept()
            elif self._network:
                messages += self._network.read(source)
        return messages

    def _wait(self, timeout: float) -> list[tuple[Any, int]]:
        until = time.perf_counter() + min(_SPIN_SECONDS, timeout)
        while time.perf_counter() < until:
            if ready := self._poller.poll(0):
                return ready
            os.sched_yield()  # a process that has work to do gets the core
        return self._poller.poll(timeout * 1000)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            connection = self._listener.accept()[0]
            self._receivers[connection.fileno()] = local_channel.Receiver(connection, self._token)
            self._poller.register(connection.fileno(), select.POLLIN)

    def _read(self, descriptor: int) -> list[Message]:
        messages = self._receivers[descriptor].read()
        if messages is None:
            self._poller.unregister(descriptor)
            self._receivers.pop(descriptor).socket.close()
        return messages or []

    def close(self) -> None:
        for sender in self._senders.values():
            sender.close()
        for receiver in self._receivers.values():
            receiver.socket.close()
        self._senders, self._receivers = {}, {}
        local_channel.stop_listening(self._listener, self.address.local)
        if self._network:
            self._network.close()
