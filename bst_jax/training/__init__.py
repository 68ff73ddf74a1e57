"""The training step, its devices, and the loop around it."""
