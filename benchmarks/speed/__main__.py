"""The same work in rewardsmith and in TRL, side by side: `make bench DATA=folder`.

It prints the tables of docs/speed.md. What FOLDER/measurements.jsonl holds isn't measured again.
"""

import argparse
from pathlib import Path

import race
import timings
from bench import SIDES, Bench
from workloads import JOBS


def parse_arguments() -> argparse.Namespace:
    parser, jobs = argparse.ArgumentParser(description=__doc__), [*JOBS, "race"]
    parser.add_argument("data", type=Path, help="holds hh-harmless/ and hh-helpful/")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--steps", type=int, help="default: 1 to 3, by the job")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--settings", type=int, nargs="+", help="TRL's micro-batches to try")
    parser.add_argument("--micro-tokens", type=int, nargs="+", help="rewardsmith's to try")
    parser.add_argument("--ours-only", action="store_true", help="skip TRL, and so the tables")
    parser.add_argument("--peers", type=Path, default=Path(".venv-bench"))
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"))
    return parser.parse_args()


def print_table(header: list[str], rows: list[list[str]]) -> None:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    print("", head, "|---" * len(header) + "|", *body, "", sep="\n")


def main() -> None:
    args = parse_arguments()
    args.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(args.data.resolve(), args.folder.resolve(), args.peers.resolve(), args.device)
    sides = ["ours"] if args.ours_only else list(SIDES)
    asked = {"ours": args.micro_tokens, "peer": args.settings}

    timed = {}
    for name in dict.fromkeys("race-step" if job == "race" else job for job in args.jobs):
        job = JOBS[name]
        settings = {side: asked[side] or [job.setting(side)] for side in sides}
        timed[name] = timings.fastest(bench, name, args.steps or job.steps, args.rounds, settings)
    raced = {side: race.runs(bench, side) for side in sides if "race" in args.jobs}
    if args.ours_only:
        return

    print_table(timings.HEADER, [timings.row(bench, name, timed[name]) for name in timed])
    print(timings.caption(bench.peaks(), next(iter(timed.values()))["ours"].kernel))
    if raced:
        print_table(race.HEADER, [race.row(run) for side in raced for run in raced[side]])
        for side, name in SIDES.items():
            print(race.summary(name, raced[side], timed["race-step"][side]))


if __name__ == "__main__":
    main()
