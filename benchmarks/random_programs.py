"""Check a range of the seeded random programs in tests/programs.py: python benchmarks/random_programs.py 0 1000"""

import argparse
import gc
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from programs import check, draw_plan, draw_program, trimmed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, nargs="?", default=1000)
    parser.add_argument("--verbose", action="store_true", help="print each failure's traceback")
    parser.add_argument("--large", action="store_true", help="arrays large enough for compiled loops")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # graphs are many small objects
    seeds, failed = range(options.start, options.stop), []
    for seed in seeds:
        program = draw_program(seed, large=options.large)
        try:
            check(trimmed(program) if seed % 7 else program)
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {program.steps}: {repr(error)[:200]}", flush=True)
            if options.verbose:
                print(draw_plan(program), traceback.format_exc(), sep="\n")
    print(f"{len(seeds) - len(failed)} of {len(seeds)} programs from seed {seeds.start} pass; failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
