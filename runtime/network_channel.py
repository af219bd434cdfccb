"""Channels between hosts: ZeroMQ, encrypted with CURVE, and open only to those who hold the job's secret.

A connection is never made twice, because messages could be lost in between: one that breaks is reported as cut.
ZeroMQ's own thread answers the heartbeats, so a device that is busy still answers and a stopped one does not.
"""

import hmac
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from sparcel.graph.codec import pack, unpack
from sparcel.graph.errors import PlacementError
from sparcel.runtime import wire
from sparcel.runtime.mailbox import CUT, Message

_FRAME_BYTES = 1 << 20  # heartbeats pass between frames, and a stranger cannot make a device allocate more than one
_BREAKS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class _JobKey:
    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._public)


class Network:
    """One socket that all peers push to, and one to each peer.

    Queues are unbounded, so that nothing blocks or is dropped. The steps in flight bound what they hold.
    """

    def __init__(self, ip: str, secret: bytes, ports: Sequence[int] | None, timeout: float) -> None:
        self._timeout = timeout
        self._secret = z85.encode(hmac.digest(secret, b"network", "sha256"))
        self._public = zmq.curve_public(self._secret)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 8192)
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback("sparcel", _JobKey(self._public))
        self.peers: dict[int, zmq.Socket[bytes]] = {}
        self._monitors: dict[zmq.Socket[bytes], int] = {}
        self.inbox = self._socket(zmq.PULL)
        self.inbox.curve_server, self.inbox.zap_domain = True, b"sparcel"
        self.inbox.maxmsgsize = _FRAME_BYTES + 1024
        self.inbox.ipv6, self.inbox.handshake_ivl = ":" in ip, int(timeout * 1000)
        self._bind(f"[{ip}]" if ":" in ip else ip, ports)
        self.address = self.inbox.getsockopt_string(zmq.LAST_ENDPOINT)

    def _bind(self, ip: str, ports: Sequence[int] | None) -> None:
        for port in range(ports[0], ports[1] + 1) if ports else ["*"]:
            with suppress(zmq.ZMQError):
                self.inbox.bind(f"tcp://{ip}:{port}")
                return
        self.close()
        among = (
            f" from {ports[0]} to {ports[1]}; a job needs one for each device there, and its driver" if ports else ""
        )
        raise PlacementError(f"{ip} has no free port{among}")

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.linger = socket.sndhwm = socket.rcvhwm = 0
        socket.curve_secretkey, socket.curve_publickey = self._secret, self._public
        return socket

    def connect(self, peer: int, address: str) -> zmq.Socket[bytes]:
        """Gives the socket that becomes readable when the connection breaks."""
        socket = self.peers[peer] = self._socket(zmq.PUSH)
        socket.curve_serverkey, socket.reconnect_ivl, socket.ipv6 = self._public, -1, "[" in address
        socket.connect_timeout = socket.handshake_ivl = socket.heartbeat_timeout = int(self._timeout * 1000)
        socket.heartbeat_ivl = int(min(self._timeout / 4, 1) * 1000)
        monitor = socket.get_monitor_socket(_BREAKS)
        self._monitors[monitor] = peer
        socket.connect(address)
        return monitor

    def send(self, peer: int, header: Sequence[Any], arrays: Sequence[Any]) -> None:
        layout, size = wire.lay_out(arrays)
        block = memoryview(wire.packed(layout, size, arrays))  # a fresh one, so the socket may keep it
        frames = [block[start : start + _FRAME_BYTES] for start in range(0, size, _FRAME_BYTES)]
        with suppress(zmq.Again):  # the connection has broken, which its monitor reports
            self.peers[peer].send_multipart([pack((header, layout)), *frames], zmq.NOBLOCK, copy=False)

    def read(self, source: zmq.Socket[bytes]) -> list[Message]:
        if source is not self.inbox:
            source.recv_multipart()
            cause = f"its connection closed, or was silent for {self._timeout:g} s"
            return [((CUT, self._monitors[source], cause), ())]
        messages: list[Message] = []
        while self.inbox.poll(0):
            head, *frames = self.inbox.recv_multipart(copy=False)
            header, layout = unpack(head.bytes)
            block = np.concatenate(
                [np.zeros(0, np.uint8), *(np.frombuffer(frame.buffer, np.uint8) for frame in frames)]
            )
            messages.append((header, wire.views(block, layout)))
        return messages

    def close(self) -> None:
        self._authenticator.stop()
        self._context.destroy(linger=0)
