"""User-defined methods (plug-ins), based on examples/entropy.py."""

import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from support.frozen import create_frozen_config, create_splits
from support.plugins import (
    EXAMPLE_SOURCE,
    PLUGIN_NAME,
    isolate_plugin_state,
    unload_plugin,
    write_plugin,
)

import tuner
from search_spaces.space import Range, load_default_space, load_initial_configs
from trainables.config import Config
from trainables.plugins import loader, schema
from trainables.training.profiling import profile_training
from trainables.training.trainer import Trainer
from tuner.analysis.tables import RUN_COLUMNS
from tuner.execution.cluster import stage_source_code
from tuner.storage import config_file, run_store

UARN_PLUGIN = Path(__file__).parent / "programs" / "uarn_plugin.py"
WEIGHT_DECLARATION = (
    'weight: Annotated[float, Rule(float, "weight of the target\'s entropy", least=0)] = 0.1'
)


@pytest.fixture(autouse=True)
def plugin_state(tmp_path, monkeypatch):
    with isolate_plugin_state(tmp_path / "home", monkeypatch):
        yield


def test_plugin_is_searched_and_trained_and_its_study_opens_without_its_code(
    run_cli, run_cli_expecting_error, capsys
):
    write_plugin(EXAMPLE_SOURCE)
    options = {"steps": 9, "trials": 3, "confirm": 0, "workers": 1, "set": {"batch_size": 8}}
    trials = tuner.search(
        PLUGIN_NAME, space={"dropout": {"low": 0.1, "high": 0.2}}, **options
    ).trials
    assert capsys.readouterr().out.startswith("Entropy on demo")
    assert (trials["weight"].nunique(), trials["dropout"][1:].max()) == (2, 0.2)
    study = Path("studies/entropy-demo")
    search = shlex.split(tuner.load(study).spec.command)[2:]
    assert pd.read_parquet(study / "curves.parquet")["loss_entropy"].gt(0).all()

    run_cli("train", study / "best.yaml", "--out", "model")
    Image.new("L", (28, 28)).save("a.png")
    assert len(tuner.predict("model", "a.png")) == 1

    write_plugin(EXAMPLE_SOURCE + "# a comment\n")
    assert "3 of 3 ended" in run_cli(*search)
    write_plugin(EXAMPLE_SOURCE.replace("cls + adv", "cls + 2 * adv"))
    for command in (search, ("sweep", study), ("train", study / "best.yaml", "--out", "model")):
        assert "the method's code has changed" in run_cli_expecting_error(*command)

    unload_plugin()
    shutil.rmtree("lab")
    for command in ("status", "report", "export", "export"):
        run_cli(command, study)
    assert tuner.load(study).best["weight"] > 0
    assert "needs the module lab.mine" in run_cli_expecting_error("train", study / "best.yaml")


def test_config_file_cannot_import_an_untrusted_plugin(run_cli_expecting_error):
    write_plugin(EXAMPLE_SOURCE + "open('ran', 'w').close()\n")
    Path("untrusted.yaml").write_text(f"method: {PLUGIN_NAME}\nsteps: 1")
    assert "If you trust its code" in run_cli_expecting_error("train", "untrusted.yaml")
    assert not Path("ran").exists()
    loader.load_and_trust(PLUGIN_NAME)
    unload_plugin()
    assert config_file.read_config(Path("untrusted.yaml"))[0]["method"] == PLUGIN_NAME


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch\n", "import torchh\n", "No module named 'torchh' ("),
        ("class Entropy(", "class Other(", "has no attribute 'Entropy'"),
        ("def step", "def stride", "has no step"),
        ("(Method[EntropySettings])", "", "is not a subclass"),
        ("batch.labels)", "batch.label)", "lab/mine.py, line 31)"),
        (":\n        super", "\n        super", "SyntaxError"),
        ("        update(Move(", "        id(Move(", "never updates discriminator, network"),
        (", self.discriminator]", "]", "never updates discriminator."),
        ("    def step", "    def forward(self, x): pass\n    def step", "not forward"),
        ("    def step", "    def explain(self, x): 1 / 0\n    def step", "ZeroDivisionError"),
        ('{"low": 0.01, "high": 1, "log": True}', "(0.01, 1)", "a dict of low and high"),
        ('{"low": 0.01, "high": 1, "log": True}', "[0.5]", "Make that its default"),
        ("[self.network, self.discriminator]", "self.network", "a list of modules"),
        ('"adv": adv', '"adv": adv.item()', "'adv' as a scalar tensor"),
        ("Method[EntropySettings]", "Method", "must declare its settings class"),
        ("        return {", "        _ = {", "must return a dict"),
        ("Discriminator(network)", "torch.nn.Parameter(torch.ones(1))", "in a module"),
        (WEIGHT_DECLARATION, "weight = 0.1", "add a type annotation"),
        (WEIGHT_DECLARATION, "weight: float", "has no default"),
        (WEIGHT_DECLARATION, "weight: list = None", "must be bool, int"),
        (WEIGHT_DECLARATION, "seed: int = 1", "must have a lowercase name"),
        ("least=0)] = 0.1", "least=0)] = -1", "must be at least 0"),
        ('{"weight": {', '{"wieght": {', "Did you mean 'weight'?"),
    ],
)
def test_invalid_plugin_fails_with_one_line_before_training(
    run_cli_expecting_error, old, new, message
):
    assert old in EXAMPLE_SOURCE
    write_plugin(EXAMPLE_SOURCE.replace(old, new))
    assert message in run_cli_expecting_error(PLUGIN_NAME)
    assert not Path("studies").exists()


@pytest.mark.parametrize("name", ["lab.mine.Entropy", "lab/mine.py:Entropy", "mine.py:Entropy"])
def test_malformed_plugin_name_error_shows_the_expected_form(run_cli_expecting_error, name):
    assert "package.module:Class" in run_cli_expecting_error(name)


def test_plugin_extends_a_built_in_method():
    write_plugin(UARN_PLUGIN.read_text())
    settings = Config.parse({"method": loader.load_and_trust(PLUGIN_NAME)}).build_settings()
    assert (settings.title, settings.gain, settings.tau) == ("Entropy", 2.0, 0.7)
    assert (settings.engine, settings.has_paper) == ("eager", False)
    assert load_default_space(PLUGIN_NAME).entries["tau"] == Range(0.5, 0.99)
    assert load_initial_configs(PLUGIN_NAME, "digits") == load_initial_configs("uarn", "digits")
    photos = Config.parse({"method": PLUGIN_NAME, "recipe": "photos"}).build_settings()
    assert (photos.tau, photos.transform, photos.lam) == (0.7, "scale", 0.2)
    assert [variant.name for variant in settings.ablations()] == ["source-only", "Entropy"]
    restored_class = schema.deserialize_settings_schema(
        schema.serialize_settings_schema(type(settings))
    )
    assert restored_class.get_rules()["tau"].most == 1
    assert vars(restored_class()) == vars(settings) | {"engine": "auto"}


def test_only_imported_plugin_modules_are_staged_for_a_cluster():
    write_plugin(EXAMPLE_SOURCE + "import helper\n")
    for name in ("helper.py", "secrets_of_mine.py", "lab/draft.py"):
        Path(name).touch()
    loader.load_and_trust(PLUGIN_NAME)
    with stage_source_code() as staged:
        staged_files = {str(path.relative_to(staged)) for path in Path(staged).rglob("*.py")}
    assert {path for path in staged_files if not path.startswith(loader.PROJECT_PACKAGES)} == {
        "helper.py",
        "lab/mine.py",
    }


def test_column_and_field_names_are_reserved():
    assert {
        *RUN_COLUMNS,
        *run_store.RUN_KEYS,
        *config_file.CONFIG_FILE_KEYS,
    } <= schema.RESERVED_NAMES


def test_plugin_setting_shadows_a_newer_built_in_one_and_keeps_its_digest(demo):
    own = 'optimizer: str = "lamb"\n    trainable_blocks: int = -1\n    temperature: float = 0.0'
    write_plugin(EXAMPLE_SOURCE.replace(WEIGHT_DECLARATION, f"{WEIGHT_DECLARATION}\n    {own}"))
    config = Config.parse({"method": loader.load_and_trust(PLUGIN_NAME), "batch_size": 4})
    assert config.compute_digest() == "b208d517c944571c"  # as in release 0.1.0
    trainer = Trainer(config.apply_overrides({"optimizer": "adamw", "trainable_blocks": 3}), demo)
    assert (trainer.settings.optimizer, trainer.optimizer.uses_adamw) == ("adamw", False)
    assert "temperature" not in load_default_space(PLUGIN_NAME, "frozen").varied

    stored = schema.serialize_settings_schema(type(trainer.settings))
    unload_plugin()
    Path("lab/mine.py").unlink()
    baseline = config.apply_overrides({}, "source-only", schema.deserialize_settings_schema(stored))
    assert baseline.settings["optimizer"] == "sgd"


def test_plugin_without_an_annotation_sets_the_default_of_a_built_in_setting(demo):
    write_plugin(
        EXAMPLE_SOURCE.replace(WEIGHT_DECLARATION, f'{WEIGHT_DECLARATION}\n    optimizer = "adamw"')
    )
    config = Config.parse({"method": loader.load_and_trust(PLUGIN_NAME)})
    assert Trainer(config, demo).optimizer.uses_adamw


@pytest.mark.parametrize("recipe", ["photos", "frozen"])
def test_plugin_that_freezes_the_backbone_passes_validation(recipe):
    constructor = "super().__init__(settings, network)"
    write_plugin(
        EXAMPLE_SOURCE.replace(constructor, f"{constructor}; network.trunk.requires_grad_(False)")
    )
    config = create_frozen_config(loader.load_and_trust(PLUGIN_NAME), recipe=recipe)
    assert profile_training(config, create_splits(2), label_free=True).seconds_per_step > 0
