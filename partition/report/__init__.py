"""A plan as one web page that needs no other file and no network."""

from sparcel.partition.report.document import fragment as fragment, page as page
