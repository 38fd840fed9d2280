"""The prompts that none of a recipe's stages trained on."""

import logging
from collections.abc import Mapping
from typing import Any

from rewardsmith.commands.run.options import MethodsOptions
from rewardsmith.counts import counted
from rewardsmith.data.read import read_prompts
from rewardsmith.data.split import fingerprint
from rewardsmith.inputs.identity import read_data
from rewardsmith.offline.examples import Split
from rewardsmith.report.records import read_run
from rewardsmith.types import PromptRow

log = logging.getLogger(__name__)


def held_out_prompts(stages: Mapping[str, Any], options: MethodsOptions) -> list[PromptRow]:
    """Those of [compare] or, by default, of the last stage. One for each opening turn."""
    trained = set[str]().union(*(_trained_on(*stage) for stage in stages.items()))
    if options.prompts is not None:
        rows = read_prompts(options.prompts, options)
    else:
        last = list(stages.values())[-1]
        own = last.prompts if "policy" in stages else last.data
        rows = read_prompts(own if last.eval_data is None else last.eval_data, last)
    unseen = {key: row for row in rows if (key := fingerprint(row.prompt)) not in trained}
    seen = sum(fingerprint(row.prompt) in trained for row in rows)
    if seen and options.prompts is not None:
        log.warning("Left out %s of [compare] that a stage trained on.", counted(seen, "prompt"))
    return list(unseen.values())[: options.limit]


def _trained_on(stage: str, options: Any) -> set[str]:
    data = read_data(options)
    if stage != "policy":
        split = Split.of(data["data"], data.get("eval_data"), options)
        return {fingerprint(row.prompt) for row in split.train}
    # The validation set chose best/, so only the test set counts as held out.
    test = None if "eval_data" in data else read_run(options.out).comparison
    held_out = {fingerprint(match.prompt) for match in test.samples} if test else set()
    return {fingerprint(row.prompt) for row in data["prompts"]} - held_out
