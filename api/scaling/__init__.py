"""Scaling tests: how a model's step speeds up with more devices."""

from sparcel.scaling.sweep import scale as scale
