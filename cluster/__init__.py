"""Starting devices, on Ray or in threads, and running plans on them."""

from sparcel.cluster.cluster import Cluster
from sparcel.cluster.session import Session

__all__ = ["Cluster", "Session"]
