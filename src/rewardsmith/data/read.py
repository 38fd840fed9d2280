"""Reading preferences and prompts from any source, in any known layout."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardsmith.core.formatting import counted
from rewardsmith.core.types import TEMPLATE_COLUMN, Preference, Task
from rewardsmith.data.account import Account
from rewardsmith.data.clean import with_responses
from rewardsmith.data.fields import Fields, Row, is_known, parse_columns, plain_name, schema_of
from rewardsmith.data.layouts.base import Layout
from rewardsmith.data.layouts.pairs import IMPLICIT_STRINGS, ChosenAndRejected, StylePairs
from rewardsmith.data.layouts.rankings import CANONICAL, GradedColumns, ResponseList
from rewardsmith.data.layouts.trees import FlatTree, NestedTree
from rewardsmith.data.layouts.unpaired import (
    Demonstration,
    GradedDemonstrations,
    GradedRows,
    NoPreference,
    OneResponse,
    PromptOnly,
    has_preference,
)
from rewardsmith.data.layouts.winners import PairWithWinner, ResponseColumns, flatten_task
from rewardsmith.data.media import MEDIA, refuse_media
from rewardsmith.data.numbers import NumberParser
from rewardsmith.data.options import ReadOptions
from rewardsmith.data.records import BadRow, Table, describe, is_empty, validate
from rewardsmith.data.results import FileSummary
from rewardsmith.data.sources import tables_of
from rewardsmith.data.turns import refuse_partial_weights
from rewardsmith.data.write import PROMPT_COLUMNS
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)

_PREFERENCE_LAYOUTS = (
    "chosen and rejected, with or without a prompt (TRL, HH-RLHF, ShareGPT, Alpaca, OpenAI); "
    "prompt, response_a, response_b and a winner or votes (also Arena and Label Studio); "
    "prompt, responses and ranks or scores; a response and its score or label; OpenAssistant "
    "trees; the public sets in the manual. Name yours with --columns, "
    "as in --columns prompt=ask,chosen=good,rejected=bad"
)
_SFT_LAYOUTS = (
    "messages or ShareGPT conversations; a prompt and a completion; Alpaca's instruction, input "
    "and output; any preference layout. Name your columns with --columns prompt=ask,response=reply"
)
_PROMPT_LAYOUTS = (
    "a prompt, question, instruction or messages column; any preference layout; a text file "
    "with a prompt on each line. Name your column with --columns prompt=NAME"
)
_OR_TASKS = ". For prompts with answers, write --columns prompt=ask,reference=gold"
# These are meant for the model, not for a reward function, so a warning says if they go unread.
_MODEL_INPUT_COLUMNS = (*MEDIA, TEMPLATE_COLUMN, "system", "system_prompt", "tools", "functions")


def read_preferences(
    source: Any,
    options: ReadOptions | None = None,
    *,
    need_ranks: bool = True,
    columns: bool = False,
) -> list[Preference]:
    """One preference for each row, without cleaning.

    With `need_ranks`, a file that has no labels is an error. A single row may still lack them,
    as a skipped labelling task does; `clean` drops it.
    """
    reader = Reader(options, columns=columns)
    return list(reader.preferences(source) if need_ranks else reader.responses(source))


def read_prompts(source: Any, options: ReadOptions | None = None) -> list[Task]:
    """One task for each row, with the row's other columns."""
    return list(Reader(options).prompts(source))


def read_preferences_or_tasks(
    source: Any, options: ReadOptions | None = None, *, columns: bool = False
) -> tuple[list[Preference], list[Task]]:
    """One of the two is empty. The source is read once, since it may be a pipe or an iterator."""
    reader = Reader(options, columns=columns)
    rows = list(reader.preferences(source, or_tasks=True))
    preferences = [row for row in rows if not _is_task(row)]
    if not preferences:
        return [], [row.task for row in rows]
    if bare := [row.origin for row in rows if _is_task(row)]:
        problem = f"{bare[0]}: The row has a prompt but no preference, unlike other rows."
        if not reader.options.skip_bad_rows:
            raise InputError(f"{problem} --skip-bad-rows skips such rows.")
        log.warning("Skipped %s. The first: %s", counted(len(bare), "bad row"), problem)
    return preferences, []


class Reader:
    """Streams rows, and records each table's row count and warnings.

    A table can turn out to be ambiguous at its last row, so act only once a stream has ended.
    With `columns`, a preference's task keeps the row's other columns, for reward functions.
    `converting` prepares rows to be written again. It puts a pair's winner first, allows a file
    with no labels, and keeps only the columns that the layout didn't read.
    """

    def __init__(
        self, options: ReadOptions | None = None, *, columns: bool = False, converting: bool = False
    ) -> None:
        self.options = options or ReadOptions()
        self.accounts: list[Account] = []
        self._mapping = parse_columns(self.options.columns)
        self._converting = converting
        self._columns_of = _unread_columns if converting else _other_columns if columns else None

    def preferences(self, source: Any, *, or_tasks: bool = False) -> Iterator[Preference]:
        """Labelled rows. With `or_tasks`, a row that has only a task gives no responses."""
        for table, account in self._tables(source):
            labelled = False
            layouts = [*[NoPreference()] * or_tasks, StylePairs(), *self._labelled(), GradedRows()]
            for row in self._preferences(table, account, layouts):
                labelled = labelled or row.ranks is not None or (or_tasks and _is_task(row))
                reorder = self._converting and account.layouts != [CANONICAL]
                swap = reorder and len(row.responses) == 2 and row.pairs() == [(1, 0)]
                yield with_responses(row, [1, 0]) if swap else row
            if account.rows and not labelled:
                problem = f"{table.name} has no labels: no row has ranks, scores or a winner."
                if not self._converting:
                    raise InputError(f"{problem} Add them, or name their column with --columns.")
                log.warning("%s If it has, name their column with --columns.", problem)

    def responses(self, source: Any) -> Iterator[Preference]:
        """Rows to score: they need no labels, and their responses keep their order."""
        for table, account in self._tables(source):
            layouts = [*self._labelled(scoring=True), ResponseColumns(), OneResponse()]
            yield from self._preferences(table, account, layouts)

    def demonstrations(self, source: Any) -> Iterator[Preference]:
        """Rows for SFT: each has one response, or several that are ranked."""
        for table, account in self._tables(source):
            layouts = [*self._labelled(), GradedDemonstrations(), Demonstration()]
            yield from self._preferences(table, account, layouts)

    def prompts(self, source: Any) -> Iterator[Task]:
        for table, account in self._tables(source):
            trees = [NestedTree(), FlatTree()]
            layouts = [*trees, ChosenAndRejected(), ResponseColumns(), PromptOnly()]
            for row, tasks in self.parsed(table, account, layouts, for_prompts=True):
                account.rows += len(tasks)
                yield from (_with_reference(task, row, _other_columns(row)) for task in tasks)

    def summaries(self) -> list[FileSummary]:
        return [account.summary() for account in self.accounts]

    def _labelled(self, *, scoring: bool = False) -> list[Layout]:
        return [
            NestedTree(),
            FlatTree(),
            ChosenAndRejected(),
            ResponseList(scoring=scoring),
            PairWithWinner(self.options.winner_values),
            GradedColumns(scoring=scoring),
        ]

    def _tables(self, source: Any) -> Iterator[tuple[Table, Account]]:
        """Tables that share a name, as data frames do, are numbered so that origins differ."""
        accounts, seen = [], Counter[str]()
        for table in tables_of(source, self.options, self._mapping):
            seen[table.name] += 1
            if seen[table.name] > 1:
                table = replace(table, name=f"{table.name} ({seen[table.name]})")
            accounts.append(account := Account(table.name, NumberParser(table.numeric_cells)))
            self.accounts.append(account)
            yield table, account
            account.report()
        if not any(account.rows for account in accounts):
            names = ", ".join(account.name for account in accounts) or str(source)
            raise InputError(f"There are no rows to read in {names}. Give data that has some.")

    def _preferences(
        self, table: Table, account: Account, layouts: Sequence[Layout]
    ) -> Iterator[Preference]:
        waiting = {}  # The columns of rows that a layout groups, and yields when the table ends.
        for row, found in self.parsed(table, account, layouts):
            account.rows += len(found)
            columns = self._columns_of(row) if self._columns_of else None
            if columns and not found:
                waiting[row.origin] = row, columns
            for each in found:
                yield _as_task(each, row) if _is_task(each) else _with_columns(each, row, columns)
        for layout in layouts:
            for each in layout.finish():
                account.rows += 1
                yield _with_columns(each, *waiting[each.origin]) if each.origin in waiting else each

    def parsed(
        self, table: Table, account: Account, layouts: Sequence[Layout], for_prompts: bool = False
    ) -> Iterator[tuple[Row, list[Any]]]:
        """Each good row, with its tasks if `for_prompts`, and otherwise its preferences."""
        matched: dict[tuple[Any, ...], tuple[Fields, Layout]] = {}
        good_rows = 0
        for location, record in table.records:
            origin = f"{table.name}, {location}"
            try:
                values = _values(record)
                if (columns := tuple(values)) not in matched:
                    fields = self._fields(values, for_prompts=for_prompts)
                    row = Row(values, fields, table, origin, account)
                    matched[columns] = fields, _match(row, layouts, for_prompts)
                    fields.used = {PROMPT_COLUMNS}  # Forget the columns read while matching.
                fields, layout = matched[columns]
                fields.note_filled(values)
                row = Row(values, fields, table, origin, account)
                if self.options.refuses_media:
                    refuse_media(row)
                if self.options.trains_turns:
                    for path in fields.paths.values():
                        refuse_partial_weights(values.get(path[0]))
                yield row, layout.prompts(row) if for_prompts else layout.parse(row)
                good_rows += 1
            except BadRow as error:
                if not self.options.skip_bad_rows:
                    hint = " --skip-bad-rows skips such rows." if good_rows else ""
                    raise InputError(f"{origin}: {error}{hint}") from None
                account.skipped.append((origin, str(error)))
        if account.skipped and not good_rows:
            raise InputError("No row can be read. {}: {}".format(*account.skipped[0]))
        account.numbers.require_unambiguous()
        unused = {str(column) for fields, _ in matched.values() for column in fields.unused()}
        account.unused |= unused.intersection(_MODEL_INPUT_COLUMNS)
        if not for_prompts:
            account.other_columns = unused.difference(_MODEL_INPUT_COLUMNS)
        has_winner = any(isinstance(layout, PairWithWinner) for _, layout in matched.values())
        if self.options.winner_values and not has_winner:
            log.warning("--winner-values has no effect on %s: no winner is read.", table.name)

    def _fields(self, values: Mapping[Any, Any], *, for_prompts: bool) -> Fields:
        plain = Fields(tuple(values), self._mapping)
        schema = schema_of(values, plain)
        if schema is None or (for_prompts and "prompt" not in schema.mapping):
            return plain
        fields = Fields(tuple(values), self._mapping, schema)
        if self.options.winner_values:
            fields.converters.pop("winner", None)
        return fields


def _values(record: Any) -> Any:
    if isinstance(record, BadRow):
        raise record
    validate(record)
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, dict):
        raise BadRow(f"A row must be an object with named columns, not {describe(record)}.")
    return flatten_task(record)


def _match(row: Row, layouts: Sequence[Layout], for_prompts: bool) -> Layout:
    columns, account = row.fields.columns, row.account
    layout, name = next(((each, n) for each in layouts if (n := each.name(row))), (None, ""))
    if layout is None:
        listed = ", ".join(map(str, columns))[:500] or "none"
        if account.layouts:
            raise BadRow(f"A column that earlier rows have is missing. This row has: {listed}.")
        known = _PROMPT_LAYOUTS if for_prompts else _PREFERENCE_LAYOUTS
        known = _SFT_LAYOUTS if isinstance(layouts[-1], Demonstration) else known
        known += _OR_TASKS * isinstance(layouts[0], NoPreference)
        raise BadRow(f"No known layout fits the columns found: {listed}. Known are: {known}.")
    if name == IMPLICIT_STRINGS and name not in account.layouts:
        if account.layouts:
            raise BadRow("The row has no 'prompt', unlike the earlier rows. Add one.")
        if unused := [str(column) for column in columns if not is_known(column, {})]:
            log.warning(
                "%s has no prompt column, so the responses' shared opening is the prompt. "
                "If it is in %s, pass --columns prompt=NAME.",
                account.name,
                " or ".join(unused),
            )
    # A schema's name and caution describe its own label, not one that the user has named.
    own_label = row.fields.mapped & {"winner", "score", "rank", "chosen"}
    schema = None if for_prompts or own_label else row.fields.schema
    if (name := schema.name if schema else name) not in account.layouts:
        account.layouts.append(name)
        if schema and schema.caution:
            account.cautions.append(schema.caution)
    return layout


def _is_task(found: Preference) -> bool:
    return not found.responses and found.ranks is None


def _as_task(found: Preference, row: Row) -> Preference:
    """A right response is put in the column `response`, which is where an audit looks."""
    columns, fields = _other_columns(row), row.fields
    if "response" in fields and (
        "response" in fields.mapped or plain_name(fields.column("response")) == "response"
    ):
        columns["response"] = row.content("response")
    return Preference(_with_reference(found.task, row, columns), (), origin=row.origin)


def _with_columns(found: Preference, row: Row, columns: dict[str, Any] | None) -> Preference:
    return found.with_task(_with_reference(found.task, row, columns)) if columns else found


def _with_reference(task: Task, row: Row, columns: dict[str, Any]) -> Task:
    """The task with these columns, and with the reference that --columns names, if it names one."""
    task = task.with_columns(columns)
    if "reference" in row.fields:
        named = row.fields.column("reference")
        return replace(task, reference=row.peek("reference"), reference_column=named)
    label = columns.get("label", columns.get("labels"))  # OpenRLHF's name for the reference.
    if task.reference is None and label is not None and not has_preference(row):
        return replace(task, reference=label)
    return task


def _unread_columns(row: Row) -> dict[str, Any]:
    read = row.fields.used.union(_MODEL_INPUT_COLUMNS) - {PROMPT_COLUMNS}
    unread = {c: value for c, value in row.values.items() if c not in read and not is_empty(value)}
    return _other_columns(replace(row, values=unread))


def _other_columns(row: Row) -> dict[str, Any]:
    own = row.fields.paths.get("prompt")
    others = {column: value for column, value in row.values.items() if (column,) != own}
    if isinstance(others.get(PROMPT_COLUMNS), dict):
        others.update(others.pop(PROMPT_COLUMNS))
    return others
