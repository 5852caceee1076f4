"""Checkpoints: safetensors files and one JSON manifest, which is written last. No pickle."""
