"""One system on one workload, as a process that `speed.py` can time in turn with the others.

It warms up and prints its loss. Then, for each line of input, it makes one timed pass and prints the ms a step.
"""

import ast
import sys
import time

import interactions
import workloads


def chosen_workload():
    """The command line is: workload, its arguments as a dict, and a number of threads or devices.

    For Sparcel, a number of pretend hosts may follow.
    """
    name, arguments = sys.argv[1], ast.literal_eval(sys.argv[2])
    return name, *getattr(interactions if name in interactions.INTERACTIONS else workloads, name)(**arguments)


def serve(run, batches, requests=sys.stdin, report=lambda figure: print("figure", figure, flush=True)):
    """`run(batches)` trains on them and gives the last loss."""
    report(run(batches[:4] + 3 * batches))
    for _ in requests:
        run(batches[:4])  # the others have just had the caches
        start = time.perf_counter()
        run(batches)
        report((time.perf_counter() - start) / len(batches) * 1e3)


def for_sparcel(name, batches):
    """The optimiser and the batches."""
    import sparcel as sp

    if name != "bags":
        return sp.optim.Adagrad(0.05), batches
    return sp.optim.Adam(0.01), [{**b, "bags": [sp.Ragged(*bag) for bag in b["bags"]]} for b in batches]


def main():
    import sparcel as sp

    name, loss, params, batches = chosen_workload()
    optimizer, batches = for_sparcel(name, batches)
    actors, hosts = [*sys.argv[3:], "1"][:2]
    with (
        sp.Cluster.local(int(actors), threads=1, hosts=int(hosts)) as cluster,
        sp.Trainer(loss, params, optimizer, devices=cluster) as trainer,
    ):
        serve(lambda batches: list(trainer.run(batches))[-1], batches)


if __name__ == "__main__":
    main()
