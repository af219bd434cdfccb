"""A saved graph in a `Session`, as a process that `imported.py` can time. The command line is: actors, and a folder."""

import pickle
import sys
from pathlib import Path

from contender import serve

import sparcel as sp

if __name__ == "__main__":
    actors, folder = int(sys.argv[1]), Path(sys.argv[2])
    fetches, feeds = pickle.loads((folder / "steps").read_bytes())
    with (
        sp.Cluster.local(actors, threads=1) as cluster,
        sp.Session(sp.load(folder / "graph"), devices=cluster) as session,
    ):
        serve(lambda feeds: [session.run(feed, fetches) for feed in feeds][-1][0], feeds)
