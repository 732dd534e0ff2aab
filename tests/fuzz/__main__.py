"""Run many random programs: `PYTHONPATH=tests python -m fuzz --device cpu --count 1000`."""

import argparse
import collections
import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

#: The most programs that one process runs, as compilers keep memory for each.
BATCH = 400
KINDS = "programs containers calls transforms routes trips sizes nests tables effects".split()
SETTINGS = ("device", "limit", "show", "shrink", "scale", "kind", "stress")


def run_batch(seeds, options, report):
    """A process that crashes or hangs is reported, and another takes the seeds after that one."""
    settings = {name: getattr(options, name) for name in SETTINGS}
    while seeds:
        job = json.dumps({"start": seeds.start, "stop": seeds.stop, **settings})
        with subprocess.Popen(
            [sys.executable, "-m", "fuzz.worker", job],
            stdout=subprocess.PIPE,
            env=os.environ | {"RLX_CACHE_MB": "0"},
        ) as worker:
            for line in worker.stdout:
                report(seeds[0], *json.loads(line))
                seeds = seeds[1:]
        if -worker.returncode in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        if seeds:
            hung = -worker.returncode in (signal.SIGPROF, signal.SIGALRM)
            report(seeds[0], f"WRONG: {'hang' if hung else 'crash'}", "See the traceback above.")
            seeds = seeds[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="reference")
    parser.add_argument("--kind", choices=KINDS, default=KINDS[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--scale", type=int, default=1, help="makes programs this much longer")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--limit", type=int, default=90, help="CPU seconds that count as a hang")
    parser.add_argument("--show", default="WRONG", help="print the cases whose verdict has this")
    parser.add_argument("--shrink", action="store_true", help="cut those down first")
    parser.add_argument(
        "--stress", action="store_true", help="threads at any size; on the CPU, guard pages too"
    )
    parser.add_argument("--log", default=os.devnull, help="a file that gets each seed's verdict")
    options = parser.parse_args()
    verdicts = []

    def report(seed, found, story):
        verdicts.append(found)
        with open(options.log, "a") as log:
            log.write(f"{seed}\t{found}\n")
        if story:
            print(f"# seed {seed}: {found}\n{story}\n", flush=True)

    seeds = range(options.seed, options.seed + options.count)
    size = min(BATCH, math.ceil(len(seeds) / options.jobs))
    batches = [seeds[i : i + size] for i in range(0, len(seeds), size)]
    try:
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda batch: run_batch(batch, options, report), batches))
    finally:
        for found, count in collections.Counter(verdicts).most_common():
            print(f"{count:6} {found}")
    raise SystemExit(any(found.startswith("WRONG") for found in verdicts))


main()
