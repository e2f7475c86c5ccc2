"""Starts many runs of a script: sweeps, here or on Slurm, and the tuner. Nothing here imports torch."""
