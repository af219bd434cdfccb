"""Starting devices, on Ray or in threads, running plans on them, and keeping their state safe."""

from sparcel.cluster.checkpoint_folder import read_checkpoint
from sparcel.cluster.cluster import Cluster
from sparcel.cluster.recovery import Checkpoints
from sparcel.cluster.session import Session

__all__ = ["Checkpoints", "Cluster", "Session", "read_checkpoint"]
