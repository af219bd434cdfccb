"""Random programs with nested control flow and pins. On plain arrays, the same code is Python's `if` and `while`."""

import random
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from programs import EDGE, assert_close, check_passes, draw_plan, draw_program, draw_step, on_devices

import sparcel as sp
from sparcel.graph import evaluate, functionalize, lower_control_flow


@dataclass(frozen=True)
class Nest:
    kind: str
    choice: int
    first: list
    second: list
    pin: str | None

    def __call__(self, h, params, batch):
        def through(steps):
            return lambda h: reduce(lambda h, step: step(h, params, batch), steps, h)

        with sp.device(self.pin) if self.pin else nullcontext():
            return getattr(self, self.kind)(h, through(self.first), through(self.second), batch)

    def plain(self, h, first, second, batch):
        return first(h)

    def cond(self, h, first, second, batch):
        pred = [h.sum() > EDGE, batch["keep"][0], batch["id"].max() % 2 == 0][self.choice]
        return sp.cond(pred, first, second, h)

    def loop(self, h, first, second, batch):
        def goes_on(carried):
            limit = [batch["id"][0] % 4, 2, np.where(carried[1].mean() > EDGE, 1, 3)][self.choice]
            return carried[0] < limit

        return sp.while_loop(goes_on, lambda carried: (carried[0] + 1, first(carried[1])), (0, h))[1]

    def scan(self, h, first, second, batch):
        def step(h, x):
            h = first(h + np.reshape(x, (-1, 1)))
            return h, h * h

        xs = [h.T[:2], batch["x"].T[:3], np.arange(2.0)][self.choice]
        last, ys = sp.scan(step, h, xs, reverse=self.choice == 1)
        return second(last + ys[0] - ys.mean(0))


def draw_steps(pick, depth, devices, noisy):
    def nest():
        first, second = (draw_steps(pick, depth - 1, devices, noisy) for _ in range(2))
        pin = f"cpu:{pick.randrange(devices)}" if pick.random() < 0.2 else None
        kind = pick.choice(["cond", "cond", "loop", "loop", "scan", "plain"])
        return Nest(kind, pick.randrange(3), first, second[: pick.randrange(2)], pin)

    return [nest() if depth and pick.random() < 0.4 * depth else draw_step(pick, noisy and pick.random() < 0.5)]


def draw_control_program(seed):
    pick, program = random.Random(f"control {seed}"), draw_program(seed, steps=1)
    return replace(program, steps=draw_steps(pick, pick.choice([2, 2, 3]), draw_plan(program)[0], program.noisy))


def check_control_passes(program):
    graph, feeds, wanted = check_passes(program)
    assert_close(evaluate(functionalize(lower_control_flow(graph)), feeds), wanted, 0)
    return graph, feeds, wanted


def check_control(program):
    """False if pins conflict with each other or with a layout, which the refusal must then say.

    Training is compared with one device, and not with Python: there, a parameter that only the other branch
    reads has no gradient at all, and so no weight decay.
    """
    try:
        trained = on_devices(program, *draw_plan(program))
    except sp.PlacementError as error:
        assert "pinned" in str(error)
        return False
    assert_close(trained, on_devices(unpinned(program), 1))
    return True


def unpinned(owner):
    def each(steps):
        return [unpinned(step) if isinstance(step, Nest) else step for step in steps]

    if isinstance(owner, Nest):
        return replace(owner, first=each(owner.first), second=each(owner.second), pin=None)
    return replace(owner, steps=each(owner.steps))
