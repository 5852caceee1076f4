"""Turns plans, statuses and events into something for people to read."""
