"""Vector environments that a script does not make alone: workers, simulators and games. They know no script."""
