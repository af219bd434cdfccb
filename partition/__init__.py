"""From a one-device graph to a plan: duplicate, aggregate, place and cut."""

from sparcel.partition.plan import Plan
from sparcel.partition.problem import Problem, solve

__all__ = ["Plan", "Problem", "solve"]
