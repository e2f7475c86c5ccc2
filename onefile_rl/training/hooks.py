"""Which hooks a run's flags and environment ask for."""

from onefile_rl.envs.turns import TurnGames
from onefile_rl.protocols import Hook, Run
from onefile_rl.training.evaluations import EvaluationCurve, check_eval_spaces
from onefile_rl.training.logged_info import LoggedInfo
from onefile_rl.training.self_play import SelfPlay
from onefile_rl.training.simulator_state import SimulatorState, has_state
from onefile_rl.training.video import Video


def make_hooks(run: Run) -> list[Hook]:
    """Those that change the run's progress come before the one that saves it."""
    args = run.args
    hooks: list[Hook] = []
    if not args.eval_only:
        if args.eval_env_kwargs:
            check_eval_spaces(run)
        if has_state(run):
            hooks.append(SimulatorState(run))
        if isinstance(run.vector.unwrapped, TurnGames):
            hooks.append(SelfPlay(run))
        if args.log_info:
            hooks.append(LoggedInfo(run))
        if args.eval_interval:
            hooks.append(EvaluationCurve(run))
    if args.capture_video:
        hooks.append(Video(run))
    return hooks
