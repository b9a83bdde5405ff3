"""`export`: write a study's best configs as files for `train`."""

from argparse import Namespace

from trainables.errors import UserError, check_writable
from tuner import filesystem
from tuner.analysis.ranking import TrialRanking
from tuner.reporting import formatting
from tuner.storage import config_file


def run_command(args: Namespace) -> None:
    ranking = TrialRanking.load(args.study)
    spec, candidates = ranking.spec, ranking.get_exported_candidates(args.top, args.study)
    directory = args.out or args.study / f"best-of-{len(ranking.search_runs)}"
    check_writable(directory)
    paths = []
    for rank, candidate in enumerate(candidates, 1):
        paths.append(directory / f"rank-{rank}-trial-{candidate.trial}.yaml")
        is_baseline = candidate.config.method != spec.reference_config.method
        settings_class = None if is_baseline else spec.settings_class
        for path in directory.glob(f"rank-{rank}-trial-*.yaml"):
            if not config_file.contains_config(path, candidate.config, settings_class):
                raise UserError(f"{path} contains a different config. Choose another --out.")
    with filesystem.explain_full_disk(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for path, candidate in zip(paths, candidates, strict=True):
            description = candidate.describe(spec)
            if not path.exists():
                text = config_file.dump_config(candidate.config, spec.data_paths, description)
                filesystem.write_atomically(path, text)
            print(f"{path}  {description}")
    if len(candidates) < args.top:
        print(f"Only {formatting.format_count(len(candidates), 'config')} ran to full length.")
    print(f"Train the final model: {formatting.format_command('train', paths[0])}")
