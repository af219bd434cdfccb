"""A one-way channel within a host: headers on a Unix socket, and all but small arrays in shared memory."""

import array
import hmac
import os
import secrets
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgpack

from sparcel.runtime import wire
from sparcel.runtime.mailbox import Message
from sparcel.runtime.shared_memory import BlockReader, BlockWriter

_INLINE_BYTES = 4096
_READ_BYTES = 1 << 16
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(64)
_nbytes = attrgetter("nbytes")


def listen() -> tuple[socket.socket, str]:
    """On Linux the address is abstract, so that not even a killed process leaves a file."""
    address = f"\0sparcel-{secrets.token_hex(12)}" if sys.platform == "linux" else f"{tempfile.mkdtemp()}/socket"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener, address


def stop_listening(listener: socket.socket, address: str) -> None:
    listener.close()
    if not address.startswith("\0"):
        with suppress(OSError):
            os.unlink(address)
            os.rmdir(os.path.dirname(address))


class Sender:
    """What cannot leave at once waits in `backlog`. A dead peer's messages are dropped: the driver reports it."""

    def __init__(self, address: str, token: bytes) -> None:
        self._socket, self._blocks = socket.socket(socket.AF_UNIX), BlockWriter()
        self._pack = msgpack.Packer(unicode_errors="surrogatepass").pack
        self.backlog: deque[tuple[bytes, int | None]] = deque([(token, None)])
        with suppress(ConnectionError, FileNotFoundError):
            self._socket.connect(address)
        self._socket.setblocking(False)

    def send(self, header: Sequence[Any], arrays: Sequence[Any]) -> None:
        if not arrays or sum(map(_nbytes, arrays)) <= _INLINE_BYTES:
            data, descriptor = self._pack((header, arrays and wire.spelled_out(arrays), None)), None
        else:
            layout, size = wire.lay_out(arrays)
            place, memory, descriptor = self._blocks.take(size)
            wire.write(memory, layout, arrays)
            data = self._pack((header, layout, place))
        if self.backlog:
            self.backlog.append((data, descriptor))
            self.flush()
        else:
            self._write(data, descriptor)

    def flush(self) -> None:
        while self.backlog and self._write(*self.backlog.popleft()):
            pass

    def _write(self, data: bytes, descriptor: int | None) -> bool:
        """Whether all of it left. The rest goes to the front of the backlog."""
        try:
            sent = (
                self._socket.send(data) if descriptor is None else socket.send_fds(self._socket, [data], [descriptor])
            )
        except BlockingIOError:
            self.backlog.appendleft((data, descriptor))
            return False
        except OSError:
            sent = len(data)
        if descriptor is not None:
            os.close(descriptor)
        if sent < len(data):
            self.backlog.appendleft((data[sent:], None))
        return sent == len(data)

    def close(self) -> None:
        self._socket.close()
        self.flush()  # which now only drops what is left, and its descriptors


class Receiver:
    """Reads nothing as a message until the peer has shown the job's token."""

    def __init__(self, connection: socket.socket, token: bytes) -> None:
        self.socket, self._token, self._blocks = connection, token, BlockReader()
        # The default buffer is 1 MiB for each peer, and all of it is touched in time.
        self._frames = msgpack.Unpacker(use_list=False, unicode_errors="surrogatepass", read_size=_INLINE_BYTES)
        self._trusted = False
        connection.setblocking(False)

    def read(self) -> list[Message] | None:
        """None once the connection is over."""
        try:
            if not self._trusted:
                self._trusted = hmac.compare_digest(self.socket.recv(len(self._token)), self._token)
                return [] if self._trusted else None
            data, extras, _, _ = self.socket.recvmsg(_READ_BYTES, _DESCRIPTOR_SPACE)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        for _, _, descriptors in extras:
            for descriptor in array.array("i", descriptors):
                self._blocks.attach(descriptor)
        self._frames.feed(data)
        messages: list[Message] = [
            (header, wire.views(self._blocks.borrow(*block), layout) if block else wire.read_back(layout))
            for header, layout, block in self._frames
        ]
        return messages if data else None
