"""What the jobs that add runs to a study have in common."""

from abc import abstractmethod
from pathlib import Path

from tuner.jobs.job import Job
from tuner.storage.run_store import RunStore
from tuner.storage.study_spec import STUDY_DATABASE, StudySpec


class StudyJob(Job):
    database_name = STUDY_DATABASE

    @abstractmethod
    def get_spec(self) -> StudySpec: ...

    def get_checkpoint_name(self) -> str:
        return self.get_spec().id

    def write_tables(self, directory: Path, store: RunStore, with_sensitivity: bool) -> None:
        from tuner.analysis import table_export

        table_export.write_tables(directory, self.get_spec(), store, with_sensitivity)
