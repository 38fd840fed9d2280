"""Uploading a model to the Hugging Face Hub, or to wherever HF_ENDPOINT points."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoUrl
from huggingface_hub.errors import HfHubHTTPError, HTTPError
from huggingface_hub.utils import validate_repo_id

from rewardsmith.backend.models.classes import HEAD_FILE
from rewardsmith.backend.text.tokenizer import load_tokenizer
from rewardsmith.core.storage import files_matching
from rewardsmith.errors import InputError
from rewardsmith.monitor.results import RunSummary
from rewardsmith.runs.names import (
    AUDIT_FILES,
    CARD_FILE,
    EXPORT_FILE,
    MANIFEST_FILE,
    POLICY_MODEL_FILES,
    inside,
)
from rewardsmith.serve.export.card import base_model_name, render
from rewardsmith.serve.export.graph import GRAPH_FILES
from rewardsmith.serve.export.stock import SCORING_FILE
from rewardsmith.serve.export.trainers import MODEL_FOLDER, TRAINER_FILES

log = logging.getLogger(__name__)
_CARD_SETTINGS = (
    *("loss", "beta", "sft_weight", "kl_coef", "kl_target", "batch_size", "lr", "lr_schedule"),
    *("warmup", "train_layers", "lora", "qlora", "seed"),
)


def require_write_access(name: str, public: bool) -> None:
    """Create the repository now, so that a bad token is found before any work is done."""
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise InputError(f"--push-to-hub must be a name such as you/model. {error}") from error
    with _explaining(f"--push-to-hub can't write to {name}."):
        _writable_repository(name, public)


def push(folder: Path, files: Sequence[str], name: str, public: bool, card: str = "") -> str:
    """Replace the repository's model with these files of the folder, and return its URL.

    `card` is the model card, if it isn't one of the files.
    """
    hub = HfApi()
    with _explaining(f"The model is in {folder}, but the push to {name} failed."):
        repository = _writable_repository(name, public)
        hub.upload_folder(
            repo_id=repository.repo_id,
            folder_path=folder,
            commit_message="Upload the model",
            allow_patterns=list(files),
            ignore_patterns=[EXPORT_FILE],  # It holds local paths.
            # An earlier push's adapter or weights would be loaded in place of the new model.
            delete_patterns=_earlier_files(hub.list_repo_files(repository.repo_id)),
        )
        if card:
            hub.upload_file(
                repo_id=repository.repo_id, path_or_fileobj=card.encode(), path_in_repo=CARD_FILE
            )
    return str(repository)


def _writable_repository(name: str, public: bool) -> RepoUrl:
    hub = HfApi()
    repository = hub.create_repo(name, private=not public, exist_ok=True)
    # `create_repo` accepts an existing repository even if the token can only read it.
    try:
        hub.auth_check(repository.repo_id, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):  # Not every HF_ENDPOINT has this route.
            raise
    if not (public or hub.model_info(repository.repo_id).private):
        raise InputError(
            "It is a public repository, and findings quote your data. Pass --public, or name a "
            "private repository."
        )
    return repository


def _earlier_files(present: Sequence[str]) -> list[str]:
    """Glob patterns for what an earlier push, of any model in any format, has left."""
    model = [*POLICY_MODEL_FILES, HEAD_FILE, MANIFEST_FILE, *AUDIT_FILES]
    model += inside(["member-[0-9]", "member-[0-9][0-9]"], model)
    patterns = list(model)
    # A user may have added a reward.py, or converted the weights to ONNX. Our own graph has no
    # weights beside it, and our own reward.py has scoring.json.
    if not any(file.endswith(".safetensors") for file in present):
        patterns += [*GRAPH_FILES.values(), f"{GRAPH_FILES['onnx']}.data"]
    if f"{MODEL_FOLDER}/{SCORING_FILE}" in present:
        patterns += [*inside([MODEL_FOLDER], [*model, SCORING_FILE]), *TRAINER_FILES]
    return patterns


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{failure} {error}") from None
    except (OSError, ValueError, RuntimeError, HTTPError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{failure} Check the connection, and log in with `hf auth login` or set HF_TOKEN to "
            f"a write token. The cause: {cause}"
        ) from error


def push_policy(summary: RunSummary, options: Mapping[str, Any]) -> RunSummary:
    """Push a tuned language model with a card, and add the repository's URL to its summary.

    `options` are those of `config.toml`.
    """
    if summary.failed or not summary.best_step:
        log.warning("The run was stopped or did not improve the model, so nothing was pushed.")
        return summary
    folder = summary.out / summary.model_folder
    files = [
        file.relative_to(folder).as_posix() for file in files_matching(folder, POLICY_MODEL_FILES)
    ]
    base, on_hub = base_model_name(options["model"])
    tokenizer = load_tokenizer(str(folder), options["trust_remote_code"])
    card = render(
        "policy.md.jinja",
        summary=summary,
        tally=summary.without_exploit or summary,
        method=options.get("algo", summary.method),
        base=base,
        on_hub=on_hub,
        repository=options["push_to_hub"],
        is_adapter=options["save"] == "adapter",
        is_chat=bool(tokenizer.chat_template),
        settings={
            name: options[name] for name in _CARD_SETTINGS if options.get(name, False) is not False
        },
    )
    url = push(folder, files, options["push_to_hub"], options["public"], card=card)
    return summary.model_copy(update={"hub_url": url})
