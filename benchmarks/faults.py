"""Inject a seeded sequence of faults into scoring and training jobs on a real cluster, and check every result."""

import argparse
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from tests.faults import faults
from tests.faults.campaign import Campaign
from tests.faults.cluster import Cluster
from tests.faults.rounds import ScoringRound, TrainingRound
from tests.support.commands import Sentmill
from tests.support.models import TinyModels

# Training is more expensive to restart, so it gets one round in four.
ROUNDS = (ScoringRound, TrainingRound, ScoringRound, ScoringRound)
FAULTS_MIDWAY = 10


def cycle_shuffled(names, rng):
    """Yield `names` indefinitely, reshuffled after each full pass."""
    while True:
        yield from rng.sample(names, len(names))


def run_rounds(cluster, campaign, rng, name_filter, is_finished) -> None:
    excluded = set() if cluster.can_fill_disk else {"fill the disk"}
    names = {
        kind: [name for name in faults.MIDWAY_FAULTS[kind] if name_filter in name and name not in excluded]
        for kind in ROUNDS
    }
    midway = {kind: cycle_shuffled(names[kind], rng) for kind in names}
    opening = cycle_shuffled(faults.OPENING_FAILPOINTS, rng)
    closing = {kind: cycle_shuffled(faults.CLOSING_FAILPOINTS[kind], rng) for kind in names}
    pending = {kind: deque() for kind in names}
    for kind in cycle(kind for kind in ROUNDS if names[kind]):
        if is_finished():
            break
        pending[kind].extend(islice(midway[kind], FAULTS_MIDWAY - len(pending[kind])))
        campaign.run_round(kind, next(opening), pending[kind], next(closing[kind]))
    cluster.stop_workers()
    cluster.wait_until(lambda: not cluster.controls.list_live_processes(), 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="the minimum number of faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clusters", type=int, default=3, help="clusters to run in parallel")
    parser.add_argument("--lease", type=int, default=5, help="SENTMILL_LEASE_SECONDS; the product's default is 30")
    parser.add_argument("--only", default="", help="inject only the mid-job faults whose name contains this")
    options = parser.parse_args()
    started, injections, failures = time.monotonic(), [], []

    def record_injection(injection) -> None:
        injections.append(injection)
        print(
            f"{time.monotonic() - started:5.0f} s  {len(injections):3}  {injection.job}: {injection.fault}", flush=True
        )

    def run_cluster(index: int) -> int:
        seed, cluster_directory = f"{options.seed}/{index}", directory / str(index)
        cluster_directory.mkdir()
        try:
            with Cluster(
                Sentmill(cluster_directory, directory / "cache"), random.Random(seed), options.lease
            ) as cluster:
                campaign = Campaign(cluster, tiny_models, record_injection)
                run_rounds(
                    cluster, campaign, random.Random(seed), options.only, lambda: len(injections) >= options.faults
                )
        except Exception:
            failures.append(index)
            traceback.print_exc()
            return 0
        return campaign.jobs

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.clusters) as threads:
        directory = Path(scratch)
        (directory / "cache").mkdir()
        tiny_models = TinyModels(directory)
        tiny_models.encoder(), tiny_models.base()  # Build them now, or the threads would race.
        job_count = sum(threads.map(run_cluster, range(options.clusters)))
    if failures:
        sys.exit(f"{len(failures)} of {options.clusters} clusters failed, as shown above.")

    by_fault = defaultdict(list)
    for injection in injections:
        by_fault[injection.fault, injection.job].append(injection.recovery_seconds)
    print("\n| Fault | Job | Times | Median recovery, s | Longest, s |\n| --- | --- | ---: | ---: | ---: |")
    for (fault, job), durations in sorted(by_fault.items()):
        recovery = f"{statistics.median(durations):.1f} | {max(durations):.1f}" if all(durations) else " | "
        print(f"| {fault} | {job} | {len(durations)} | {recovery} |")
    minutes = (time.monotonic() - started) / 60
    print(f"\n{len(injections)} faults in {job_count} jobs and {minutes:.0f} minutes.")
    print("Every result equals that of the fault-free run, and no process is left.")
    if not any(injection.fault == "fill the disk" for injection in injections):
        print("The disk was never filled. Mounting a small file system requires root.")


if __name__ == "__main__":
    main()
