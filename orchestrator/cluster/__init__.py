"""Finds or starts the Ray that a job runs on. Importing this package does not import Ray."""
