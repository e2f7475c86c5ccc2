"""Environments beyond the ordinary: masks, batched simulators, workers and rare spaces."""
