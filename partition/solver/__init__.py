"""The search behind `solve`: build a few good placements, then improve the best for a fixed amount of work.

checks      a Problem becomes `Tasks` (a graph) and `Groups` (a hypergraph of what moves together)
packing     any placement that fits memory, or the reason that there is none
splitting   the best cut of a linear order into runs, by dynamic programming
throughput  anneals coarse, then finer, versions of the groups (coarsening, balancing)
latency     list schedules, forwards and backwards (sweeping), and annealing of the order (reordering)
"""
