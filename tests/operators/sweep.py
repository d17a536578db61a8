"""Compare every entry of `op_db` and `module_db` with eager: `make test-operators`."""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

import torch
from operators.samples import ENTRIES
from operators.trials import Trial, Verdict

import minidynamo

OUTCOMES = ("kernel", "ATen call", "not lowered", "graph break", "differs", "no sample")
CPU_SECONDS_PER_ENTRY = 120


def try_entry(name, options):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_ENTRY)  # The signal ends the process.
    minidynamo.config.strict = True
    torch.set_num_threads(1)  # The samples are tiny, and OpenMP's threads do not survive a fork.
    try:
        trial = Trial(ENTRIES[name], options.samples, options.seed, options.targets, options.device)
        verdict = trial.run()
    except Exception:
        verdict = Verdict(name, failures=[traceback.format_exc()])
    torch.ones(1, device=options.device).item()  # After a failed assertion, a GPU stays unusable.
    return verdict


def verdicts_of(names, options):
    """Each worker is a pool of one process, so that a crash costs only the entry that caused it."""
    context = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
    waiting, running = list(reversed(names)), {}
    idle = [ProcessPoolExecutor(1, context) for _ in range(options.workers)]
    while waiting or running:
        while waiting and idle:
            name, worker = waiting.pop(), idle.pop()
            running[worker.submit(try_entry, name, options)] = name, worker
        for task in wait(running, return_when=FIRST_COMPLETED).done:
            name, worker = running.pop(task)
            if error := task.exception():
                worker.shutdown()
                worker = ProcessPoolExecutor(1, context)
            idle.append(worker)
            yield Verdict(name, failures=[f"crashed: {error!r}"]) if error else task.result()
    for worker in idle:
        worker.shutdown()


def read_verdicts(path):
    """The last verdict on each entry."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {each["name"]: Verdict(**each) for each in map(json.loads, lines)}


def print_summary(verdicts):
    for verdict in sorted(verdicts, key=lambda each: OUTCOMES.index(each.outcome)):
        if reasons := verdict.failures or verdict.breaks or verdict.unlowered:
            print(f"{verdict.outcome}: {verdict.name}: {' '.join(reasons[0].split())[:200]}")
    print("\n| | Entries | Samples | Programs | " + " | ".join(OUTCOMES) + " |")
    print("|---" + "|---:" * (3 + len(OUTCOMES)) + "|")
    for kind in ("operators", "modules"):
        chosen = [each for each in verdicts if ENTRIES[each.name].kind == kind]
        counts = Counter(each.outcome for each in chosen)
        totals = len(chosen), sum(x.samples for x in chosen), sum(x.graphs for x in chosen)
        print(
            f"| {kind} | "
            + " | ".join(map(str, (*totals, *map(counts.__getitem__, OUTCOMES))))
            + " |"
        )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as nn.functional.gelu; by default, all")
    parser.add_argument("--samples", type=int, default=2, help="for each entry and dtype")
    parser.add_argument("--slice", type=int, help="try only this many entries, chosen by the seed")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--targets", type=lambda text: text.split(","), default="numpy,c")
    parser.add_argument("--device", default="cpu", help="for cuda, add --targets triton")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--log", type=Path, default=Path("build/operators.jsonl"))
    parser.add_argument("--resume", action="store_true", help="skip what the log shows to match")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ENTRIES]:
        parser.error(f"neither op_db nor module_db has {', '.join(unknown)}")
    return options


def main():
    options = parse_options()
    gc.freeze()  # Or each collection walks all of op_db, which doubles the time.
    verdicts = read_verdicts(options.log) if options.resume else {}
    names = options.names or [n for n in ENTRIES if n not in verdicts or verdicts[n].failures]
    if options.slice:
        names = random.Random(options.seed).sample(names, min(options.slice, len(names)))
    options.log.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with (
        options.log.open("a" if options.resume else "w") as log,
        tempfile.TemporaryDirectory() as cache,
    ):
        os.environ["MINIDYNAMO_CACHE_DIR"] = cache
        for done, verdict in enumerate(verdicts_of(names, options), 1):
            verdicts[verdict.name] = verdict
            print(json.dumps(dataclasses.asdict(verdict)), file=log, flush=True)
            progress = f"[{done}/{len(names)}, {time.monotonic() - start:.0f} s]"
            print(progress, verdict.name, verdict.outcome, file=sys.stderr)
    print_summary(list(verdicts.values()))
    return any(each.failures for each in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
