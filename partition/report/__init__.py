"""A plan as one web page that needs no other file and no network."""

from sparcel.partition.report.document import fragment, page

__all__ = ["fragment", "page"]
