from rewardsmith.commands.decorator import command
from rewardsmith.pipelines.demo.instructions import run_instructions
from rewardsmith.pipelines.demo.options import DemoOptions
from rewardsmith.pipelines.demo.reading import run_reading
from rewardsmith.pipelines.demo.sentiment import run_sentiment
from rewardsmith.pipelines.recipe.results import Pipeline

_TASKS = {"reading": run_reading, "instructions": run_instructions, "sentiment": run_sentiment}


@command(DemoOptions)
def demo(options: DemoOptions) -> Pipeline:
    """Run the whole pipeline on bundled data, on a CPU."""
    return _TASKS[options.task](options)
