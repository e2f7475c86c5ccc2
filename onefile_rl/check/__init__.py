"""Checks a copy of a script against known answers."""
