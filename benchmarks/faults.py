"""Seeded faults: every round must end with the bits of an unbroken run.

    python benchmarks/faults.py actors --rounds 200    # SIGKILL for Ray actors; some seconds a round
    python benchmarks/faults.py threads --rounds 200   # the same rounds, with devices that are threads
    python benchmarks/faults.py driver --rounds 20     # SIGKILL for the driver of a fit, which is started again

A device is killed just after a randomly chosen message from the driver, in one of four phases.
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import sparcel as sp
from sparcel.cluster.engine import Engine
from sparcel.cluster.recovery import Recovery
from sparcel.runtime.mailbox import ThreadMailbox
from sparcel.runtime.socket_mailbox import SocketMailbox

PHASES = ("step", "update", "checkpoint", "recovery")
ROWS, BATCH, STEPS, EVERY = 50, 8, 12, 5
STRATEGY = sp.Strategy(layouts={"table": "rows", "w": "mirrored"})


def loss(p, batch):
    hidden = sp.nn.dropout(p["table"][batch["id"]], 0.25)
    return np.mean((hidden @ p["w"] - batch["y"]) ** 2)


def rate(step):
    return 0.1 / (1 + step)


def trainer(devices=None, rows=ROWS, **options):
    """Its state has a sharded table, a mirrored vector, their moments, a step count, a schedule and random draws."""
    params = {"table": sp.init.normal((rows, 4)), "w": np.linspace(-1, 1, 4, dtype=np.float32)}
    return sp.Trainer(loss, params, sp.optim.Adam(rate), devices=devices, **({"strategy": STRATEGY} | options))


def examples(count, seed=0):
    rng = np.random.default_rng(seed)
    return {"id": rng.integers(0, ROWS, count), "y": rng.standard_normal(count, np.float32)}


def batches(count=STEPS):
    """One-shot, and in one buffer, as a reader of files might give them."""
    buffer = examples(BATCH)
    for k in range(count):
        for name, values in examples(BATCH, k).items():
            buffer[name][:] = values
        yield buffer


def state(runner):
    """Every array, with the optimiser's."""
    with tempfile.TemporaryDirectory() as folder:
        runner.save(folder)
        return {name: np.array(array) for name, array in sp.read_checkpoint(folder).items()}


def bits(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}


@contextmanager
def on_each_message(act):
    """Calls `act(phase)` after each message that a driver in this process sends for a step or a transfer."""
    inside = []

    def marked(method, phase):
        def call(*arguments, **options):
            inside.append(phase)
            try:
                return method(*arguments, **options)
            finally:
                inside.pop()

        return call

    def watched(send):
        def call(mailbox, peer, header, arrays=()):
            send(mailbox, peer, header, arrays)
            if phase := {"run": "step", "commit": "update", "store": "transfer"}.get(header[0]):
                act(inside[-1] if inside else phase)

        return call

    with (
        patch.object(Engine, "_publish", marked(Engine._publish, "checkpoint")),
        patch.object(Recovery, "_recover", marked(Recovery._recover, "recovery")),
        patch.object(ThreadMailbox, "send", watched(ThreadMailbox.send)),
        patch.object(SocketMailbox, "send", watched(SocketMailbox.send)),
    ):
        yield


def kill(runner, device):
    crew = runner._engine.dispatcher.crew
    if crew.pids[device] == os.getpid():
        crew.mailbox.send(device, ("stop",))
    else:
        os.kill(crew.pids[device], signal.SIGKILL)


def train(runner):
    """A row is written by hand on the way, which a recovery must also repeat."""
    losses = []
    for value in runner.run(batches()):
        losses.append(value)
        if len(losses) == 7:
            runner.params["table"][3] = np.arange(4.0)
    return losses


def device_rounds(cluster, seeds, folder):
    """Yields the phases in which each round killed a device."""
    with trainer(cluster, checkpoints=sp.Checkpoints(Path(folder, "run"), every=EVERY)) as runner:
        runner.save(Path(folder, "start"))
        expected = train(runner), bits(state(runner))
        for seed in seeds:
            rng, phase = np.random.default_rng(seed), PHASES[seed % len(PHASES)]
            phases = [rng.choice(PHASES[:3]), phase] if phase == "recovery" else [phase]
            planned = [[str(phase), rng.integers(1, 13 if phase == "recovery" else 25)] for phase in phases]

            def act(phase, planned=planned, rng=rng):
                if planned and planned[0][0] == phase:
                    planned[0][1] -= 1
                    if not planned[0][1]:
                        planned.pop(0)
                        time.sleep(rng.choice([0, rng.uniform(0, 2e-4)]))
                        kill(runner, rng.integers(len(cluster.devices)))

            runner.restore(Path(folder, "start"))
            with on_each_message(act):
                found = train(runner), bits(state(runner))
            assert not planned, f"round {seed} never reached {planned}"
            assert runner.steps == STEPS and found == expected, f"round {seed}, with kills in {phases}, differs"
            yield [str(phase) for phase in phases]


def fit(folder, messages=None):
    """Two calls of `fit`, with a short last batch in each epoch. It kills its own process after so many messages."""
    sent = Counter()

    def act(phase):
        sent[phase] += 1
        if sent.total() == messages:
            print(phase, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    with on_each_message(act), trainer(sp.Cluster.inline(2), checkpoints=sp.Checkpoints(folder, every=3)) as runner:
        first = runner.fit(examples(27), batch_size=BATCH, epochs=3, validation=examples(8))
        second = runner.fit(examples(20, seed=1), batch_size=BATCH, epochs=2)
        return first, second, runner.steps, bits(state(runner))


def driver_rounds(seeds, folder):
    expected = fit(Path(folder, "unbroken"))
    for seed in seeds:
        run, messages = Path(folder, str(seed)), np.random.default_rng(seed).integers(20, 160)
        command = [sys.executable, __file__, "victim", "--folder", str(run), "--first", str(messages)]
        victim = subprocess.run(command, capture_output=True, text=True, timeout=240)
        assert victim.returncode == -signal.SIGKILL, victim.stderr
        assert fit(run) == expected, f"round {seed} differs"
        yield [victim.stdout.strip()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["actors", "threads", "driver", "victim"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first round's seed")
    parser.add_argument("--hosts", type=int, default=1, help="with 2, the actors talk over the network")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    logging.getLogger("sparcel").setLevel(logging.ERROR)
    if options.kind == "victim":
        fit(options.folder, options.first)
        return
    seeds, kills = range(options.first, options.first + options.rounds), Counter()
    cluster = sp.Cluster.local(2, hosts=options.hosts) if options.kind == "actors" else sp.Cluster.inline(3)
    with cluster, tempfile.TemporaryDirectory() as folder:
        rounds = driver_rounds(seeds, folder) if options.kind == "driver" else device_rounds(cluster, seeds, folder)
        for done, phases in enumerate(rounds, 1):
            kills.update(phases)
            print(f"{done} round(s) ended with the unbroken bits; kills: {dict(kills)}", flush=True)


if __name__ == "__main__":
    main()
