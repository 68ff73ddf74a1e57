"""This package makes the config of a run, or the experiment of a sweep, and checks it.

A config is an `ml_collections.ConfigDict`. It is made in these steps:

1. `defaults.py` gives every key its default.
2. A config file changes some keys for its log, and applies a recipe, which is a named set of
   changes from `recipes.py`. `files.py` finds and runs the config file.
3. `overrides.py` applies the command's `--config.KEY=VALUE` flags.
4. `checks.py` refuses values that cannot work.
5. If the run is an update, which starts from an earlier run's weights, `updates.py` adds the keys
   that it inherits.
"""
