"""Peak resident memory in PPG's auxiliary phase, as a Markdown table."""

from launch import ROOT, measure, print_header, print_machine, print_row


def main() -> None:
    print_machine()
    # One auxiliary minibatch of the published size, 4 trajectories of 256 frames, in both networks.
    flags = "--env-id StarpilotEasy-v0 --num-envs 1 --num-minibatches 1 --n-iteration 4 --e-auxiliary 1"
    flags += " --total-timesteps 1025 --eval-episodes 0 --no-cuda --n-aux-grad-accum"
    print_header("`--n-aux-grad-accum`", "MiB before the auxiliary phase", "At its peak", "Added")
    for pieces in 1, 4:
        result = measure(ROOT / "benchmarks/instrumented.py", "auxiliary_memory", "ppg", *flags.split(), pieces)
        print_row(pieces, result["before"], result["peak"], result["peak"] - result["before"])


if __name__ == "__main__":
    main()
