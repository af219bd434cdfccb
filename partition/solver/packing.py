"""Some placement that fits memory, however slow, or the reason that there is none."""

import numpy as np

from sparcel.graph.errors import PlacementError
from sparcel.partition.solver.balancing import annealed, dealt
from sparcel.partition.solver.model import Groups

ATTEMPTS = 12
MOST_MOVES = 3_000_000


def packed(groups: Groups, rng: np.random.Generator) -> np.ndarray:
    """The device of each group. Those with no choice go first, then the longest or else the largest."""
    allowed = np.isfinite(groups.times)
    choices, steps = allowed.sum(1), groups.times.size / 4
    device = dealt(groups, np.lexsort((-groups.times.min(1), choices > 1)), steps)
    if device is not None:
        return device
    _check_totals(groups, allowed)

    # Packing is balancing too, with the part of a device's memory that a group takes as its time.
    part = groups.memory[:, None] / np.maximum(groups.capacity, np.finfo(float).tiny)
    filling = groups._replace(times=np.where(allowed, part, np.inf)).unwired()
    ranked = np.lexsort((-groups.memory, choices > 1))
    first_fit = filling._replace(times=np.where(allowed, 0.0, np.inf))
    for attempt in (filling, first_fit):
        if (device := dealt(attempt, ranked, steps)) is not None:
            return device

    device, bulky = allowed.argmax(1), np.flatnonzero(groups.memory)
    filling = filling._replace(times=filling.times[bulky], memory=np.zeros(len(bulky))).unwired()
    typical = float(filling.times.min(1).mean())
    device[bulky] = dealt(filling, np.argsort(-groups.memory[bulky], kind="stable"), steps)
    for attempt_number in range(1, ATTEMPTS + 1):
        moves = min(attempt_number * len(bulky) ** 3, MOST_MOVES)
        heat = typical * rng.uniform(0.02, 0.5)
        device[bulky] = annealed(
            filling, device[bulky], np.zeros_like(groups.capacity), 1.0, heat, moves, rng, 10 * moves
        )
        if groups.room(device).min() >= 0:
            return device
    fullest = groups.room(device).argmin()
    raise PlacementError(
        f"found no way to fit the tasks in memory: the closest puts {groups.memory[device == fullest].sum():,.14g} "
        f"on device {fullest}, which has {groups.capacity[fullest]:,.14g}; "
        "add memory, or split the largest tasks or groups"
    )


def _check_totals(groups: Groups, allowed: np.ndarray) -> None:
    """A set of devices must hold all that can run nowhere else."""
    sets, which = np.unique(allowed, axis=0, return_inverse=True)
    memory = np.bincount(which.ravel(), groups.memory)
    for devices in [allowed[groups.memory > 0].any(0), *sets[np.argsort(-memory, kind="stable")[:64]]]:
        needed, available = memory[~(sets & ~devices).any(1)].sum(), groups.capacity[devices].sum()
        if needed > available:
            raise PlacementError(
                f"the tasks need {needed:,.14g} of memory on devices {np.flatnonzero(devices).tolist()}, "
                f"which have {available:,.14g} in all"
            )
