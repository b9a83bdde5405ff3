"""The lines that a command prints before it trains."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trainables.config import Config
from trainables.data.tasks import CUSTOM_TASK, TASKS
from trainables.errors import format_list
from trainables.registry import get_settings_class
from trainables.settings import FROZEN_RECIPE, Settings, Value
from tuner.execution.resources import ResourceAllocator
from tuner.reporting.formatting import (
    format_assignments,
    format_count,
    format_duration,
    format_setting,
)
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import MeasurementPoint
from tuner.storage.study_spec import StudySpec

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits

OVERHEAD_SECONDS = 8  # for the workers to start, and for the figures at the end
SHOWN_SETTINGS = ("backbone", "image_size", "batch_size", "flip")


def format_title(config: Config, settings_class: type[Settings] | None = None) -> str:
    """Return 'METHOD on TASK'. Pass `settings_class` to avoid importing a plug-in's code."""
    task = "your images" if config.task == CUSTOM_TASK else config.task
    return f"{(settings_class or get_settings_class(config.method)).title} on {task}"


def describe_splits(data: DataSplits) -> list[str]:
    sizes = data.get_sizes()
    return [
        *data.messages,
        f"Source: {sizes['source']:,} training and {sizes['source_validation']:,} held-out images, "
        f"in {len(data.classes):,} classes: {format_list(data.classes, 10)}.",
        f"Target: {sizes['target']:,} unlabeled training, {sizes['validation']:,} validation and "
        f"{sizes['test']:,} test images.",
    ]


def describe_recipe(config: Config, inferred_defaults: Mapping[str, Value]) -> list[str]:
    if TASKS[config.task].collection == "digits" and not config.settings["flip"]:
        return []
    reason = ", chosen for these images and this machine" if "recipe" in inferred_defaults else ""
    settings = format_assignments({name: config.settings[name] for name in SHOWN_SETTINGS})
    lines = [f"Recipe {config.recipe}{reason}: {settings}"]
    if inferred_defaults.get("recipe") == FROZEN_RECIPE:
        lines.append("The backbone stays frozen. To fine-tune one instead, add --recipe photos.")
        if "temperature" in inferred_defaults:
            lines.append("It uses our initial config. For the paper's, add --recipe frozen.")
    elif config.settings["flip"] and config.task == CUSTOM_TASK:
        lines.append("Images are mirrored at random. For digits or text, add --set flip=false.")
    elif "flip" in inferred_defaults and config.settings.get("transform") != "flip":
        lines.append("Images are never mirrored. Unless they show text, --set flip=true may help.")
    return lines


def describe_cluster(allocator: ResourceAllocator) -> list[str]:
    state = allocator.cluster_state
    cpus = format_count(round(sum(node.cpu for node in state.alive_nodes.values())), "CPU")
    gpus = format_count(round(sum(node.gpu for node in state.alive_nodes.values())), "GPU")
    line = f"Cluster: {format_count(len(state.alive_nodes), 'node')}, {cpus}, {gpus}."
    if state.pending_worker_count:
        line += f" Still joining: {format_count(state.pending_worker_count, 'worker')}."
    if state.planned_nodes:
        line += f" It may grow to {format_count(len(state.planned_nodes), 'worker')}."
    return [line]


def describe_measurements(
    spec: StudySpec, points: Sequence[MeasurementPoint], run_count: int, remaining_count: int
) -> list[str]:
    """Describe a sweep or an ablation of `run_count` runs, of which `remaining_count` are left."""
    groups: dict[str, list[str]] = defaultdict(list)
    for point in points:
        if point.phase == "ablation":
            groups[point.group_name].append(point.name)
        for name in point.group_name.split() if point.phase == "sweep" else ():
            groups[name].append(format_setting(point.config.settings[name]))
    first, config = points[0], spec.reference_config
    lines = [f"{first.phase.capitalize()} of {format_title(config)}, around trial {first.parent}:"]
    lines += [f"  {name}: {', '.join(dict.fromkeys(values))}" for name, values in groups.items()]
    size = f"{format_count(run_count, 'run')} of {config.steps:,} steps"
    lines.append(f"With {format_count(first.seed_count, 'seed')} at each point, that is {size}.")
    if ended_count := run_count - remaining_count:
        lines[-1] += f" {ended_count:,} have ended already, so {remaining_count:,} are left."
    return lines


def describe_time_estimate(queue: RunQueue, steps: int) -> list[str]:
    """Describe the expected duration of `queue`, whose full runs have `steps` steps."""
    seconds_per_step = queue.estimate_seconds_per_step()
    if not (seconds_per_step and (seconds := queue.estimate_remaining_seconds())):
        return []
    return [
        f"Estimated time: {format_duration(seconds + OVERHEAD_SECONDS)}, with "
        f"{format_count(queue.slot_count, 'concurrent run')} and "
        f"{format_duration(seconds_per_step * steps)} for a full run."
    ]
