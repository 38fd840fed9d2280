import csv
import gzip
import io
import json

import pytest

from rewardsmith.commands.inputs.identity import read_inputs
from rewardsmith.core.types import Preference
from rewardsmith.data.options import ReadOptions
from rewardsmith.data.read import read_preferences, read_prompts
from rewardsmith.data.records import MAX_NESTING, MAX_RECORD_CHARACTERS, MAX_RESPONSES
from rewardsmith.errors import InputError
from rewardsmith.train.reward.options import RewardTrainOptions

ROWS = [
    {"prompt": "¿Qué tal, café?", "chosen": 'Two;\n"lines"', "rejected": "NA"},
    {"prompt": "Agent?", "chosen": "007", "rejected": "null"},
]
EXPECTED = [Preference.of(row["prompt"], (row["chosen"], row["rejected"]), (0, 1)) for row in ROWS]
GOOD = json.dumps(ROWS[1])


def delimited(separator=",", header=("prompt", "chosen", "rejected"), between=()):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [header, *between, *(row.values() for row in ROWS), *between]
    )
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in ROWS)
SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-without-bom.csv": delimited().encode("utf-16-le"),
    "windows.jsonl": LINES.encode("cp1252"),
    "lines.json": LINES.encode(),
    "no-suffix": LINES.encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "pretty.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1).encode(),
    "zipped.jsonl": gzip.compress(LINES.encode()),
    "zipped.CSV.gz": gzip.compress(delimited().encode()),
    "excel.csv": ("sep=;\r\n" + delimited(";")).encode("cp1252"),
    "unicode.txt": delimited("\t").encode("utf-16"),
    "tabs.tsv": delimited("\t").encode(),
    "header.csv": delimited(header=(" Prompt", "CHOSEN ", "Rejected", "")).encode("utf-8-sig"),
    "title.csv": ("Our labels, May\n\n" + delimited("|", between=[[], ["", "", ""]])).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_preferences(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "Какая столица"), ("cp932", "今日の天気")]
)
def test_other_code_pages_are_detected_or_named(tmp_path, encoding, text):
    (tmp_path / "p.txt").write_bytes(text.encode(encoding))
    for options in (None, ReadOptions(encoding=encoding)):
        assert read_prompts(tmp_path / "p.txt", options)[0].prompt == text


def test_one_line_in_another_code_page_is_found_among_english_ones(tmp_path):
    lines = ["How long should I boil an egg for?"] * 100
    lines[50] = "Какая столица"
    (tmp_path / "p.txt").write_bytes("\n".join(lines).encode("cp1251"))
    assert [row.prompt for row in read_prompts(tmp_path / "p.txt")] == lines


def test_a_stray_nul_is_not_taken_for_utf16_and_a_headers_case_does_not_matter(tmp_path):
    rows = 'Question,Ground Truth\nOù est la gare?\0,north\n"Say ""hi"", twice",hi hi\n'
    (tmp_path / "p.csv").write_text(rows, encoding="utf-8")
    task = read_prompts(tmp_path / "p.csv")[0]
    assert (task.prompt, task.reference) == ("Où est la gare?\0", "north")


def test_a_workbook_with_notes_a_title_and_typed_cells(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Question", "Ask Sam"])
    sheet = book.create_sheet("Pairs")
    for row in [["May"], [], list(ROWS[0]), *(list(r.values()) for r in ROWS), [], ["6x7", 42.0]]:
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    rows = read_preferences(tmp_path / "book.xlsx")
    assert rows == [*EXPECTED, Preference.of("6x7", ("42", ""), (0, 1))]
    assert rows[0].origin.endswith("sheet Pairs, row 4")


def test_frames_data_sets_and_what_they_save(tmp_path):
    import datasets
    import pandas

    frame, data = pandas.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)
    frame.to_parquet(tmp_path / "rows.parquet")
    data.save_to_disk(tmp_path / "saved")
    for source in (
        frame,
        data,
        iter(ROWS),
        EXPECTED,
        tmp_path / "rows.parquet",
        tmp_path / "saved",
    ):
        assert read_preferences(source) == EXPECTED
    assert read_preferences(f"{tmp_path}/saved:train[1:]") == EXPECTED[1:]


def test_messages_survive_pandas_and_its_csv(tmp_path):
    import datasets

    turns = [{"role": "system", "content": "It's"}, {"role": "user", "content": "Q"}]
    frame = datasets.Dataset.from_list([{**ROWS[1], "prompt": turns}]).to_pandas()
    frame.to_csv(tmp_path / "frame.csv")
    for source in (frame, tmp_path / "frame.csv"):
        assert read_preferences(source)[0].task.prompt == turns


def test_a_hub_style_folder_with_configs_and_slices(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    for name, text in {"plain/train.csv": delimited(), "other/test.csv": delimited()}.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text, encoding="utf-8", newline="")
    assert read_preferences(f"{folder}#other:test[1:]") == EXPECTED[1:]
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: one\n  data_files: plain/train.csv\n"
        "- config_name: two\n  data_files: other/test.csv\n---\n"
    )
    assert read_preferences(folder, ReadOptions(subset="two", split="train[:1]")) == EXPECTED[:1]
    with pytest.raises(InputError, match="'one', 'two'"):
        read_preferences(folder)


def test_folders_globs_and_mixed_formats(tmp_path):
    (tmp_path / "a.csv").write_bytes(SAVED["excel.csv"])
    (tmp_path / "b[1].jsonl").write_bytes(SAVED["bom.jsonl"])
    (tmp_path / ".hidden.json").write_text("{")
    both = [tmp_path / "a.csv", tmp_path / "b[1].jsonl"]
    for source in (tmp_path, f"{tmp_path}/*", both):
        assert read_preferences(source) == EXPECTED * 2


def test_prompts_from_text_and_from_one_column(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbf[1] One, two\r\n\r\n007\r\n")
    (tmp_path / "p.csv").write_text("Prompt\n[1] One, two\n007\n")
    for name in ("p.txt", "p.csv"):
        assert [row.prompt for row in read_prompts(tmp_path / name)] == ["[1] One, two", "007"]


def ranking(count, **changes):
    return json.dumps({"prompt": "Q", "responses": ["a"] * count, "ranks": [0] * count} | changes)


BROKEN = {
    "valid JSON": '{"prompt": "Q", "chosen',
    "must be an object": "[1, 2]",
    "column that earlier rows have": '{"prompt": "Q", "chosen": "a"}',
    "no 'prompt'": '{"chosen": "It is a", "rejected": "It is b"}',
    "'chosen' must be text, but is null": '{"prompt": "Q", "chosen": null, "rejected": "b"}',
    "valid text": '{"prompt": "Q", "chosen": "\\ud83d", "rejected": "b"}',
    "--encoding": '{"prompt": "Q", "chosen": "\udcff", "rejected": "b"}',
    "assistant's turn": json.dumps(ROWS[1] | {"chosen": [{"role": "user", "content": "a"}]}),
    "2 responses but 1": ranking(2, ranks=[0]),
    "whole numbers": ranking(2, ranks=[0.5, 1]),
    f"limit of {MAX_RESPONSES}": ranking(MAX_RESPONSES + 1),
    f"limit of {MAX_NESTING} levels": ranking(2)[:-1] + f', "x": {"[" * 101}{"]" * 101}}}',
    "nests deeper": "[" * 100_000,
    f"limit of {MAX_RECORD_CHARACTERS:,}": None,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_row_is_named_and_leaves_no_output_unless_skipped(cli, tmp_path, cause):
    broken = BROKEN[cause] or "x" * (MAX_RECORD_CHARACTERS + 1)
    path, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    first = json.dumps(ROWS[0], ensure_ascii=False)
    path.write_text(f"{first}\n\n{broken}\n{GOOD}\n", "utf-8", "surrogateescape")
    stopped = cli("data", "convert", path, "--out", out)
    assert stopped.status == 2
    assert "rows.jsonl, line 3" in stopped.err
    assert cause in stopped.err
    assert list(tmp_path.iterdir()) == [path]
    skipped = cli("data", "convert", path, "--out", out, "--skip-bad-rows", "--json")
    assert skipped.json()["files"][0]["bad_rows"] == 1
    assert read_preferences(out) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"ask,good,bad\nQ,a,b\n", "columns found: ask, good, bad. Known are: chosen"),
        ("a.csv", b"ask,chosen,rejected\nQ,a,b\n", "--columns prompt=NAME"),
        ("a.csv", b'prompt,chosen,rejected\n"Q\nQ",a,b\nQ,a,b,c\n', "line 4: The row has 4 cells"),
        ("a.csv", b'prompt,chosen,rejected\nQ,"a,b\nQ,a,b\n', "line 2: .* Close each quoted cell"),
        ("a.csv", b"prompt,chosen,chosen,rejected\nQ,a,b,c\n", "two columns called 'chosen'"),
        ("a.json", f"[\n{GOOD},\n{GOOD}".encode(), "cut short"),
        ("a.json", f"[\n{GOOD},\n{{oops}}]".encode(), "line 3: This isn't valid JSON"),
        ("a.jsonl.gz", SAVED["zipped.jsonl"][:-20], "Can't read"),
        ("a.parquet", b"PAR1 and no more", "Can't read"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04 and no more", "Can't read"),
        ("a.jsonl", b"\n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_gets_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_preferences(tmp_path / name)


@pytest.mark.parametrize("name", ["missing.jsonl", "data/missing.csv", "*.none", ""])
def test_a_missing_file_is_not_taken_for_a_hub_id(name):
    with pytest.raises(InputError, match="There is no file"):
        read_preferences(name)


def test_a_hub_data_set_is_pinned_and_a_run_records_its_commit(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2/train.csv").write_text(delimited(), encoding="utf-8", newline="")
    load = datasets.load_dataset_builder

    def from_the_hub(path, revision, **settings):
        assert path == "someone/pairs"
        builder = load(str(tmp_path / revision), **settings)
        builder.hash = "abc123"
        return builder

    monkeypatch.setattr(datasets, "load_dataset_builder", from_the_hub)
    options = RewardTrainOptions(data="someone/pairs@v2:train[:1]", model=tmp_path, out="unused")
    config, data = read_inputs(options)
    assert data == {"data": EXPECTED[:1]}
    assert config.data_revisions == {"someone/pairs@v2": "abc123"}
