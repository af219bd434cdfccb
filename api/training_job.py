"""The Job behind a Trainer: its step, and the names of its variables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.gradients import value_and_grad
from sparcel.graph.initializers import Initializer
from sparcel.job import Job, hashable
from sparcel.optim import Optimizer, Rule, clip_by_global_norm


@dataclass(frozen=True, eq=False)
class Model:
    loss: Callable[..., Any]
    optimizer: Optimizer
    clip_norm: float | None
    has_state: bool

    def step(self, whole: Mapping[str, Any], batch: Any) -> tuple[Any, Any]:
        params, state = whole["params"], whole["state"]
        if self.has_state:
            (loss, state), grads = value_and_grad(self.loss, has_aux=True)(params, state, batch)
        else:
            loss, grads = value_and_grad(self.loss)(params, batch)
        if self.clip_norm is not None:  # frozen parameters have no part in the norm
            trained = {path: grad for path, grad in tree.flatten(grads).items() if path in whole["optimizer"]["slots"]}
            grads = tree.unflatten(grads, tree.flatten(grads) | clip_by_global_norm(trained, self.clip_norm))
        params, slots = self.optimizer.update(params, grads, whole["optimizer"])
        return {"params": params, "state": state, "optimizer": slots}, loss

    def reading(self, fn: Callable[..., Any]) -> "Reading":
        return Reading(hashable(fn), type(fn), self.has_state)

    def loss_only(self, *arguments: Any) -> Any:
        return self.loss(*arguments)[0] if self.has_state else self.loss(*arguments)


@dataclass(frozen=True)
class Reading:
    """A user's function on the job's whole state. Equal for the same function, so that its trace is reused."""

    fn: Callable[..., Any]
    kind: type  # named tuples of two types can be equal
    has_state: bool

    def __call__(self, whole: Mapping[str, Any], batch: Any) -> Any:
        return self.fn(whole["params"], whole["state"], batch) if self.has_state else self.fn(whole["params"], batch)


class TrainingJob(Job):
    """Variables go by their paths in the user's own trees, and each slot follows its parameter."""

    def __init__(self, step: Callable[..., Any], whole: Mapping[str, Any], **options: Any) -> None:
        params, state = tree.flatten(whole["params"]), tree.flatten(whole["state"])
        self._renamed = {tree.join("params", path) if path else "params": path or "params" for path in params}
        self._renamed |= {f"state/{path}": path for path in state if path and path not in params}
        self._follows = {"optimizer/step": "optimizer/step"} | {
            slot: path or "params"
            for path, slots in whole["optimizer"]["slots"].items()
            for slot in tree.flatten(slots, f"optimizer/slots/{path}")
        }
        super().__init__(step, whole, **options)

    def _name(self, path: str) -> str:
        return self._renamed.get(path, path)

    def _variable_attrs(self, name: str) -> Mapping[str, Any]:
        return {"follows": self._follows[name]} if name in self._follows else {}


def described(params: Any, optimizer: Optimizer, seed: int) -> Any:
    """Initialisers in place of arrays, so that slots come back as initialisers and only the devices hold them."""

    def describe(path: str, leaf: Any) -> Any:
        if isinstance(leaf, Initializer):
            return leaf.keyed(seed, path or "params")
        array = np.asarray(leaf)
        # A user's rule may read the values.
        return (
            array
            if isinstance(optimizer._rule_for(path, array), Rule)
            else Initializer("full", array.shape, array.dtype)
        )

    return tree.map_paths(describe, params)
