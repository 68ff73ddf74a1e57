"""A run as one ONNX model, which codes raw values itself. docs/export.md has its inputs."""
