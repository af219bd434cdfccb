"""Check a range of the seeded random programs in tests/: python benchmarks/random_programs.py 0 20000

Each is compared with NumPy and with finite differences, and then, duplicated for a random plan, with one device.
One in 13 has nested control flow and pins. One in 25 is also placed, cut, compiled and trained.
"""

import argparse
import gc
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from control_programs import check_control, check_control_passes, draw_control_program
from programs import check, check_passes, draw_plan, draw_program, trimmed

from sparcel.graph.registry import OPS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, nargs="?", default=1000)
    parser.add_argument("--control", type=int, default=13, metavar="N", help="one in N has control flow")
    parser.add_argument("--train", type=int, default=25, metavar="N", help="one in N is trained on devices")
    parser.add_argument("--large", action="store_true", help="arrays large enough for compiled loops")
    parser.add_argument("--verbose", action="store_true", help="print each failure's traceback")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # graphs are many small objects
    seeds, failed, unseen = range(options.start, options.stop), [], set(OPS)
    for seed in seeds:
        control = seed % options.control == options.control - 1
        program = draw_control_program(seed) if control else draw_program(seed, large=options.large)
        try:
            program = program if control or not seed % 21 else trimmed(program)
            graph, *_ = (check_control_passes if control else check_passes)(program)
            unseen -= {node.op for node in graph.nodes}
            if seed % options.train == options.train - 1:
                (check_control if control else check)(program)
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {program.steps}: {repr(error)[:300]}", flush=True)
            if options.verbose:
                print(draw_plan(program), traceback.format_exc(), sep="\n")
        if seed % 250 == 249:
            print(f"checked up to seed {seed}", flush=True)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} programs from seed {seeds.start} pass; failed: {failed}")
    print("ops that no program's outer graph had:", *sorted(unseen))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
