"""Task definitions and names."""

from trainables.data.tasks import TASKS, resolve_task_name


def test_tasks_include_every_office_domain_pair():
    assert sum(name.startswith("office31") for name in TASKS) == 6
    assert sum(name.startswith("office-home") for name in TASKS) == 12


def test_task_name_accepts_alternative_spellings():
    for spelling in ("Office-Home:Art-Real_World", "office-home:art-real"):
        assert resolve_task_name(spelling) == "office-home:art-realworld"
