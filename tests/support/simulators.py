"""A batched simulator with known answers, in every form that one may take: `--env-id simulators:Scripted-v0`."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch.utils._pytree import tree_map

MODES = {"next": AutoresetMode.NEXT_STEP, "same": AutoresetMode.SAME_STEP, "disabled": AutoresetMode.DISABLED}


class Scripted(gym.vector.VectorEnv):
    """Episode e of environment i lasts 2 + (i + e) % 3 steps, which earn i + 1 each. It ends at a time limit if i + e
    is odd, and succeeds if i is. With `limit`, all last that long, and earn the action. Its outputs are refilled.

    `final` is how final observations come: as a "batch" whose other rows are nonsense, as "objects", as "none",
    or "flagged" as ManiSkill's are.
    """

    single_action_space = spaces.Discrete(2)
    single_observation_space = spaces.Dict(
        clock=spaces.Box(-9, 9, (2,)), index=spaces.Discrete(3, start=1), secret=spaces.Box(-9, 9, (1,))
    )
    made = 0

    def __init__(
        self, num_envs, mode="same", tensors=True, final="batch", limit=0, success="success", device=None, **odd
    ):
        if odd.get("once") and Scripted.made:
            raise RuntimeError("the simulator has already been started")
        Scripted.made += 1
        self.num_envs, self.metadata = odd.get("count", num_envs), {"autoreset_mode": MODES[mode]} if mode else {}
        self.mode, self.tensors, self.final, self.limit, self.success = mode, tensors, final, limit, success
        self.odd, self.index, self.buffers = odd, torch.arange(self.num_envs), {}
        self.note(num_envs=num_envs, device=device, drawn=torch.rand(1).item())

    def note(self, **facts):
        if "diary" in self.odd:
            with open(self.odd["diary"], "a") as file:
                file.write(json.dumps(facts | {"rank": int(os.environ.get("RANK", 0))}) + "\n")

    def refill(self, x, name):
        if isinstance(x, dict):
            return {key: self.refill(each, (name, key)) for key, each in x.items()}
        buffer = self.buffers.setdefault(name, x.clone()).copy_(x)
        return buffer if self.tensors else buffer.numpy()

    def observe(self):
        clock = torch.stack([self.t / 2, self.episode.sin()], -1)
        return {"clock": clock, "index": 1 + self.index % 3, "secret": (self.t + self.index).cos()[:, None]}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.note(seed=seed)
        self.t, self.episode = torch.zeros(2, self.num_envs, dtype=torch.long)
        self.ended = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.refill(self.observe(), "obs"), {}

    def restart(self, ended):
        self.t, self.episode = self.t * ~ended, self.episode + ended

    def step(self, action):
        assert isinstance(action, torch.Tensor if self.tensors else np.ndarray) and action.shape == (self.num_envs,)
        resets, turn = self.ended & (self.mode == "next"), self.index + self.episode
        self.t += 1  # in place, which needs the mode in which it was made
        self.restart(resets)
        self.ended = self.t == (self.limit or 2 + turn % 3)
        truncated = self.ended & (turn % 2 == 1) if not self.limit else self.ended
        reward = ((torch.as_tensor(action) if self.limit else self.index + 1) * ~resets).float()
        info = self.refill(
            {self.success: self.index % 2 == 1, "terms": {"t": self.t, "a/b": torch.full((), 7.0)}}, "info"
        )
        if self.mode == "same":
            info = self.with_finals(info)
            self.restart(self.ended)
        obs = self.observe()
        if fault := self.odd.get("fault"):
            obs[fault] = obs[fault] + (5 if fault == "index" else torch.nan)
        results = dict(obs=obs, reward=reward, terminated=self.ended & ~truncated, truncated=truncated)
        return *(self.refill(x, name) for name, x in results.items()), info

    def with_finals(self, info):
        obs = self.observe()
        if self.final == "batch":
            stale = {key: torch.where(self.ended.view(-1, *[1] * (x.ndim - 1)), x, x / 0) for key, x in obs.items()}
            return info | {"final_obs": self.refill(stale, "final")}
        if self.final == "flagged":
            reset = {
                self.success: info[self.success] & ~self.ended,
                "terms": info["terms"] | {"t": self.t * ~self.ended},
            }
            return reset | {"final_observation": obs, "final_info": info, "_final_info": self.ended}
        if self.final == "objects" and self.ended.any():  # as Gymnasium does it, the rest of `info` being the reset's
            final = np.full(self.num_envs, None)
            for i in self.ended.nonzero().flatten().tolist():
                final[i] = {key: x[i] if self.tensors else x[i].numpy() for key, x in obs.items()}
            terms = info["terms"] | {"t": self.refill(self.t * ~self.ended, "reset")}
            return {"final_obs": final, "final_info": info, self.success: np.zeros(self.num_envs, bool), "terms": terms}
        return info

    def render(self):
        return np.full((self.num_envs, 16, 16, 3), 50 * int(self.t[0]), np.uint8)

    def close_extras(self, **kwargs):
        self.note(closed=True)


def scripted(num_envs, device, **kwargs):
    """As a function gives it."""
    return Scripted(num_envs, device=device, **kwargs)


def same_step(num_envs, env_id, kind="sync", **kwargs):
    """Any single environment, batched by Gymnasium."""
    mode = {"autoreset_mode": AutoresetMode.SAME_STEP}
    return gym.make_vec(env_id, num_envs, kind, mode, **kwargs)


class AsTensors(gym.vector.VectorWrapper):
    def convert(self, x):
        if isinstance(x, dict | tuple):
            return {key: self.convert(y) for key, y in x.items()} if isinstance(x, dict) else (*map(self.convert, x),)
        return torch.from_numpy(x) if isinstance(x, np.ndarray) and x.dtype != object else x

    def reset(self, **options):
        return self.convert(self.env.reset(**options))

    def step(self, actions):
        return self.convert(self.env.step(tree_map(torch.Tensor.numpy, actions)))


gym.register("Scripted-v0", vector_entry_point=Scripted)
gym.register("SameStep-v0", vector_entry_point=same_step)
gym.register("Tensors-v0", vector_entry_point=lambda **kwargs: AsTensors(same_step(**kwargs)))


def diary(path="diary"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class OnADevice(gym.vector.VectorWrapper):
    """Scripted, with its tensors on torch's `meta` device, which stand_in.py makes work."""

    def __init__(self, num_envs, **options):
        super().__init__(Scripted(num_envs, **options))

    def reset(self, **options):
        return self.sent(self.env.reset(**options))

    def step(self, actions):
        assert actions.is_meta
        return self.sent(self.env.step(actions.held))

    def sent(self, results):
        from stand_in import OnDevice

        return tree_map(lambda x: OnDevice(x.clone()), results)  # as if it had been worked out there


class Staged(Scripted):
    """Each step raises its stage by the rank plus 1, in place."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.stage = torch.zeros(())

    def step(self, action):
        self.stage += 1 + int(os.environ.get("RANK", 0))
        return super().step(action)

    def state_dict(self):
        return {"stage": self.stage}

    def load_state_dict(self, state):
        self.stage = state["stage"]
