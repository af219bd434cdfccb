"""TensorFlow's training graphs with sparse lookups: in a `Session` on 2 actors, beside TensorFlow on 2 threads."""

import argparse
import sys
from tempfile import TemporaryDirectory

from speed import race, ratio

WAYS = {
    "plain": "embedding_lookup_sparse",
    "weighted": "embedding_lookup_sparse, with weights",
    "safe": "safe_embedding_lookup_sparse",
    "ragged": "gather by a RaggedTensor, and reduce_sum",
    "adam": "embedding_lookup_sparse, and an Adam that moves every row",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has peers/requirements.txt")
    parser.add_argument("--hidden", type=int, nargs="*", default=[], help="the sizes of layers above the lookups")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for way, title in WAYS.items():
        print(f"{title}: the median, and the quartiles")
        with TemporaryDirectory() as folder:
            entries = {
                "TensorFlow, 2 threads": (args.peers, "peers/with_sparse_lookups", way, folder, *args.hidden),
                "Sparcel, 2 actors": (sys.executable, "loaded_contender", "2", folder),
            }
            found = race(entries, args.rounds)
        theirs, ours = found.values() if len(found) == 2 else sys.exit("there is nothing to compare")
        print(f"  {ratio(theirs, ours):5.2f} times as fast")
        if not abs(theirs.loss / ours.loss - 1) <= 1e-3:
            sys.exit("the two did not reach the same loss")


if __name__ == "__main__":
    main()
