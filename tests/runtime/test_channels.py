"""Mailboxes within a host and between hosts: what arrives, what does not, and what is reported."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest
import zmq

import sparcel as sp
from sparcel.graph.codec import pack
from sparcel.graph.types import DTYPES
from sparcel.runtime.mailbox import CUT
from sparcel.runtime.socket_mailbox import SocketMailbox

SECRET, LOOPBACK = b"s" * 32, "127.0.0.1"
both_kinds = pytest.mark.parametrize("host", ["here", "there"], ids=["local", "network"])


@pytest.fixture
def mailbox():
    with ExitStack() as stack:

        def make(host="here", to=None, secret=SECRET, **options):
            made = stack.enter_context(closing(SocketMailbox(host, secret, LOOPBACK, **options)))
            made.meet([to.address] if to else [])
            return made

        yield make


def received(receiver, count, sender=None):
    messages, deadline = [], time.monotonic() + 60
    while len(messages) < count:
        assert time.monotonic() < deadline, f"only {len(messages)} of {count} arrived"
        assert not (sender and sender.poll(0))  # which also sends its backlog
        messages += receiver.poll(0.01)
    return messages


@both_kinds
def test_arrays_arrive_whole_and_in_order_though_their_buffers_are_reused(mailbox, host):
    receiver = mailbox()
    sender, rng, sent = mailbox(host, receiver), np.random.default_rng(0), []
    for k, size in enumerate([0, 1, 500, 513, 300_000, 1, 9_000_000, *rng.integers(0, 3000, 40)]):
        arrays = [rng.random(size), np.float32(k), rng.integers(0, 2, (3, 4)).astype([*DTYPES][k % len(DTYPES)]).T]
        sent.append([np.array(array) for array in arrays])
        sender.send(0, ("values", k), arrays)
        arrays[0][:] = -1
    for k, (header, arrays) in enumerate(received(receiver, len(sent), sender)):
        assert header == ("values", k)
        for found, expected in zip(arrays, sent[k], strict=True):
            assert found.dtype == expected.dtype and np.array_equal(found, expected)


@both_kinds
def test_a_send_neither_blocks_nor_drops_when_nobody_reads(mailbox, host):
    receiver = mailbox()
    sender = mailbox(host, receiver)
    for k in range(3000):
        sender.send(0, (k,), [np.full(400, k)])
    assert [(header[0], arrays[0][-1]) for header, arrays in received(receiver, 3000, sender)] == [
        (k, k) for k in range(3000)
    ]


def test_shared_memory_is_reused_only_once_its_last_view_is_gone(mailbox):
    receiver = mailbox()
    sender = mailbox(to=receiver)
    sender.send(0, (), [np.zeros(10_000)])
    kept, places = received(receiver, 1, sender)[0][1][0][5:10], set()
    for k in range(1, 50):
        sender.send(0, (), [np.full(10_000, k, float)])
        places.add(received(receiver, 1, sender)[0][1][0].ctypes.data)
    assert not kept.any() and len(places) == 1


@both_kinds
def test_another_jobs_client_delivers_nothing(mailbox, host):
    receiver = mailbox()
    other, friend = mailbox(host, receiver, secret=b"o" * 32), mailbox(host, receiver)
    other.send(0, ("other",), [np.ones(10_000)])
    if host == "there":
        assert received(other, 1)[0][0][0] == CUT
    friend.send(0, ("friend",))
    assert received(receiver, 1) + receiver.poll(0.1) + receiver.poll(0.1) == [(("friend",), [])]


def test_a_client_without_the_secret_delivers_nothing(mailbox):
    receiver = mailbox()
    with zmq.Context() as context, socket.socket(socket.AF_UNIX) as plain:
        plain.connect(receiver.address.local)
        plain.sendall(pack((("plain",), [], b"")) * 20)
        for keys in (None, zmq.curve_keypair()):  # the second even knows the server's public key
            with context.socket(zmq.PUSH) as client, client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as refusal:
                client.linger = 0
                if keys:
                    client.curve_publickey, client.curve_secretkey = keys
                    client.curve_serverkey = receiver._network._public
                client.connect(receiver.address.network)
                client.send(pack((("stranger",), [])))
                assert refusal.poll(30_000)
                client.disable_monitor()
        mailbox("there", receiver).send(0, ("friend",))
        assert received(receiver, 1) + receiver.poll(0.1) + receiver.poll(0.1) == [(("friend",), [])]
        assert not receiver._receivers


def test_a_dead_peer_nearby_costs_its_sender_nothing(mailbox):
    receiver = mailbox()
    sender = mailbox(to=receiver)
    receiver.close()
    for _ in range(300):
        sender.send(0, (), [np.ones(500)])
    assert sender.poll(0) == [] and not sender._senders[0].backlog


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_peer_that_closes_is_reported_and_never_joined_again(mailbox, when):
    receiver = SocketMailbox("here", SECRET, LOOPBACK)
    sender, port = mailbox("there", receiver), int(receiver.address.network.rpartition(":")[2])
    if when == "after":
        sender.send(0, ())
        received(receiver, 1)
    receiver.close()
    sender.send(0, ())
    assert received(sender, 1)[0][0][:2] == (CUT, 0)
    successor = mailbox(ports=(port, port))
    sender.send(0, ())
    assert successor.poll(0.3) == []


PEER = f"""
import sys
from sparcel.runtime.socket_mailbox import SocketMailbox
mailbox = SocketMailbox("there", {SECRET}, "{LOOPBACK}")
print(mailbox.address.network, flush=True)
while not mailbox.poll(1): pass
print(flush=True)
sys.stdin.read()
"""


def test_a_stopped_peer_is_reported(mailbox):
    sender = mailbox(timeout=2)
    with subprocess.Popen([sys.executable, "-c", PEER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        try:
            sender.meet([("there", "", peer.stdout.readline().decode().strip())])
            sender.send(0, ())
            peer.stdout.readline()
            os.kill(peer.pid, signal.SIGSTOP)
            assert received(sender, 1)[0][0] == (CUT, 0, "its connection closed, or was silent for 2 s")
        finally:
            peer.kill()


def test_a_busy_peer_is_not(mailbox):
    receiver = mailbox()
    sender = mailbox("there", receiver, timeout=1)
    sender.send(0, ())
    received(receiver, 1, sender)
    ctypes.PyDLL(None).sleep(2)  # holding the GIL, as a long kernel may
    sender.send(0, ())
    assert len(received(receiver, 1, sender)) == 1


def test_ports_come_from_the_range(mailbox):
    taken = mailbox()
    port = int(taken.address.network.rpartition(":")[2])
    with pytest.raises(sp.PlacementError, match=f"no free port from {port} to {port}"):
        mailbox(ports=(port, port))
    last = min(port + 20, 65535)
    assert port < int(mailbox(ports=(port, last)).address.network.rpartition(":")[2]) <= last
