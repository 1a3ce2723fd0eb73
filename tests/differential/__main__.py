"""python -m tests.differential FIRST STOP: check the graphs of these seeds, STOP excluded."""

import argparse
import os
import sys

from tests.differential.generate import Options
from tests.differential.search import search
from tilewright.compiler import pipeline


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--nodes", type=int, default=Options.nodes, help="in a graph, roughly")
    parser.add_argument("--target", default=Options.target, help="one that this machine can run")
    parser.add_argument("--verify", action="store_true", help="verify the IR after each pass")
    given = parser.parse_args(arguments)
    os.environ["TILEWRIGHT_CACHE_DIR"] = "off"
    pipeline.VERIFY_EACH_PASS = given.verify
    seeds, count = range(given.first, given.stop), 0
    for failure in search(seeds, Options(given.nodes, given.target)):
        print(failure, flush=True)
        count += 1
    print(f"{len(seeds)} graphs from seed {given.first}, {count} failed")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
