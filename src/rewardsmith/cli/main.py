"""The `rewardsmith` command."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from cyclopts import App, CycloptsError

from rewardsmith.backend.distributed.environment import launched_rank
from rewardsmith.commands.registry import COMMANDS, GROUPS, Command, load
from rewardsmith.core.endpoint import redact
from rewardsmith.core.formatting import printable, printable_json
from rewardsmith.errors import InputError, RewardsmithError


def main() -> NoReturn:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if sys.argv[1:2] == ["data"]:
        os.environ.setdefault("USE_TORCH", "0")  # Otherwise Datasets spends seconds importing it.
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command line and return its exit status."""
    try:
        action, bound, _ = _app(arguments).parse_args(
            arguments, print_error=False, exit_on_error=False
        )
        return action(*bound.args, **bound.kwargs) or 0
    except CycloptsError as error:
        error.verbose = False
        return _print_error(InputError(str(error)))
    except RewardsmithError as error:
        return _print_error(error)
    except BrokenPipeError:
        return 0
    except OSError as error:
        return _print_error(InputError(str(error)))
    except KeyboardInterrupt:
        return 130


def _app(arguments: list[str]) -> App:
    app = App(
        name="rewardsmith",
        help="From preferences to a reward model, an audit, RL tuning and a blind comparison.",
        version=lambda: version("rewardsmith"),
        help_format="plaintext",
    )
    # --help lists the commands in the order of the work, not of the alphabet.
    for order, (group, summary) in enumerate(GROUPS.items()):
        app.command(App(name=group, help=summary, sort_key=order))
    for order, command in enumerate(COMMANDS, len(GROUPS)):
        group, _, name = command.words.rpartition(" ")
        # Importing every command's options would slow --help.
        action = _action(command) if {*command.words.split()} <= {*arguments} else lambda: 0
        parent = app[group] if group else app
        parent.command(action, name=name, help=command.summary, sort_key=order)
    return app


def _action(command: Command) -> Callable[..., int]:
    from rewardsmith.cli.flags import signature_of
    from rewardsmith.core.options import read_toml

    signature = signature_of(load(command.options))

    def action(*args: Any, config: Any = None, json: bool = False, **kwargs: Any) -> int:
        from rewardsmith.report.terminal.console import log_to_stderr
        from rewardsmith.runs.output import protect_inputs

        given = {
            k: v for k, v in signature.bind(*args, **kwargs).arguments.items() if v is not None
        }
        values = (read_toml(config) if config else {}) | given
        if config and isinstance(out := values.get("out"), str | Path):
            protect_inputs({"--config": [config]}, [Path(out)])
        log_to_stderr(logging.getLogger("rewardsmith"))
        # A library or a reward function may print, which would corrupt the JSON.
        with redirect_stdout(sys.stderr if json else sys.stdout):
            result = load(command.function)(**values)
        if launched_rank():
            return 0  # Rank 0 prints the result. A failing status here would get it killed first.
        if json:
            print(printable_json(result.model_dump_json()))
        else:
            load(command.view)(result)
        return 3 if result.failed else 0

    action.__signature__ = signature  # type: ignore[attr-defined]
    action.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    return action


def _print_error(error: RewardsmithError) -> int:
    print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
    return error.exit_status
