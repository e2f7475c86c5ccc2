import functools
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from harness import CLEANUP, ROOT, SCRIPTS, SUPPORT, Job, Script
from hypothesis import settings

from onefile_rl.check.own_flags import note_on_defaults
from onefile_rl.check.runs import Copy, Failed

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SUPPORT), str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.pop("DISPLAY", None)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the scripts would inherit that it is ignored
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

load = functools.cache(Script)
NOT_REPEATS = "test_copies", "test_errors", "test_loss", "test_released", "test_stand_in_device"


def pytest_addoption(parser):
    parser.addoption("--script", help="run only the probes, on this copy of one of the scripts")
    parser.addoption("--script-flags", default="", help="flags for each of that copy's runs")
    parser.addoption("--sample", action="store_true", help="run only the first case of every test")


def pytest_configure(config):
    if path := config.option.script:
        config.option.script = str(config.invocation_params.dir / Path(path).expanduser())
        if not os.path.isfile(config.option.script):
            raise pytest.UsageError(f"--script: there is no file {config.option.script}")
    elif config.option.script_flags:
        raise pytest.UsageError("--script-flags needs --script")


def pytest_terminal_summary(terminalreporter, config):
    if config.option.script:
        with tempfile.TemporaryDirectory() as workplace, suppress(Failed):  # the probes have said why
            terminalreporter.line(note_on_defaults(Copy(config.option.script, workplace, config.option.script_flags)))


def pytest_generate_tests(metafunc):
    """A test that takes `script` runs on all four, or on those that its `scripts` mark names."""
    if "script" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("scripts")
        copy = metafunc.config.option.script
        paths = [Path(copy)] if copy else [ROOT / f"{name}.py" for name in (mark.args if mark else SCRIPTS)]
        scripts = [load(path, given=metafunc.config.option.script_flags) for path in paths]
        metafunc.parametrize("script", scripts, ids=[path.stem for path in paths])


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(config, items):
    if config.option.script:
        items[:] = [item for item in items if item.get_closest_marker("probe")]
    sampled = set()
    for item in items:
        if (config.option.sample or item.get_closest_marker("sampled")) and not config.option.script:
            if item.function in sampled:
                item.add_marker(pytest.mark.exhaustive)
            sampled.add(item.function)
        # Alone, ppo_multigpu.py is ppo.py bit for bit (test_ranks.py), so most of its tests are repeats.
        is_repeat = item.name.count("[ppo_multigpu") and item.path.stem not in NOT_REPEATS and not config.option.script
        if is_repeat and not item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.exhaustive)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    Job.kill_all()
    CLEANUP.close()
