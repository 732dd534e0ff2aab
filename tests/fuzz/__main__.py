"""Run many random programs: `PYTHONPATH=tests python -m fuzz --device cpu --count 1000`."""

import argparse
import collections
import contextlib
import random

from fuzz.judge import check, shrink
from fuzz.programs import generate

#: One program in this many has its gradient checked.
GRADIENT_EVERY = 5


def verdict(case, device):
    """How a case went, and the whole story if it went wrong."""
    try:
        return check(case, device), ""
    except AssertionError as error:
        cause = error.__cause__
        return f"WRONG: {type(cause).__name__ if cause else 'answer'}", str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="reference")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--show", default="WRONG", help="print the cases whose verdict has this")
    parser.add_argument("--shrink", action="store_true", help="cut those down first")
    options = parser.parse_args()
    counts = collections.Counter()
    with contextlib.suppress(KeyboardInterrupt):
        run(options, counts)
    for found, count in counts.most_common():
        print(f"{count:6} {found}")
    raise SystemExit(any(found.startswith("WRONG") for found in counts))


def run(options, counts):
    for seed in range(options.seed, options.seed + options.count):
        case = generate(random.Random(seed), smooth=seed % GRADIENT_EVERY == 0)
        found, story = verdict(case, options.device)
        counts[found] += 1
        if options.show in found:
            if options.shrink:
                case = shrink(case, lambda x, found=found: verdict(x, options.device)[0] == found)
                story = verdict(case, options.device)[1]
            print(f"# seed {seed}, n = {case.size}, {case.dtypes}: {found}")
            print(f"{case.body}{story.strip():.400}\n", flush=True)


main()
