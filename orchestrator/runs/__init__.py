"""A run's folder, the only durable state: who owns it, what was launched, and what happened."""
