from rewardsmith.commands.reward_harden.result import Hardened
from rewardsmith.commands.run.result import Pipeline
from rewardsmith.results.base import Record
from rewardsmith.results.compare import Match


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
