"""Channels between hosts: ZeroMQ, encrypted with CURVE, and open only to those who hold the job's secret."""

import hmac
from collections.abc import Sequence
from typing import Any

import numpy as np
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from sparcel.graph.codec import pack, unpack
from sparcel.runtime import wire
from sparcel.runtime.mailbox import Message

_FRAME_BYTES = 16 << 20  # no frame is larger, so a stranger cannot make a device allocate more


class _JobKey:
    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._public)


class Network:
    """One socket that all peers push to, and one to each peer.

    Queues are unbounded, so that nothing blocks or is dropped. The steps in flight bound what they hold.
    """

    def __init__(self, ip: str, secret: bytes, ports: Sequence[int] | None = None) -> None:
        self._secret = z85.encode(hmac.digest(secret, b"network", "sha256"))
        self._public = zmq.curve_public(self._secret)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 8192)
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback("*", _JobKey(self._public))
        self._peers: dict[str, zmq.Socket[bytes]] = {}
        self.inbox = self._socket(zmq.PULL)
        self.inbox.curve_server, self.inbox.zap_domain = True, b"sparcel"
        self.inbox.maxmsgsize = _FRAME_BYTES + 1024
        bounds = {"min_port": ports[0], "max_port": ports[1] + 1, "max_tries": 4096} if ports else {}
        self.address = f"tcp://{ip}:{self.inbox.bind_to_random_port(f'tcp://{ip}', **bounds)}"

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.linger = socket.sndhwm = socket.rcvhwm = 0
        socket.curve_secretkey, socket.curve_publickey = self._secret, self._public
        return socket

    def send(self, address: str, header: Sequence[Any], arrays: Sequence[Any]) -> None:
        if address not in self._peers:
            self._peers[address] = self._socket(zmq.PUSH)
            self._peers[address].curve_serverkey = self._public
            self._peers[address].connect(address)
        layout, size = wire.lay_out(arrays)
        block = memoryview(wire.packed(layout, size, arrays))  # a fresh one, so the socket may keep it
        frames = [block[start : start + _FRAME_BYTES] for start in range(0, size, _FRAME_BYTES)]
        self._peers[address].send_multipart([pack((header, layout)), *frames], copy=False)

    def read(self) -> list[Message]:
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
