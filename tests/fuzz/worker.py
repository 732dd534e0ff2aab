"""One process of `python -m fuzz`. It prints a line of JSON for each program that it has judged."""

import faulthandler
import importlib
import json
import os
import signal
import sys
from random import Random

import pytest
from arena_check import check_every_schedule
from fuzz import (
    containers,
    effects,
    judge,
    nests,
    routes,
    signatures,
    sizes,
    tables,
    transformed,
    trips,
)
from lower.cpu import races
from lower.cpu.stress import guard_every_array, shrink_thresholds
from oracle import verify_every_graph

#: A program that is blocked uses no CPU, so it is given this many times its limit by the clock.
PATIENCE = 10
#: How a case of each kind is drawn, and how it is compared if not in the usual way.
KINDS = {
    "programs": (judge.generate, None),
    "containers": (containers.generate, None),
    "calls": (lambda random, scale: signatures.generate(random), None),
    "transforms": (transformed.generate, transformed.compare),
    "routes": (routes.generate, routes.compare),
    "tables": (tables.generate, None),
    "sizes": (sizes.generate, sizes.compare),
    "nests": (nests.generate, sizes.compare),
    "trips": (trips.generate, trips.compare),
    "effects": (effects.generate, effects.compare),
}


def judged(seed, device, limit, show, shrink, scale, kind):
    generate, compare = KINDS[kind]

    def verdict(case):
        signal.setitimer(signal.ITIMER_PROF, limit)
        signal.alarm(PATIENCE * limit)
        races.FOUND.clear()
        found = judge.verdict(case, device, compare)
        return ("WRONG: race", "\n".join(races.FOUND)) if races.FOUND else found

    case = generate(Random(seed), scale)
    found, story = verdict(case)
    if show not in found:
        return found, ""
    if shrink:
        case = judge.shrink(case, lambda x: verdict(x)[0] == found)
        story = verdict(case)[1]
    return found, f"# {case._replace(body=...)}\n{case.body}{story.strip():.400}"


def main(start, stop, stress, **options):
    faulthandler.enable()
    for timer in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(timer, all_threads=False, chain=True)
    verify_every_graph()
    check_every_schedule(pytest.MonkeyPatch())
    if stress and options["device"] != "cpu":
        importlib.import_module("kernels.checks").shrink_thresholds(pytest.MonkeyPatch())
    elif stress:
        shrink_thresholds(pytest.MonkeyPatch())
        guard_every_array(pytest.MonkeyPatch())
        races.watch(pytest.MonkeyPatch())
    verdicts = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # LAPACK prints its complaints.
    for seed in range(start, stop):
        print(json.dumps(judged(seed, **options)), file=verdicts, flush=True)


main(**json.loads(sys.argv[1]))
