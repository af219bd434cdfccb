"""From a file to a batch: tables as arrays, and ids as rows."""

from sparcel.data.ids import Vocabulary, hash_ids
from sparcel.data.tables import read_table
from sparcel.graph.ragged import Ragged

__all__ = ["Ragged", "Vocabulary", "hash_ids", "read_table"]
