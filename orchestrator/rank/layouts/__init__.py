"""How a model is spread over the ranks. All that depends on it goes through `interface.py`."""
