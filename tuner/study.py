"""The study object that `tuner.load` returns: result tables and plots."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from trainables.errors import UserError, match_choice
from tuner.analysis.results import StudyResults

if TYPE_CHECKING:
    from tuner.reporting.plots.style import Figure

# Each plot name, and what a study needs in order to have that plot.
PLOT_REQUIREMENTS = {
    "verdict": "confirmed finalists",
    "sensitivity": "more trials, or a sweep",
    "threshold": "a sweep of UARN's tau",
    "importance": "more trials",
    "interaction": "more trials, or a sweep with --grid",
    "progress": "a completed trial",
    "learning": "a trial with a score",
    "foresight": "more completed trials",
    "ablation": "a run of `ablate`",
}


class Study(StudyResults):
    """A study's result tables, and matplotlib figures of them."""

    def create_figure(self, name: str, *arguments: object) -> "Figure | None":
        """Draw the plot `name` with `arguments`. Return None if the study has no data for it."""
        from tuner.reporting.plots import comparisons, history, interactions, sensitivity, style

        plot_functions: dict[str, Callable[..., Figure | None]] = {
            "verdict": comparisons.plot_verdict,
            "sensitivity": sensitivity.plot_sensitivity,
            "threshold": sensitivity.plot_threshold,
            "importance": comparisons.plot_importance,
            "interaction": interactions.plot_interactions,
            "progress": history.plot_progress,
            "learning": history.plot_learning_curves,
            "foresight": history.plot_rank_correlation,
            "ablation": comparisons.plot_ablation,
        }
        with style.apply_style():
            return plot_functions[name](self, *arguments)

    def plot(self, name: str, *parameters: str) -> "Figure":
        """Return one plot as a matplotlib figure.

        Args:
            name: "verdict", "sensitivity", "threshold", "importance", "interaction", "progress",
                "learning", "foresight" or "ablation".
            *parameters: The hyperparameters to show in the "sensitivity" plot, or the two of the
                "interaction" plot. The default is all.

        Raises:
            UserError: If a name is unknown, or the study has no data for the plot.
        """
        name = match_choice(name, PLOT_REQUIREMENTS, "a plot")
        if parameters and name not in ("sensitivity", "interaction"):
            raise UserError(f"the {name} plot takes no parameters.")
        available = list(self.sensitivity["parameter"].unique())
        if name == "interaction":
            selected = list(map(self.spec.settings_class.resolve_name, parameters))
            if len(set(selected)) not in (0, 2):
                raise UserError("the interaction plot takes two hyperparameters, or none.")
        else:
            selected = [
                match_choice(parameter, available, "a hyperparameter with a sensitivity curve")
                for parameter in parameters
                if available
            ]
        if not (figure := self.create_figure(name, *([selected] if selected else []))):
            raise UserError(
                f"{self.directory} has no {name} plot. It needs {PLOT_REQUIREMENTS[name]}."
            )
        return figure

    def plots(self) -> "dict[str, Figure]":
        """Return every plot that the study has data for, by name."""
        return {name: figure for name in PLOT_REQUIREMENTS if (figure := self.create_figure(name))}
