"""Sparcel on 2 Ray actors beside its peers: interleaved passes over the same batches, to the same loss."""

import argparse
import ast
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from interactions import INTERACTIONS

HERE = Path(__file__).parent.resolve()
SPARCEL, DDP = "Sparcel, 2 actors", "PyTorch DDP, 2 processes"
PEERS = {
    "PyTorch, 1 thread": ("with_pytorch", 1),
    "PyTorch, 2 threads": ("with_pytorch", 2),
    DDP: ("with_ddp", 2),
    "FBGEMM, 1 thread": ("with_fbgemm", 1),
    "FBGEMM, 2 threads": ("with_fbgemm", 2),
    "TensorFlow, 2 threads": ("with_tensorflow", 2),
}
LOSS_TOLERANCE = {"ratings": 5e-5, "clicks": 1e-3, "bags": 1e-2, "dense": 1e-2} | dict.fromkeys(INTERACTIONS, 1e-3)
NOT_FOR_FBGEMM = ("dense", "attention", "recurrent", "classes")  # no table, and rows that are not pooled


class Contender:
    def __init__(self, stack, python, script, workload, arguments, *counts):
        path = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
        command = [python, str(HERE / f"{script}.py"), workload, arguments, *map(str, counts)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.open = lambda: stack.enter_context(
            subprocess.Popen(command, text=True, env=os.environ | {"PYTHONPATH": path}, **pipes)
        )
        # Gloo now and then corrupts its heap while it reduces many sparse gradients.
        self.times, self.said, self.tries = [], "", 4 if script.endswith("ddp") else 1
        self.start()

    def start(self):
        self.loss = None
        while self.loss is None and self.tries:
            self.process, self.tries = self.open(), self.tries - 1
            self.loss = self.figure()

    def figure(self):
        """None if the process ends first."""
        for line in self.process.stdout:
            if line.startswith("figure "):
                return float(line.split()[1])
            self.said = line.strip() or self.said
        return None

    def start_a_pass(self):
        print(file=self.process.stdin, flush=True)

    def time_a_pass(self):
        self.start_a_pass()
        if (figure := self.figure()) is not None:
            return self.times.append(figure)
        self.start()
        if self.loss is None:
            sys.exit(f"{self.process.args[1]} ended: {self.said}")
        self.time_a_pass()


def race(entries, rounds):
    """For each entry's name, its contender after `rounds` interleaved passes."""
    with ExitStack() as stack:
        contenders = {name: Contender(stack, *entry) for name, entry in entries.items()}
        for name in [name for name, contender in contenders.items() if contender.loss is None]:
            print(f"  {name} cannot run this: {contenders.pop(name).said[:160]}")
        for _ in range(rounds):
            for contender in contenders.values():
                contender.time_a_pass()
        for contender in contenders.values():
            contender.process.stdin.close()
    for name, contender in contenders.items():
        low, middle, high = statistics.quantiles(contender.times, n=4)
        print(f"  {name:26} {middle:8.2f} ms a step ({low:.2f} to {high:.2f})   loss {contender.loss:.6f}")
    return contenders


def ratio(slower, faster):
    """The median over rounds, so that a busy moment touches both sides."""
    return statistics.median(a / b for a, b in zip(slower.times, faster.times, strict=True))


def literal(text):
    """Checked here, before any contender starts."""
    with suppress(SyntaxError):
        return repr(dict(ast.literal_eval(text)))
    raise ValueError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(LOSS_TOLERANCE))
    parser.add_argument("--peers", required=True, help="a Python that has peers/requirements.txt")
    parser.add_argument("--arguments", default="{}", type=literal, help="for the workload, such as \"{'width': 32}\"")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--hosts", type=int, choices=(1, 2), default=1, help="with 2, the actors use the network")
    args = parser.parse_args()
    for workload in args.workloads:
        print(f"{workload}: the median, and the quartiles")
        entries = {SPARCEL: (sys.executable, "contender", workload, args.arguments, 2, args.hosts)}
        for name, (script, count) in PEERS.items():
            if workload not in NOT_FOR_FBGEMM or script != "with_fbgemm":
                entries[name] = (args.peers, f"peers/{script}", workload, args.arguments, count)
        peers = race(entries, args.rounds)
        ours = peers.pop(SPARCEL, None) or sys.exit("there is nothing to compare with")
        apart = [name for name, peer in peers.items() if not abs(peer.loss / ours.loss - 1) <= LOSS_TOLERANCE[workload]]
        for name, peer in sorted(peers.items(), key=lambda item: ratio(item[1], ours)):
            print(f"  {ratio(peer, ours):5.2f} times as fast as {name}{', with another loss' * (name in apart)}")
        if apart:
            sys.exit(f"{' and '.join(apart)} did not reach the same loss")


if __name__ == "__main__":
    main()
