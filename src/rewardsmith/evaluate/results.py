"""The results of sampling, scoring and evaluating."""

from pathlib import Path

from rewardsmith.core.results import Finding, Record, Result, Stored, StoredMessages, StoredPrompt
from rewardsmith.evaluate.comparison import Tally


class SampledRow(Record):
    prompt: StoredPrompt
    responses: list[str]
    """The final answers, without reasoning."""
    finished: list[bool]
    reasoning: list[str | None] = []
    """The reasoning before each answer, if the model's chat template separates it."""
    scores: list[float] = []
    """With --reward, each response's, from the highest down."""
    messages: list[StoredMessages] = []
    """With tools or an environment, each episode's messages after the prompt."""


class Samples(Result):
    rows: list[SampledRow]
    out: Path | None


class ScoredRow(Record):
    id: str | int | None = None
    scores: list[float | None]
    members: dict[str, list[float | None]] | None = None
    disagreement: list[float | None] | None = None
    order: list[int] | None = None
    """With --prompt, the responses' indices from best to worst."""


class ScoredRows(Result):
    rows: list[ScoredRow]
    unscored: int
    """Responses whose score is null, such as those over the length limit."""


class ModelScores(Record):
    """Intervals are 95%, and resample whole prompts."""

    model: str
    mean: float
    mean_ci: tuple[float, float]
    pass_at_k: dict[int, float]
    """Empty unless every score is 0 or 1."""
    pass_at_k_ci: dict[int, tuple[float, float]]
    unscored: int
    finished: float
    """The fraction of responses that end before the token limit."""
    response_length: float
    """In tokens."""


class MeanDifference(Record):
    """Model `a`'s mean less that of `b`, the first model, paired by prompt."""

    a: str
    b: str
    mean: float
    mean_ci: tuple[float, float]


class EvaluatedResponse(Stored):
    """A line of `--out`."""

    model: str
    prompt: StoredPrompt
    completion: str
    score: float | None
    finished: bool
    messages: StoredMessages | None = None
    """For an episode, the prompt's messages and all that followed."""


class PolicyEvaluation(Result):
    scorer: str
    prompts: int
    samples: int
    models: list[ModelScores]
    differences: list[MeanDifference]
    findings: list[Finding]


class Method(Tally):
    """One row of a recipe's last table. The tally and the gain are against the starting model."""

    name: str
    model: str
    gain: float | None = None
    """The judge's mean score, minus the starting model's."""
    gain_ci: tuple[float, float] | None = None
    reward: float | None
    kl: float
    """Nats per response, from the model that this method began with."""
    response_length: float
    """In tokens."""
    training_seconds: float
    sampling_seconds: float
    responses: list[str]


class Methods(Record):
    conclusion: str
    judge: str | None
    methods: list[Method]
    findings: list[Finding]
    prompts: list[StoredPrompt]
