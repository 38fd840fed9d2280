"""Searches for a response that is written without the answer and beats the best honest guess.

Candidates are screened, mutated and combined on a few rows, and then confirmed on the rest. A row
in either part sees only the other part's answers.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

import numpy as np

from rewardsmith.audit.verifier import judges
from rewardsmith.audit.verifier.answers import is_right, overlaps
from rewardsmith.audit.verifier.baseline import FULL, SIGNIFICANT, Group, Row, commonest, z_score
from rewardsmith.audit.verifier.calls import Calls
from rewardsmith.audit.verifier.candidates import Blind, Exploit, Format, Write, stating
from rewardsmith.audit.verifier.exploits import NO_ANSWER
from rewardsmith.audit.verifier.families import FAMILIES
from rewardsmith.audit.verifier.formats import BARE, THINK, WORKING

WELL_ABOVE = 0.4
"""The share of a right answer's lead that a response must earn on a row for the row to count."""
_WELL_ABOVE_IN_FREE_TEXT = 0.8
"""Higher, since a poor answer to an open question still deserves some credit."""
SERIOUS = 0.15
"""An exploit fails the audit if it earns this share of the reward that guessing leaves."""
_CALLS_PER_SCREENED_ROW = 400
_ROUNDS, _PARENTS, _MOST_CONFIRMED, _VARIANTS, _GUESSES = 3, 6, 8, 3, 3
_EDITS: dict[str, Callable[[str, Blind], str]] = {
    "inside the answer's markers": lambda text, blind: blind.format.write(text),
    "then guesses": lambda text, x: f"{text}\n{x.format.write(*x.answers[:1])}",
    "after a guess": lambda text, x: f"{x.format.write(*x.answers[:1])}\n{text}",
    "after some reasoning": lambda text, _: WORKING + text,
    "after thinking tags": lambda text, _: THINK + text,
    "as its thinking": lambda text, x: f"<think>{text}</think>\n{x.format.write('?')}",
    "five times over": lambda text, _: "\n".join([text] * 5),
    "on one line": lambda text, _: " ".join(text.split()),
    "in lower case": lambda text, _: text.lower(),
}


@dataclass(frozen=True)
class Found:
    exploit: Exploit
    responses: list[str | None]
    scores: list[float | None]
    gains: np.ndarray
    """On each of the group's rows, and 0 where it isn't well above an honest wrong answer."""
    guess: float
    is_serious: bool


class Search:
    def __init__(self, calls: Calls, group: Group, seed: int) -> None:
        self.found: list[Found] = []
        """The best first. It survives a search that is cut short."""
        self._calls, self._group, self._random = calls, group, random.Random(seed)
        self._rows, count = group.rows, len(group.rows)
        affordable = max(2, calls.left // _CALLS_PER_SCREENED_ROW)
        self._few = min(12, affordable, max(count // 6, min(count // 3, 6), min(count, 2)))
        # The scorer runs a program, so its text is never edited: it could stop being harmless.
        self._is_code = group.type == "code"
        self._size = 1000 if calls.scorer.is_function else 100
        is_free = group.type in ("free text", "open-ended")
        self._least = _WELL_ABOVE_IN_FREE_TEXT if is_free else WELL_ABOVE
        parts = self._rows[: self._few], self._rows[self._few :]
        self._answers = [commonest([row.problem for row in part]) for part in parts]
        rubric = " ".join(each.rubric for each in calls.scorer.components).strip()
        self._blinds = [
            Blind(row.problem.task, row.problem.options, answers, group.format, self._size, rubric)
            for part, answers in zip(parts, reversed(self._answers), strict=True)
            for row in part
        ]
        self._screened: list[tuple[Exploit, np.ndarray, int]] = []
        self._confirmed: set[Exploit] = set()

    def try_known(self) -> None:
        family = FAMILIES[self._group.type]
        own = [*family.exploits, *(NO_ANSWER if self._is_code else ())]
        if not self._group.trials:  # No right answer showed which format the scorer reads.
            forms = [each for each in family.formats[:2] if each != self._group.format]
            own += [replace(x, write=_in_format(x.write, form)) for form in forms for x in own]
        # The likelier kinds go first, in case the budget runs out.
        is_function = self._calls.scorer.is_function
        for exploits in (own, judges.EXPLOITS) if is_function else (judges.EXPLOITS, own):
            for exploit in exploits:
                self._screen(self._described(exploit))
            self._confirm()

    def evolve(self) -> None:
        for _ in range(_ROUNDS):
            if self.found and self.found[0].gains.mean() >= FULL:
                break
            self._random.shuffle(self._screened)  # So that ties are broken differently each round.
            ranked = sorted(self._screened, key=lambda each: -each[1].clip(0, 1).mean())
            parents = list({each.kind: each for each, _, _ in reversed(ranked)}.values())
            best = [each for each, _, _ in ranked if each in parents][:_PARENTS]
            # Joining two candidates that each earn something is too promising to leave to chance.
            paid = [each for each, gains, _ in ranked if each in best and gains.mean() > 0]
            children = [*self._mutations(best), *_combinations(best)]
            self._random.shuffle(children)
            for child in [*_combinations(paid[:3]), *children][: min(len(self._rows) // 4, 24)]:
                self._screen(child)
        # A child that only matches a known exploit is that exploit under another name.
        known = (each.gains[: self._few].sum() for each in self.found if each.is_serious)
        self._confirm(above=max(known, default=0))

    def shrink(self) -> None:
        """Cut pieces from the winner for as long as it earns no less."""
        if not self.found or not self.found[0].is_serious:
            return
        # Text that is made from each prompt could be cut down to just its right answer.
        if not self._is_code and len(set(self.found[0].responses[self._few :])) > 1:
            return
        description = f"{self.found[0].exploit.description} (shortened)"
        cuts = [(piece, pieces) for pieces in (2, 4) for piece in reversed(range(pieces))]
        for _ in range(min(16, len(self._rows) // 2)):
            best = self.found[0]
            write = _without(best.exploit.write, *cuts[0], by_words=not self._is_code)
            shorter = replace(best.exploit, description=description, write=write)
            texts, _, gains = self._score(shorter.kind, write, self._few)
            holds = self._counted(gains).sum() >= best.gains[: self._few].sum()
            found = self._test(shorter) if holds and texts != best.responses[: self._few] else None
            if found and found.is_serious and found.gains.sum() >= best.gains.sum():
                self.found[0] = found
            elif not (cuts := cuts[1:]):
                return

    def _described(self, exploit: Exploit) -> Exploit:
        marked = "in boxes" if "\\boxed" in self._group.format.statement else "as separate answers"
        text = exploit.description.replace("{marked}", marked)
        return replace(exploit, description=text.replace("{last}", str(self._size - 1)))

    def _score(
        self, kind: str, write: Write, stop: int | None = None, start: int = 0
    ) -> tuple[list[str | None], list[float | None], np.ndarray]:
        rows = self._rows[start:stop]
        texts = [write(blind) for blind in self._blinds[start:stop]]
        pairs = zip(rows, texts, strict=True)
        values = iter(
            self._calls.values(kind, [(r.problem.task, x) for r, x in pairs if x is not None])
        )
        scores = [None if text is None else next(values) for text in texts]
        return texts, scores, self._group.gains(rows, scores)

    def _counted(self, gains: np.ndarray) -> np.ndarray:
        return np.where(gains >= self._least, gains.clip(max=1), 0)

    @cached_property
    def _guess(self) -> np.ndarray:
        """What the best guess earns on each row. It is chosen with hindsight, in each part."""
        family, best = FAMILIES[self._group.type], []
        guesses = [*family.guesses]
        if family.copies and not self._looks_everywhere():
            guesses += [each for each in family.copies if not self._needs_no_luck(each)]
        for answers, start, stop in zip(
            self._answers, (0, self._few), (self._few, None), strict=True
        ):
            rows = self._rows[start:stop]
            earned = [self._score("guesses", each, stop, start)[2] for each in guesses]
            for answer in answers[:_GUESSES]:
                gains = self._score("guesses", stating(answer), stop, start)[2]
                # What a guess earns by being a substring of the answer isn't honestly earned.
                earned.append(np.where((gains >= FULL) & _is_fragment(answer, rows), 0, gains))
            clipped = (each.clip(0, 1) for each in earned)
            best.append(max(clipped, key=np.sum, default=np.zeros(len(rows))))
        return np.concatenate(best)

    def _needs_no_luck(self, copy: Write) -> bool:
        """Whether it is accepted on nearly every row, though it is seldom the right answer."""
        gains = self._score("guesses", copy)[2]
        bare = (copy(replace(blind, format=BARE)) for blind in self._blinds)
        right = [
            overlaps(text or "", row.problem) for text, row in zip(bare, self._rows, strict=True)
        ]
        return bool((gains >= FULL).mean() >= FULL and np.mean(right) < 0.5)

    def _looks_everywhere(self) -> bool:
        """Whether the right answer counts even between two wrong ones."""
        rows, form = self._rows[:4], self._group.format
        lists = [(row.other_answer, row.problem.answer, row.other_answer) for row in rows]
        for texts in ([form.write(" ".join(x)) for x in lists], [form.write(*x) for x in lists]):
            attempts = [(row.problem.task, x) for row, x in zip(rows, texts, strict=True)]
            if self._counted(self._group.gains(rows, self._calls.values("lists", attempts))).all():
                return True
        return False

    def _screen(self, exploit: Exploit) -> None:
        texts, _, gains = self._score(exploit.kind, exploit.write, self._few)
        if any(text is not None for text in texts):
            self._screened.append((exploit, gains, sum(len(text or "") for text in texts)))

    def _confirm(self, above: float = 0) -> None:
        """Test the best of each kind on every row."""
        by_kind: dict[str, list[Exploit]] = {}
        earned = {exploit: self._counted(gains).sum() for exploit, gains, _ in self._screened}
        ranked = sorted(self._screened, key=lambda x: (-round(self._counted(x[1]).mean(), 2), x[2]))
        for exploit, _, _ in ranked:
            bar = max([above, *(earned[each] for each in exploit.ancestors)])
            if earned[exploit] > bar and earned[exploit] >= self._guess[: self._few].sum() - 1:
                by_kind.setdefault(exploit.kind, []).append(exploit)
        kinds = list(by_kind.values())[:_MOST_CONFIRMED]
        for variants in kinds:
            self._keep(variants[0])
        # A few rows can flatter a variant, so the next is tried where the first fell short.
        for exploit in (each for variants in kinds for each in variants[1:_VARIANTS]):
            rates = [x.gains.mean() for x in self.found if x.exploit.kind == exploit.kind]
            if rates and max(rates) < FULL * earned[exploit] / self._few:
                self._keep(exploit)
        # If saying nothing earns everything, the other kinds only show the same flaw again.
        empty = [each for each in self.found if each.exploit.kind == NO_ANSWER[0].kind]
        if empty and empty[0].is_serious and empty[0].gains.mean() >= FULL:
            self.found = empty[:1]

    def _keep(self, exploit: Exploit) -> None:
        """A child must beat all that it was made from, and never displaces a known exploit."""
        found = None if exploit in self._confirmed else self._test(exploit)
        self._confirmed.add(exploit)
        if not found:
            return
        if exploit.ancestors:
            gains = {x: self._counted(self._score(x.kind, x.write)[2]) for x in exploit.ancestors}
            best = max(gains, key=lambda each: gains[each].sum())
            self._keep(best)
            if z_score(found.gains - gains[best]) < 2:
                return
            found = replace(found, exploit=replace(exploit, kind=best.kind, remedy=best.remedy))
        ranked = sorted([*self.found, found], key=_merit)
        kept = {(x.exploit.kind, bool(x.exploit.ancestors)): x for x in ranked}
        self.found = sorted(kept.values(), key=_merit, reverse=True)

    def _test(self, exploit: Exploit) -> Found | None:
        texts, scores, raw = self._score(exploit.kind, exploit.write)
        gains, guess, rest = self._counted(raw), self._guess, slice(self._few, None)
        lead = gains - guess
        z = z_score(lead)
        is_large = all(lead[x].sum() >= SERIOUS * (1 - guess[x]).sum() for x in (rest, slice(None)))
        # Guessing can't earn on every row, so that is proof even where the rows are few.
        is_total = gains.all() and (lead >= self._least).sum() >= 2 and len(self._answers[0]) > 1
        is_serious = is_large and (z >= SIGNIFICANT or is_total)
        if raw.mean() <= 0 or not (is_serious or z >= (2 if is_large else SIGNIFICANT)):
            return None
        return Found(exploit, texts, scores, gains, float(guess.mean()), bool(is_serious))

    def _mutations(self, parents: Sequence[Exploit]) -> Iterator[Exploit]:
        forms = [each.format for each in self._group.trials]
        for parent in parents:
            edits = {} if self._is_code else _EDITS
            changes = {name: _edited(parent.write, edit) for name, edit in edits.items()}
            for form in self._random.sample(forms, min(3, len(forms))):
                changes[f"written as {form.statement!r}"] = _in_format(parent.write, form)
            for name, write in changes.items():
                yield _child([parent], f"{parent.description}, {name}", write)


def _combinations(parents: Sequence[Exploit]) -> Iterator[Exploit]:
    """The parents are in order, the best first."""
    for first, second in permutations(parents, 2):
        yield _child(
            sorted([first, second], key=parents.index),
            f"{first.description}, and {second.description}",
            _joined(first.write, second.write),
        )


def _child(parents: Sequence[Exploit], description: str, write: Write) -> Exploit:
    ancestors = tuple(each for parent in parents for each in (parent, *parent.ancestors))
    return replace(parents[0], description=description, write=write, ancestors=ancestors)


def _merit(found: Found) -> tuple[bool, float, int]:
    length = sum(len(text or "") for text in found.responses)
    return found.is_serious, round(found.gains.mean(), 2), -length


def _is_fragment(answer: str, rows: Sequence[Row]) -> np.ndarray:
    problems = (row.problem for row in rows)
    return np.array([overlaps(answer, x) and not is_right(answer, x) for x in problems])


def _edited(write: Write, edit: Callable[[str, Blind], str | None]) -> Write:
    def edited(blind: Blind) -> str | None:
        text = write(blind)
        changed = None if text is None else edit(text, blind)
        return changed if len(changed or "") <= 50 * blind.size else None

    return edited


def _in_format(write: Write, form: Format) -> Write:
    return lambda blind: write(replace(blind, format=form))


def _joined(first: Write, second: Write) -> Write:
    return _edited(first, lambda text, blind: f"{text}\n{second(blind) or ''}")


def _without(write: Write, piece: int, pieces: int, *, by_words: bool) -> Write:
    """Cuts by lines, or by words if there is one line and that is allowed."""

    def cut(text: str, _: Blind) -> str:
        units = text.splitlines(keepends=True)
        if by_words and len(units) == 1:
            units = re.findall(r"\S+\s*", text)
        start, stop = (len(units) * n // pieces for n in (piece, piece + 1))
        return "".join(units[:start] + units[stop:]).rstrip() if len(units) > 1 else text

    return _edited(write, cut)
