"""Extras of a training run: compiling, evaluation curves, video, logged `info` and self-play."""
