"""A 4 GiB table with Adagrad, on actors of 2.5 GiB: 2 are refused, and 4 train it. It needs 10 GiB of memory."""

import sys

import numpy as np
from resident import peak, resident

import sparcel as sp

ROWS, WIDTH, BATCH, STEPS = 1 << 24, 64, 8192, 100
GIB = 1 << 30
MEMORY = 2.5 * GIB


def loss(p, batch):
    return np.mean((p["table"][batch["id"]].sum(-1) - batch["y"]) ** 2)


def train(actors):
    """The losses or the refusal; and each actor's peak, in all and above what it held when idle."""
    ids = np.random.default_rng(0).integers(ROWS, size=(STEPS // 2, BATCH))
    batches = [{"id": mine, "y": np.float32(mine % 5)} for mine in ids] * 2
    params = {"table": sp.init.normal((ROWS, WIDTH), std=0.01)}
    with (
        sp.Cluster.local(actors, memory="2.5GiB") as cluster,
        sp.Trainer(loss, params, sp.optim.Adagrad(1.0), devices=cluster) as trainer,
    ):
        idle = {device.pid: resident(device.pid) for device in cluster.devices}
        try:
            result = list(trainer.run(batches))
            print(f"{trainer.plan}\nThe first batch's loss fell from {result[0]:.3f} to {result[STEPS // 2]:.3f}.")
        except sp.PlacementError as error:
            print(result := error)
        peaks = [(peak(pid), peak(pid) - before) for pid, before in idle.items()]
    for whole, above in peaks:
        print(f"  an actor's peak: {whole / GIB:.3f} GiB, or {above / GIB:.3f} GiB above idle")
    return result, peaks


def main():
    refusal, peaks = train(2)
    if not isinstance(refusal, sp.PlacementError) or max(above for _, above in peaks) > GIB / 100:
        sys.exit("2 actors were not refused before they allocated")
    losses, peaks = train(4)
    print(f"  the driver's peak: {peak() / GIB:.3f} GiB")
    if not losses[STEPS // 2] < losses[0] or max(peaks)[0] > MEMORY or peak() > GIB:
        sys.exit("4 actors did not train it within their memory")


if __name__ == "__main__":
    main()
