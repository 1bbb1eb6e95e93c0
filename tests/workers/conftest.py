from tests.farm.conftest import cli, rig, warm  # noqa: F401 (fixtures)
