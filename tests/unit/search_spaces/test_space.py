"""Parsing and loading of search spaces."""

import contextlib
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from search_spaces.space import Range, Space, load_default_space, load_user_space
from trainables.config import Config
from trainables.errors import UserError
from trainables.registry import METHODS
from trainables.settings import RECIPES
from trainables.uarn.settings import UarnSettings

VALID_SPACE = "mu: {low: 1e-3, high: 30, log: true}\ntransform: [flip, rotation]\nlr: 0.01\n"


def load_space(content, method="uarn", assignments=()):
    Path("space.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_default_space(
        method, "digits", load_user_space(method, Path("space.yaml"), assignments)
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("method", METHODS)
def test_default_space_contains_the_paper_settings_and_searches_base_settings(method, recipe):
    space = load_default_space(method, recipe)
    assert space.contains_settings(Config.parse({"method": method, "recipe": recipe}).settings)
    assert {"lr", "augment", "dropout"} <= space.varied.keys()


@pytest.mark.parametrize(
    "content",
    [
        VALID_SPACE,
        VALID_SPACE.upper(),
        VALID_SPACE.replace("\n", "  # comment\r\n\r\n"),
        VALID_SPACE.encode("utf-8-sig"),
        VALID_SPACE.encode("utf-16"),
        "---\nmu:\n low: '.001'\n high: 3E1\n log: yes\nlr: [1e-2]\ntransform:\n- flip\n- rotation",
    ],
)
def test_space_file_overrides_its_entries_in_any_encoding_and_style(content):
    changed = {"mu": Range(0.001, 30.0, True), "transform": ("flip", "rotation"), "lr": 0.01}
    assert load_space(content).entries == load_default_space("uarn").entries | changed


def test_set_overrides_the_space_file():
    space = load_space(VALID_SPACE, assignments=["mu=4", "Batch-Size = 32", "MU=4.0"])
    assert space.fixed == {"lr": 0.01, "mu": 4.0, "batch_size": 32}


def test_set_rejects_two_values_for_one_name():
    with pytest.raises(UserError, match=r"--set: mu is specified twice, as 2\.0 and as 3\.0"):
        load_space(VALID_SPACE, assignments=["mu=2", "lr=0.1", "MU=3"])


def test_space_mapping_rejects_two_spellings_of_one_name():
    with pytest.raises(UserError, match="'mu' is specified twice"):
        Space.parse(UarnSettings, {"mu": 1, "MU": 2})


@pytest.mark.parametrize("text", ["0,5, 1,5", "0,5,1,5", "0,01", "1, 2,5", "1,5e-3, 2", "1,000"])
def test_choices_reject_decimal_commas(text):
    with pytest.raises(UserError, match=r"line 2: .* could be one number or two"):
        load_space(f"lr: 0.1\nmu: [{text}]")


@given(
    st.lists(st.integers(0, 999) | st.floats(0.01, 999), min_size=2, unique=True),
    st.sampled_from([",", ", ", " , ", ",\n  "]),
)
def test_choices_accept_any_consistent_separator(values, separator):
    assert load_space(f"mu: [{separator.join(map(str, values))}]").entries["mu"] == tuple(values)


def test_range_type_follows_the_setting_type():
    varied = load_space("order: {low: 1.0, high: 8}\nalpha: {low: 1, high: 3}", "htan").varied
    assert varied["order"].is_integer
    assert not varied["alpha"].is_integer


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tua: 0.9", "'tua' is not a setting of UARN. Did you mean 'tau'?"),
        ("tau: {low: 0.9, high: 0.5}", "tau: low (0.9) is above high (0.5)."),
        ("tau: {low: 0.5, high: 95}", "tau: high: must be at most 1, not 95."),
        ("mu: {low: 0, high: 1, log: true}", "mu: a log range must start above 0"),
        ("mu: {low: 0}", "mu: high: the value is missing."),
        ("mu: {min: 0, max: 1}", "'min' is not a key of a range"),
        ("mu: {low:0, high:1}", "Put a space after each colon"),
        ("mu: {low: 0,5, high: 1}", "a point in decimals"),
        ("mu: 0,5", "'0,5' is not a number"),
        ("mu: loguniform(0.1, 1)", "write a range as {low"),
        ("mu:\xa01\nlr: 1", "non-breaking spaces"),
        ("mu: nan", "not a finite number"),
        ("mu:", "mu: the value is missing."),
        ("mu: []", "the list of choices is empty"),
        ("mu: [[1, 2]]", "expected one value"),
        ("batch_size: 6.5", "not an integer"),
        ("transform: {low: 1, high: 2}", "takes choices"),
        ("transform: [flip, rotate]", "Did you mean 'rotation'?"),
        ("mu: 1\nMU: 2", "line 2: 'mu' is specified twice."),
        ("mu: [1, 2", "line 1"),
        ("mu=1", "expected lines of the form"),
        ("", "expected lines of the form"),
        ("mu: !!python/name:os.getcwd", "the value is missing"),
        pytest.param("mu: " + "[" * 5000, "is not YAML", id="deep"),
        pytest.param("#" * 200_000, "larger than 100 kB", id="long"),
        (b"\x80\x04pickle", "is not YAML"),
    ],
)
def test_invalid_space_error_names_the_file_and_the_problem(content, message):
    with pytest.raises(UserError, match=r"^space\.yaml: ") as error:
        load_space(content)
    assert message in str(error.value)


TOKENS = ["mu", "tau", "low", "high", "log", "transform", "flip", "1", "0.5", "-1", "1e400", "&a"]


@given(st.lists(st.sampled_from([*TOKENS, "*a", ": ", ", ", "\n", "\n  ", "- ", "? ", *"{}[]"])))
def test_arbitrary_text_parses_or_raises_user_error(tokens):
    with contextlib.suppress(UserError):
        assert (
            load_space("mu: " + "".join(tokens)).entries.keys() <= UarnSettings.get_rules().keys()
        )


@given(st.floats(1e-300, 1e6), st.floats(1e-300, 1e6), st.booleans())
def test_range_round_trips_through_yaml(a, b, log):
    space = Space.parse(UarnSettings, {"mu": {"low": min(a, b), "high": max(a, b), "log": log}})
    assert load_space(yaml.safe_dump(space.to_dict())).entries["mu"] == space.entries["mu"]
