import functools
import os
import signal

import pytest
import torch
from harness import CLEANUP, ROOT, SCRIPTS, SUPPORT, Job, Script
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SUPPORT), str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ["XDG_CONFIG_HOME"] = str(ROOT / ".pytest_cache")  # for the key that signs runs
os.environ.pop("DISPLAY", None)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the scripts would inherit that it is ignored
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

load = functools.cache(Script)


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run only the first case of every test")


def pytest_generate_tests(metafunc):
    """A test that takes `script` runs on all four, or on those that its `scripts` mark names."""
    if "script" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("scripts")
        names = mark.args if mark else SCRIPTS
        metafunc.parametrize("script", [load(ROOT / f"{name}.py") for name in names], ids=names)


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(config, items):
    sampled = set()
    for item in items:
        if config.option.sample or item.get_closest_marker("sampled"):
            if item.function in sampled:
                item.add_marker(pytest.mark.exhaustive)
            sampled.add(item.function)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    Job.kill_all()
    CLEANUP.close()
