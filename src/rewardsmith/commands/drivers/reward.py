"""The driver of `reward train`."""

from functools import partial

from rewardsmith.backend.distributed.controller import Controller
from rewardsmith.backend.models.classes import classifier_class
from rewardsmith.backend.text.encoder import Encoder
from rewardsmith.backend.workers.loading import load_trainable_classifier
from rewardsmith.commands.drivers.memory_check import check_memory
from rewardsmith.commands.inputs.files import input_files
from rewardsmith.commands.inputs.identity import read_inputs
from rewardsmith.report.terminal.live import reward_progress
from rewardsmith.runs.manifest import read_manifest, trained_prompts
from rewardsmith.runs.run_folder import RunFolder
from rewardsmith.scorers.load import load_scorer, manifest_of
from rewardsmith.train.reward.examples import prepare
from rewardsmith.train.reward.options import RewardTrainOptions
from rewardsmith.train.reward.results import TrainedReward
from rewardsmith.train.reward.run import train_reward


def drive(options: RewardTrainOptions, controller: Controller) -> TrainedReward:
    config, rows = read_inputs(options)
    model, template = options.model, options.template_kwargs
    with RunFolder(options, controller, config, input_files(options)) as folder:
        start = manifest_of(model)
        limit = options.max_length or (start.input.max_length if start else None)
        encoder = Encoder.for_training(model, limit, options.trust_remote_code, template)
        seen = trained_prompts(start)
        data = prepare(rows["data"], rows.get("eval_data"), encoder, options, seen, folder.grouping)
        if not (folder.resumed and read_manifest(folder.path)):  # A finished run loads nothing.
            check_memory(model, classifier_class, folder.pool, options)
        load_start = partial(
            load_trainable_classifier, model, folder.pool, options, encoder.max_length, template
        )
        load_saved = partial(load_scorer, options.out, folder.pool)
        return train_reward(load_start, load_saved, data, options, folder, reward_progress)
