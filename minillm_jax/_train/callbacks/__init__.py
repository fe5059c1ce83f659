"""The callbacks that settings turn on. The loop knows none of them."""
