"""The process that runs a private Ray for `private_ray.PrivateRay`, from its folder, until its input closes."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from typing import Any, BinaryIO

import msgpack

from sparcel.cluster import actors


def _serve(replies: BinaryIO) -> None:
    crews, requests = actors.Actors(), msgpack.Unpacker()
    while data := os.read(sys.stdin.fileno(), 1 << 16):
        requests.feed(data)
        for request in requests:
            if request is None:
                return
            number, method, arguments = request
            reply: tuple[Any, ...]
            try:
                reply = (number, None, getattr(crews, method)(*arguments))
            except Exception as error:
                reply = (number, type(error).__name__, str(error))
            replies.write(msgpack.packb(reply))


def main() -> None:
    folder, replies = os.getcwd(), os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever Ray prints goes to the log
    try:
        actors.start_private_ray(folder, int(sys.argv[1]))
        _serve(replies)
    except Exception as error:
        with suppress(OSError):
            replies.write(msgpack.packb((None, "DeviceLostError", f"the local Ray failed: {error}")))
    finally:
        actors.stop_private_ray()
        shutil.rmtree(folder, ignore_errors=True)
        if os.getpgrp() == os.getpid():  # this group holds only what the keeper started
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
