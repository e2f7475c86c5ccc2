"""Which feature serves each extra flag."""

from onefile_rl.envs.masks import Masking
from onefile_rl.envs.stagger import Staggering
from onefile_rl.feature import Feature
from onefile_rl.script import Args, Script
from onefile_rl.training.compiling import Compiling
from onefile_rl.training.evaluations import EvaluationCurve
from onefile_rl.training.logged_info import LoggedInfo
from onefile_rl.training.trials import OtherSettings
from onefile_rl.training.video import Video

FEATURES: dict[str, type[Feature]] = {
    "capture_video": Video,
    "compile": Compiling,
    "eval_env_kwargs": OtherSettings,
    "eval_interval": EvaluationCurve,
    "log_info": LoggedInfo,
    "mask_actions": Masking,
    "stagger": Staggering,
}


def for_flag(script: Script, flag: str, args: Args) -> Feature:
    return FEATURES[flag](script, args)
