"""`tuner.load`, `tuner.compare` and the signatures of the Python API."""

import inspect
from dataclasses import replace

import pytest
from support.simulation import create_spec, create_stored_study
from support.studies import create_finished_study

import tuner
from tuner.study import PLOT_REQUIREMENTS, Study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tuner.load(create_finished_study(tmp_path_factory.mktemp("studies")))


def test_plots_have_axis_labels_and_scales_of_search_space(study):
    figures = study.plots()
    assert set(PLOT_REQUIREMENTS) - set(figures) == {"threshold", "ablation"}
    all_axes = [axes for figure in figures.values() for axes in figure.axes]
    assert all(axes.get_xlabel() for axes in all_axes if axes.get_label() != "<colorbar>")
    lr, dropout, nesterov = study.plot("sensitivity", "lr", "dropout", "nesterov").axes
    assert (lr.get_xscale(), dropout.get_xscale()) == ("log", "linear")
    assert [label.get_text() for label in nesterov.get_xticklabels()] == ["false", "true"]
    assert lr.lines[0].get_ydata() == pytest.approx(100 * study.curve("lr", "estimated")["mean"])


@pytest.mark.parametrize(
    ("function", "expected_signature", "expected_type"),
    [
        (tuner.load, "(study_directory)", "Study"),
        (tuner.compare, "(*studies)", "DataFrame"),
        (tuner.search, "(method, *, space=None, set=None, **options)", "Study"),
        (tuner.sweep, "(study, *parameters, **options)", "Study"),
        (tuner.ablate, "(study, **options)", "Study"),
        (tuner.predict, "(model, images, data=None)", "DataFrame"),
        (Study.curve, "(self, parameter, kind='', metric='')", "DataFrame"),
        (Study.foresight, "(self)", "DataFrame"),
        (Study.plot, "(self, name, *parameters)", "Figure"),
        (Study.plots, "(self)", "dict[str, Figure]"),
    ],
)
def test_public_function_has_documented_signature(function, expected_signature, expected_type):
    # This evaluates the annotations, as a notebook's help does, and fails on an undefined name.
    signature = inspect.signature(function)
    parameters = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    assert str(inspect.Signature(parameters)) == expected_signature
    assert inspect.formatannotation(signature.return_annotation).strip("'").endswith(expected_type)
    assert inspect.getdoc(function)


def test_compare_pairs_only_confirmed_studies_on_same_images(study):
    spec = create_spec("dann", trials=2, confirm=1, fingerprint="f+code")
    table = tuner.compare(
        study.directory,
        tuner.load(create_stored_study("worse", spec, lambda *_: 0.5)),
        create_stored_study("other", replace(spec, fingerprint="g")),
        create_stored_study("unfinished", spec, evaluations=1),
    )
    assert table["verdict"].tolist()[1:] == [
        "worse than the first",
        "other images than the first",
        "not confirmed",
    ]
    assert table["lead"][1] == pytest.approx(0.5 - table["mean"][0])


def test_load_rebuilds_tables_that_lag_behind_database(study):
    stale_directory = create_stored_study("stale", study.spec, evaluations=20)
    (stale_directory / "study.db").write_bytes((study.directory / "study.db").read_bytes())
    assert len(study.verdict) == 3
    assert tuner.load(stale_directory).verdict.equals(study.verdict)
