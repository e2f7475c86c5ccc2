"""A trained policy outside its run: `load_policy` and the export."""
