"""Turns run folders into figures, tables and statistics. Nothing here imports torch."""
