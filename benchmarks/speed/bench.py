"""Takes each measurement in a process of its own, and keeps it so that a benchmark can resume."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads import LR, Figures, inputs_path

HERE = Path(__file__).parent
SIDES = {"ours": "rewardsmith", "peer": "TRL"}
# What rewardsmith sets for itself on a CPU.
MALLOC = {"MALLOC_TRIM_THRESHOLD_": "2147483647", "MALLOC_MMAP_THRESHOLD_": "33554432"}


@dataclass
class Bench:
    data: Path
    folder: Path
    peers: Path
    device: str

    def peaks(self) -> dict[str, float]:
        """The machine's best FLOP/s with each matrix product."""
        path = self.folder / f"peak-{self.device}.json"
        if not path.exists():
            self._run(["peak.py", self.device, path])
        return json.loads(path.read_text())

    def inputs(self, job: str, steps: int) -> dict[str, Any]:
        path = inputs_path(self.folder, job, steps)
        if not path.exists():
            # Not in this process, whose memory a child would otherwise start its count from.
            self._run(["prepare.py", job, self.data, self.folder, steps])
        return json.loads(path.read_text())

    def measure(
        self, side: str, job: str, steps: int, setting: int | None, seed: int, lr: float = LR
    ) -> Figures:
        options = {"steps": steps, "setting": setting, "seed": seed, "lr": lr}
        options["device"] = self.device
        kernel = os.environ.get("REWARDSMITH_KERNEL") if side == "ours" else None
        key = {"job": job, "side": side, **options, "asked_kernel": kernel}
        path = self.folder / "measurements.jsonl"
        path.touch()
        for earlier in map(json.loads, path.read_text().splitlines()):
            if key.items() <= earlier.items():
                print(f"{job}, {SIDES[side]}: read from {path}", file=sys.stderr)
                return earlier

        self.inputs(job, steps)
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        trl = self.peers / ("trl-ppo" if job == "ppo" else "trl-current")
        environment = {"PYTHONPATH": str(trl), **MALLOC} if side == "peer" else {}
        process = self._run([f"{side}.py", job, self.folder, *flags], **environment)
        figures = key | process | json.loads((self.folder / "figures.json").read_text())
        with path.open("a") as file:
            print(json.dumps(figures), file=file)
        print(json.dumps(figures), file=sys.stderr)
        return figures

    def _run(self, arguments: list[Any], **environment: str) -> Figures:
        """Run a script of this folder, and return its time and its peak memory."""
        script, *rest = map(str, arguments)
        command = [sys.executable, str(HERE / script), *rest]
        log, start = self.folder / "worker.log", time.perf_counter()
        with log.open("w") as file:
            # Without bytecode, every process would compile torch and Transformers again.
            env = os.environ | environment | {"PYTHONDONTWRITEBYTECODE": ""}
            child = subprocess.Popen(command, stdout=file, stderr=file, env=env)
            _, status, usage = os.wait4(child.pid, 0)
        if status == signal.SIGKILL:
            sys.exit(f"{' '.join(command)} was killed, as when memory runs out.")
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"process_seconds": time.perf_counter() - start, "bytes": peak}
