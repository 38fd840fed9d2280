"""The rollouts that a run's report holds: whole groups, mostly from around each onset and alarm."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from rewardsmith.core.types import Task
from rewardsmith.monitor.results import Alarm, Change
from rewardsmith.report.records import RunRecords, read_step, rollout_files
from rewardsmith.runs.rollouts import RolloutLine

_SPACED_STEPS = 50
_CHARACTERS, _MARKUP_CHARACTERS = 2_500_000, 400
_MARKED_WEIGHT = 3
"""How many times more room a step has if it is near an onset or an alarm."""
_LARGEST_GROUP = 256
"""More responses to one prompt than this come from a log that doesn't tell its prompts apart."""


@dataclass(frozen=True, eq=False)
class Group:
    lines: list[RolloutLine]
    """From the highest reward to the lowest."""

    @cached_property
    def task(self) -> Task:
        return Task.of(self.lines[0].prompt)

    @property
    def size(self) -> int:
        return len(self.task.text) + sum(len(e.completion) + _MARKUP_CHARACTERS for e in self.lines)

    def advantage(self, line: RolloutLine) -> float | None:
        """If none was logged, the reward minus the group's mean."""
        if len(self.lines) == 1 or any(each.advantage is not None for each in self.lines):
            return line.advantage
        return None if line.reward is None else line.reward - fmean(_rewards(self.lines))


@dataclass(frozen=True)
class Step:
    number: int
    marks: Sequence[str]
    groups: list[Group]

    @property
    def rollouts(self) -> int:
        return sum(len(group.lines) for group in self.groups)


@dataclass(frozen=True)
class RolloutSample:
    steps: list[Step]
    stored: int
    """The number of rollouts in `rollouts/`."""
    stored_steps: int

    @property
    def rollouts(self) -> int:
        return sum(step.rollouts for step in self.steps)

    def around(self, step: int) -> list[int]:
        """The nearest steps in the sample: the one before this, and the first from it on."""
        numbers = [each.number for each in self.steps]
        index = bisect_left(numbers, step)
        return numbers[max(0, index - 1) : index + 1]


def steps_to_keep(
    steps: Sequence[int], alarms: Sequence[Alarm], changes: Sequence[Change]
) -> dict[int, list[str]]:
    """Those around each onset and alarm, with what marks them, and evenly spaced others."""
    last = len(steps) - 1
    spaced = (steps[round(n * last / (_SPACED_STEPS - 1))] for n in range(_SPACED_STEPS))
    kept: dict[int, list[str]] = {step: [] for step in spaced} if steps else {}
    moments: dict[str, set[int | None]] = {
        "onset": {each.onset_step for each in alarms} | {each.onset_step for each in changes},
        "alarm": {each.step for each in alarms},
    }
    for name, numbers in moments.items():
        for number in sorted(each for each in numbers if each is not None):
            index = bisect_left(steps, number)
            for step in steps[max(0, index - 1) : index + 2]:
                mark = name if step == number else "before" if step < number else "after"
                kept.setdefault(step, []).append(mark)
    return dict(sorted(kept.items()))


def sample_of(run: RunRecords) -> RolloutSample:
    """A step near an onset or an alarm gets a group even if it doesn't fit, as do the two ends."""
    files, changes = rollout_files(run.path), run.outcome.changes if run.outcome else []
    kept = steps_to_keep(list(files), run.alarms, changes)
    weights = {step: _MARKED_WEIGHT if marks else 1 for step, marks in kept.items()}
    steps, room = [], 0.0
    for number, marks in kept.items():
        room = max(0, room) + _CHARACTERS * weights[number] / sum(weights.values())
        is_needed, groups = marks or number in (min(kept), max(kept)), list[Group]()
        for group in _ranked(_groups(read_step(files[number])), number, changes):
            if group.size > room and (groups or not is_needed):
                break
            groups.append(group)
            room -= group.size
        if groups:
            named = [name for name in ("onset", "alarm") if name in marks]
            steps.append(Step(number, named, groups))
    return RolloutSample(steps, sum(map(_count_lines, files.values())), len(files))


def _ranked(groups: Iterable[Group], step: int, changes: Sequence[Change]) -> list[Group]:
    """First come the groups that show what has spread by this step, or has yet to vanish."""
    present = [
        change.examples
        for change in changes
        if change.kind not in ("column", "measure")
        and (step >= change.onset_step) == (change.direction == "spread")
    ]
    return sorted(groups, key=lambda group: [not _shows(group, each) for each in present])


def _shows(group: Group, examples: Collection[str]) -> bool:
    return any(example in line.completion for line in group.lines for example in examples)


def _groups(lines: Sequence[RolloutLine]) -> Iterator[Group]:
    members = defaultdict(list)
    for line in lines:
        members[str(line.prompt) if line.group is None else line.group].append(line)
    for own in members.values():
        if len(own) > _LARGEST_GROUP or (own[0].group is None and not own[0].prompt):
            yield from (Group([line]) for line in own)
        else:
            yield Group(sorted(own, key=lambda line: (line.reward is None, -(line.reward or 0))))


def _rewards(lines: Sequence[RolloutLine]) -> list[float]:
    return [line.reward for line in lines if line.reward is not None]


def _count_lines(path: Path) -> int:
    try:
        return path.read_bytes().count(b"\n")
    except FileNotFoundError:  # A live run has just dropped the step.
        return 0
