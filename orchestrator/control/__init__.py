"""The controller. It imports none of the user's code, and is never on the ranks' critical path."""
