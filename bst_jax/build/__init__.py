"""From a config to the parts of a run. The parts see no config and ask no model's name."""
