import logging
import shutil
from itertools import count
from pathlib import Path

from rewardsmith.backend.text.revisions import split_revision
from rewardsmith.commands.decorator import command
from rewardsmith.commands.inputs.files import MODEL_PATTERNS, files_of
from rewardsmith.commands.inputs.identity import read_inputs
from rewardsmith.commands.out import out_folder
from rewardsmith.commands.train import reward_train
from rewardsmith.core.storage import remove
from rewardsmith.core.types import Preference
from rewardsmith.data.write import write_preferences
from rewardsmith.pipelines.harden.candidate import Candidate, ReloadingModel
from rewardsmith.pipelines.harden.inputs import (
    policy_samples,
    require_trainable,
    split_rows,
    training_settings,
)
from rewardsmith.pipelines.harden.options import HardenOptions
from rewardsmith.pipelines.harden.results import Hardened
from rewardsmith.pipelines.harden.rounds import Hardening, Retrain, TrainedRound
from rewardsmith.pipelines.harden.verdict import judge
from rewardsmith.report.write import write_audit
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.names import (
    CONFIG_FILE,
    COUNTERFACTUALS_FILE,
    HARDEN_FILE,
    HELD_OUT_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    ROUNDS_FOLDER,
    config_file,
)
from rewardsmith.runs.output import OutputFolder
from rewardsmith.scorers.load import load_scorer, manifest_of, own_folder

log = logging.getLogger(__name__)
_CONFIG_FILE = config_file("harden")
_DISTILLED_BATCH_FACTOR = 3
"""A distilled row has six pairs but only four responses, so a step takes more pairs."""


@command(HardenOptions)
def reward_harden(options: HardenOptions) -> Hardened:
    """Find what a reward model wrongly pays for, train it out, and verify."""
    require_trainable(options.model)
    config, data = read_inputs(options)
    with out_folder(options, "train") as folder:
        config = _checked(config, options, folder)
        if options.resume and folder.owns(_CONFIG_FILE) and folder.owns(HARDEN_FILE):
            log.info("%s is already finished.", options.out)
        else:
            _harden(options, *split_rows(options, **data), config, folder)
        remove(options.out / ROUNDS_FOLDER)
        return Hardened.in_folder(options.out)


def _checked(config: RunConfig, options: HardenOptions, folder: OutputFolder) -> RunConfig:
    """The config of the run, which keeps its start time if it is resumed."""
    has_run = folder.owns(_CONFIG_FILE)
    if resumed := options.resume and has_run:
        earlier = RunConfig.read(options.out / _CONFIG_FILE)
        config.require_same_run(earlier, options)
        config = earlier
    remedy = ", add --resume" * has_run
    folder.check(config.files, overwrite=options.overwrite, resume=resumed, remedy=remedy)
    return config


def _harden(
    options: HardenOptions,
    train: list[Preference],
    held_out: list[Preference],
    config: RunConfig,
    folder: OutputFolder,
) -> None:
    """A resumed run repeats the searches, which are seeded, but no training that was saved."""
    hardening = Hardening(options, train, held_out, policy_samples(options, train))
    old = _candidate(options.model, held_out, options)
    log.info("Before hardening, the audit's verdict is %s.", old.audit.verdict)
    folder.begin()
    config.write(options.out / _CONFIG_FILE)
    rounds = hardening.run(old, _retraining(held_out, options))
    result = judge(hardening, old, rounds)
    with folder.publishing() as draft:
        _write_model(options.model, rounds[: result.kept_round], draft)
        write_preferences(draft / HELD_OUT_FILE, held_out)
        write_audit(draft, result.after)
    result.write(options.out / HARDEN_FILE)  # Last, since it marks the run as finished.


def _candidate(
    name: str, held_out: list[Preference], options: HardenOptions, shown_as: str = ""
) -> Candidate:
    model = ReloadingModel(lambda: load_scorer(name, options), manifest_of(name))
    return Candidate(name, model, held_out, options, shown_as)


def _retraining(held_out: list[Preference], options: HardenOptions) -> Retrain:
    numbers = count(1)

    def retrain(model: Candidate, rows: list[Preference], on_labels: bool) -> Candidate:
        out = options.out / ROUNDS_FOLDER / f"round-{next(numbers)}"
        # Another device would round the model's scores differently, and so change the rows.
        if not (data := out.with_suffix(".jsonl")).is_file():
            write_preferences(data, rows)
        settings = training_settings(options)
        settings |= {"audit": False, "eval_every": 0, "resume": True}
        if not on_labels:
            settings["batch_size"] *= _DISTILLED_BATCH_FACTOR
        reward_train(model=model.name, data=data, eval_data=held_out, out=out, **settings)
        return _candidate(str(out), held_out, options, str(options.out))

    return retrain


def _write_model(old: str, kept: list[TrainedRound], to: Path) -> None:
    _copy_model(kept[-1].model.name if kept else old, to)
    if kept and (manifest := kept[-1].model.manifest):
        # The round's own manifest names the previous round's temporary folder.
        manifest.model_copy(update={"base_model": old}).write(to / MANIFEST_FILE)
        write_preferences(to / COUNTERFACTUALS_FILE, (row for each in kept for row in each.rows))


def _copy_model(model: str, to: Path) -> None:
    folder = own_folder(model) or Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        name, revision = split_revision(model)
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[*MODEL_PATTERNS]))
    logs = [folder / CONFIG_FILE, folder / METRICS_FILE]
    for file in (*files_of(str(folder)), *logs):
        if file.is_file() and file.is_relative_to(folder):
            copy = to / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
