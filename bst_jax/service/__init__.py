"""This package runs a trained model as an HTTP service, which keeps what it has been told."""
