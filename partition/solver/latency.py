"""The search for the schedule that finishes first.

Starts come from list scheduling and from splits of the groups. Each is polished by sweeps, and the
best go on. Sweeps rebuild a whole schedule at a time, which suits large graphs; annealing, which
times every small move exactly, suits small ones and groups. The two take turns.
"""

from collections.abc import Iterator

import numpy as np

from sparcel.partition.solver.bounds import load_bound, reached, remaining, speeds
from sparcel.partition.solver.model import Groups, Tasks
from sparcel.partition.solver.packing import packed
from sparcel.partition.solver.reordering import annealed
from sparcel.partition.solver.splitting import split
from sparcel.partition.solver.sweeping import Style, Swept, prioritised, ranked, sweep
from sparcel.partition.solver.throughput import balanced
from sparcel.partition.solver.timing import Schedule, timed

MOST_STEPS = 300_000_000
MOVES_PER_PAIR = 1000  # of tasks


def search(
    tasks: Tasks, groups: Groups, rng: np.random.Generator, effort: float
) -> tuple[np.ndarray, np.ndarray, float, float]:
    work = effort * min(MOST_STEPS, MOVES_PER_PAIR * len(tasks.times) ** 2 * tasks.steps())
    searcher = _Searcher(tasks, groups, rng, work)
    pool = sorted(searcher.starts(packed(groups, rng), work * 0.05), key=lambda each: each.cost)
    if not effort:
        pool = [searcher.swept(pool[0], 2)]
    rounds = len(pool).bit_length()
    for _ in range(rounds if effort else 0):
        for k, schedule in enumerate(pool):
            pool[k] = searcher.improved(schedule, work / rounds / len(pool))
            if reached(pool[k].cost, searcher.bound):
                break
        pool = sorted(pool, key=lambda each: each.cost)[: max(1, len(pool) // 2)]
    return pool[0].device, pool[0].start, pool[0].cost, searcher.bound


class _Searcher:
    def __init__(self, tasks: Tasks, groups: Groups, rng: np.random.Generator, work: float) -> None:
        self.tasks, self.groups, self.rng = tasks, groups, rng
        self.sweep_steps = tasks.steps() * (2 + float(tasks.choices.lengths()[tasks.group].mean()))
        self.steps = work + self.sweep_steps
        self.ways = tasks, tasks.mirrored()  # forwards and backwards
        self.rests = [remaining(way, self.steps) for way in self.ways]
        self.ahead, self.blind = tasks.times + self.rests[0], np.zeros_like(tasks.times)
        self.bound = max(load_bound(groups, work), float(self.ahead.min(1).max()))
        self.typical = float(tasks.times.min(1).mean())

    def starts(self, fitting: np.ndarray, work: float) -> Iterator[Schedule]:
        tasks, groups = self.tasks, self.groups
        mean = tasks.times.mean(1, where=np.isfinite(tasks.times))
        orders = [ranked(way, mean, self.steps) for way in self.ways]
        for back, way in enumerate(self.ways):
            for ahead in (self.blind, self.rests[back]):  # HEFT, then PEFT's look ahead
                if swept := sweep(way, groups, orders[back], ahead, None, Style(), self.rng, self.steps):
                    yield self._timed(swept, back)

        # Greedy choices scatter what dear tensors join, and run out of memory. These see the whole graph.
        wired = groups._replace(overhead=groups.overhead + (1 / tasks.bandwidth).mean() / 2)
        serial = split(wired, np.add, np.argsort(-speeds(groups), kind="stable"))
        for device in (serial, balanced(wired, fitting, self.bound, work, self.rng)):
            if device is not None:
                yield timed(tasks, orders[0], device[tasks.group], self.steps)

    def improved(self, best: Schedule, work: float) -> Schedule:
        count = len(best.order)
        moves, sweeps = work / 2 / (self.tasks.steps() / 2 + 30), work / 2 / (1.5 * self.sweep_steps + 30_000)
        turns = max(4 if sweeps > 100 else 1, int(moves / 200 / count**2))
        for _ in range(turns):
            best = self.swept(best, round(sweeps / turns))
            if reached(best.cost, self.bound):
                break
            heat = self.typical * min(1, moves / turns / count / 3000) * 10 ** self.rng.uniform(-1.7, 0)
            best = annealed(self.tasks, self.groups, best, self.ahead, heat, int(moves / turns), self.rng, self.steps)
        return best

    def swept(self, best: Schedule, sweeps: int) -> Schedule:
        """Sweep to and fro, with ever less patience for a sweep that makes things worse."""
        rng, count = self.rng, len(best.order)
        guide = Swept(best.order, best.device, best.start + self.tasks.times[np.arange(count), best.device])
        cost, back = best.cost, 1
        for done in range(sweeps):
            if reached(best.cost, self.bound):
                break
            style, shake = Style(paths=1.0, queues=1.0), 0.0
            if done >= 2:
                noise, shake = self.typical * 10 ** rng.uniform(-2, 0, 2) * (0.3, 3.0)
                style = (
                    style._replace(noise=float(noise))
                    if rng.random() < 0.7
                    else Style(max(0.0, rng.uniform(-1, 1)), 0.0, float(noise))
                )
            order = prioritised(self.ways[back], guide.finish + shake * rng.random(count), self.steps)
            swept = sweep(self.ways[back], self.groups, order, self.blind, guide, style, rng, self.steps)
            assert swept
            schedule = self._timed(swept, back)
            if schedule.cost <= cost + best.cost * 0.002 * (1 - done / sweeps) * rng.exponential():
                guide, cost, back = swept, schedule.cost, 1 - back
                best = schedule if cost <= best.cost else best
        return best

    def _timed(self, swept: Swept, back: int) -> Schedule:
        return timed(self.tasks, swept.order[::-1].copy() if back else swept.order, swept.device, self.steps)
