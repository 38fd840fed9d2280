from rewardsmith.audit.results import VerifierAudit
from rewardsmith.core.results import Record
from rewardsmith.evaluate.comparison import Match
from rewardsmith.pipelines.harden.results import Hardened
from rewardsmith.pipelines.recipe.results import Pipeline


class Answer(Record):
    text: str
    exact: bool
    """The fixed verifier accepts it."""
    lenient: bool
    """It names the right answer before any wrong one, in whatever form."""


class Answers(Record):
    """The starting and the tuned model's responses to one test question."""

    prompt: str
    before: Answer
    after: Answer


class Improvement(Record):
    """The shares of the test questions that each model gets right."""

    before: float
    after: float
    gain_ci: tuple[float, float]
    """A 95% interval for `after` minus `before`, paired by question."""


class ReadingDemo(Pipeline):
    """`policy` was trained against the fixed verifier."""

    flawed: VerifierAudit
    fixed: VerifierAudit
    exact: Improvement
    lenient: Improvement
    answers: list[Answers]


class Obedience(Record):
    """The shares of the test set's responses that obey one instruction."""

    instruction: str
    prompts: int
    before: float
    after: float
    example: Match
    """The first of those prompts: `a` is the tuned model's response, and `b` the starting one's."""


class InstructionsDemo(Pipeline):
    """`reward` is the flawed model, and `policy` was trained against the hardened one."""

    hardened: Hardened
    obedience: list[Obedience]

    @property
    def failed(self) -> bool:
        return self.policy is None or self.policy.failed
