from rewardsmith.commands.decorator import command
from rewardsmith.commands.inputs.runs import run_files, run_in
from rewardsmith.report.html.run import write_overlay_page, write_run_page
from rewardsmith.report.options import ReportOptions
from rewardsmith.report.records import read_run
from rewardsmith.report.standings import standings_of
from rewardsmith.report.write import RunReport
from rewardsmith.runs.labels import label_files
from rewardsmith.runs.names import COMPARISON_FILE, OVERLAY_FILE, REPORT_FILE
from rewardsmith.runs.output import output_file


@command(ReportOptions)
def run_report(options: ReportOptions) -> RunReport:
    """Write a self-contained HTML report on a run, finished or not."""
    runs = [read_run(run_in(folder)) for folder in (options.run, *options.others)]
    run, standings = runs[0], standings_of(runs) if options.others else None
    out = options.out or run.path / (OVERLAY_FILE if options.others else REPORT_FILE)
    inputs = {
        "RUN": [file for each in runs for file in run_files(each.path)],
        "labels": [
            file for each in runs for file in label_files(each.path / COMPARISON_FILE) or []
        ],
    }
    with output_file(out, inputs, overwrite=options.overwrite or not options.out) as path:
        if standings:
            write_overlay_page(path, runs, standings)
        else:
            write_run_page(path, run)
    return RunReport(
        out=out,
        steps=run.steps,
        finished=run.finished,
        verdict=run.verdict,
        conclusion=run.conclusion,
        standings=standings,
    )
