"""Keep the four scripts equal by name: carry changes from ppo.py to the other three.

Each top-level definition, import, method and flag has ppo.py's text, with the comments above it, unless OWN lists it.

python tools/sync.py           # rewrite the other three
python tools/sync.py --check   # only compare: the exit code is 1 if anything differs
"""

import argparse
import ast
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# What each script changes, adds or leaves out. A class's name stands for all of the class.
OWN = {
    "ppo_multigpu.py": """__doc__ import-atexit from-concurrent.futures from-datetime import-torch.distributed
        Args.num_envs Args.local_num_envs Args.sync_frac Args.backend Args.dist_timeout check_flags
        Statistics.add teach range_of noise_ladder collect RewardScaler.forward minibatches standardize gradient_step
        backpropagate update train warn mean_losses value_metrics main
        Ranks ranks all_reduce sum_gradients Stragglers RankRun SharedEpisodes SharedHook put_own_state_first
        SilentLogs""",
    "ppg.py": """__doc__ Args.__doc__ Args.num_steps Args.learning_rate Args.gamma Args.gae_lambda Args.num_minibatches
        Args.update_epochs Args.norm_adv Args.ent_coef Args.vf_coef Args.max_grad_norm Args.e_policy Args.e_value
        Args.n_iteration Args.e_auxiliary Args.beta_clone Args.num_aux_rollouts Args.n_aux_grad_accum Args.arch
        Args.init PRESETS check_flags diagnose Agent init_ppg Categorical.snapshot Categorical.kl_from
        Gaussian.snapshot Gaussian.kl_from Mixed.snapshot Mixed.kl_from Policy make_batch minibatches ppo_loss update
        auxiliary_phase with_old_policy take_trajectories width join to_device aux_loss aux_gradient_step
        backpropagate convert_buffer keep_buffer train parse_args""",
    "a2c_gae.py": """__doc__ Args.__doc__ Args.preset Args.total_timesteps Args.num_steps Args.gamma Args.gae_lambda
        Args.num_minibatches Args.update_epochs Args.clip_coef Args.clip_vloss Args.target_kl Args.norm_adv
        Args.ent_coef Args.recompute_adv Args.final_gamma Args.adaptive_kl Args.adam_beta1 Args.average_reward_lr
        Args.adam_eps Args.log_interval PRESETS check_flags diagnose make_batch minibatches ppo_loss a2c_loss update
        with_scheduled_gamma adapt_rates train select""",
}


def name_of(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return ast.unparse(target)
        case ast.Import(names=[module]):
            return f"import-{module.name}"
        case ast.ImportFrom(module=module_name):
            return f"from-{module_name}"
        case ast.Expr(value=ast.Constant()):
            return "__doc__"
    return ast.unparse(node).partition("\n")[0]


def read_definitions(path: Path) -> dict[str, str]:
    """The whole script, cut into texts by name. A class's own text is its head, and its members follow."""
    source = path.read_text("utf-8")
    lines = source.splitlines(keepends=True)
    ends = []
    for node in ast.parse(source, path).body:
        is_class = isinstance(node, ast.ClassDef)
        ends.append((name_of(node), node.lineno if is_class else node.end_lineno))
        if isinstance(node, ast.ClassDef):
            ends += [(f"{node.name}.{name_of(member)}", member.end_lineno) for member in node.body]
    starts = [0, *(end for _, end in ends)]
    definitions = {name: "".join(lines[start:end]) for start, (name, end) in zip(starts, ends, strict=False)}
    if len(definitions) < len(ends):
        sys.exit(f"Error: {path.name} defines a name twice, so it cannot be synced by name")
    return definitions


def is_listed(name: str, listed: list[str]) -> bool:
    return name in listed or name.partition(".")[0] in listed


def find_differences(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """Blank lines above a definition do not count, as they depend on its neighbour."""
    return [name for name in ours | theirs if ours.get(name, "").strip() != theirs.get(name, "").strip()]


def carry(ours: dict[str, str], theirs: dict[str, str], stale: list[str]) -> str:
    """Their script in our order, with our text for the stale names. What only they have stays after its neighbour."""
    order = list(ours)
    position = 0
    for name in theirs:
        if name not in order:
            is_member = name.partition(".")[0] in order
            while not is_member and position < len(order) and order[position].partition(".")[0] in order[:position]:
                position += 1  # past members that the class before it has gained
            order.insert(position, name)
        position = order.index(name) + 1
    return "".join((ours if name in stale else theirs).get(name, "") for name in order)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("copies", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--check", action="store_true", help="change nothing, and name what differs")
    args = parser.parse_args()
    if args.copies:
        print("Error: this tool does not update your copy: see 'Upgrading a copy' in CHANGELOG.md", file=sys.stderr)
        return 2
    ours = read_definitions(ROOT / "ppo.py")
    has_failed = False
    for script, listed in ((script, names.split()) for script, names in OWN.items()):
        theirs = read_definitions(ROOT / script)
        different = find_differences(ours, theirs)
        stale = [name for name in different if not is_listed(name, listed)]
        if needless := [entry for entry in listed if not any(is_listed(name, [entry]) for name in different)]:
            print(f"{script} does not differ in {', '.join(needless)}: take that off OWN in tools/sync.py")
            has_failed = True
        if stale and args.check:
            print(f"{script} differs from ppo.py in {', '.join(stale)}: run tools/sync.py, or add that to its OWN")
            has_failed = True
        elif stale:
            (ROOT / script).write_text(carry(ours, theirs, stale), "utf-8")
            print(f"{script} now follows ppo.py in {', '.join(stale)}")
            for name in theirs:
                if name in stale and name not in ours:
                    print(f"It has lost this, which OWN does not list:\n{theirs[name]}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
