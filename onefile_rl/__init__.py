"""The optional part of Onefile RL: what only some runs need, and the tools for before and after training."""
