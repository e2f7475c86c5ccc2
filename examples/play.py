"""Play a game in turns against your trained agent, in the terminal.

    python examples/play.py runs/connect-four --env-id pettingzoo.classic.connect_four.connect_four:env

For the run of an edited copy, import `load_policy` from that copy.
"""

import argparse
import pkgutil
import sys
from typing import Any

import numpy as np

from ppo import load_policy


def draw(obs: Any, options: int) -> str:
    """PettingZoo's boards have a plane for your pieces and one for the other player's."""
    board = obs.get("observation", obs) if isinstance(obs, dict) else obs
    if np.ndim(board) != 3 or board.shape[2] != 2:
        return f"You see: {board}"
    height, width, _ = board.shape
    empty = np.arange(options).reshape(height, width).astype(str) if options == height * width else "."
    rows = np.where(board[..., 0], "X", np.where(board[..., 1], "O", empty)).tolist()
    if options == width:
        rows.append(range(width))
    return "\n".join(" ".join(map(str, row)) for row in rows)


def ask(legal: list[int]) -> int:
    while (answer := input(f"Your move, of {legal}: ").strip()) not in map(str, legal):
        print("That is not a legal move.")
    return int(answer)


def play(game: Any, run: str, seat: int) -> None:
    you = game.possible_agents[seat]
    policies = {player: load_policy(run) for player in game.possible_agents if player != you}  # each has its own memory
    for policy in policies.values():
        policy.seed()
    game.reset()
    score = 0
    for player in game.agent_iter():
        obs, reward, terminated, truncated, info = game.last()
        options = game.action_space(player).n
        mask = (obs if isinstance(obs, dict) and "action_mask" in obs else info).get("action_mask")
        if player == you:
            score += reward
            print(draw(obs, options))
        if terminated or truncated:
            action = None
        elif player == you:
            action = ask(list(range(options)) if mask is None else np.flatnonzero(mask).tolist())
        else:
            action = policies[player](obs, greedy=False, action_mask=mask)  # a fixed choice could be exploited
            print(f"{player} plays {action}.")
        game.step(action)
    print(f"The game is over. Your return is {score}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run's folder, or its best/")
    parser.add_argument("--env-id", required=True, help="module:name of the game, which has Discrete actions")
    parser.add_argument("--seat", type=int, default=0, help="yours; 0 is the first")
    args = parser.parse_args()
    sys.path.append("")  # the game's module may lie in the working directory
    kwargs = load_policy(args.run).args.env_kwargs
    kwargs.pop("max_episode_steps", None)  # that was for the trainer
    game = pkgutil.resolve_name(args.env_id)(**kwargs)
    if not 0 <= args.seat < len(game.possible_agents):
        parser.error(f"--seat must be from 0 to {len(game.possible_agents) - 1}")
    try:
        play(game, args.run, args.seat)
    except (EOFError, KeyboardInterrupt):
        sys.exit("\nYou have left the game.")


if __name__ == "__main__":
    main()
