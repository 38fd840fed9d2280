"""Blind comparison of two models' responses to the same prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rewardsmith.core.formatting import counted
from rewardsmith.core.results import Finding
from rewardsmith.core.types import Responder, Task, Transcript
from rewardsmith.evaluate.comparison import Comparison, Match, Tally
from rewardsmith.evaluate.tally import tally
from rewardsmith.scorers.judge import Judge, Margins

# Above any --seed, so that each use of the sampler in a run gets its own random stream.
_SEED_OFFSET = 2**40
_FEW_PROMPTS = 30


@dataclass
class PairwiseEvaluator:
    """Compares models with a baseline, B, whose responses are sampled once and reused."""

    tasks: Sequence[Task]
    b: Responder
    judge: Judge | None
    seed: int
    same_seed: bool = False
    """Both sides use the same random numbers, so responses differ only where the models do."""

    def responses_of(self, a: Responder) -> list[Transcript]:
        return a.respond(self.tasks, seed=self.seed_of_a)

    @property
    def seed_of_a(self) -> int:
        return self.seed + _SEED_OFFSET

    def judged(
        self, ours: Sequence[Transcript], theirs: Sequence[Transcript] | None = None
    ) -> tuple[list[Match], Margins]:
        """Against B's responses, or against edited copies of them."""
        theirs = theirs or self.baseline
        margins: Margins = [None] * len(ours)
        if self.judge and ours:
            margins = self.judge.margins(ours, theirs)
        return [Match.of(*each) for each in zip(ours, theirs, margins, strict=True)], margins

    @cached_property
    def baseline(self) -> list[Transcript]:
        seed = self.seed_of_a + (0 if self.same_seed else _SEED_OFFSET)
        return self.b.respond(self.tasks, seed=seed)


def comparison(
    matches: list[Match], *, a: str, b: str, judge: str | None, caveats: Sequence[Finding] = ()
) -> Comparison:
    count, prompts = tally(matches), len({str(match.prompt) for match in matches})
    limitations = _limitations(count, len(matches), prompts) if judge and matches else ()
    findings = [*caveats, *limitations]
    return Comparison(
        **dict(count), a=a, b=b, judge=judge, prompts=prompts, findings=findings, samples=matches
    )


def _limitations(count: Tally, matches: int, prompts: int) -> Iterator[Finding]:
    if unjudged := matches - count.judged:
        yield Finding(
            code="unjudged",
            severity="warn" if unjudged > 0.1 * matches else "info",
            message=f"The judge gave no verdict on {unjudged} of {matches} pairs, "
            "which are left out.",
            remedy="A scorer gives an over-long response no score. A chat judge needs the pair to "
            "fit its context, and must reply A, B or TIE within --judge-max-tokens.",
        )
    if prompts < _FEW_PROMPTS:
        yield Finding(
            code="few_prompts",
            severity="info",
            message=f"The comparison uses {counted(prompts, 'prompt')}, "
            "so it can detect only a large difference.",
            remedy="About 100 prompts give a confidence interval of plus or minus 0.1.",
        )
    low, high = count.length_controlled_win_rate_ci or (0.0, 1.0)
    if count.leader and low <= 0.5 <= high:
        yield Finding(
            code="length_explains",
            severity="info",
            message="With length controlled, neither model is shown to be better.",
            remedy="Read some responses to see whether the change in length is worth having.",
        )
