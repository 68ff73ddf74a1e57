"""Our whole training loop against torch-rechub's bare step. See docs/speed.md."""
