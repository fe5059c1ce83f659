"""From a conversation to its text, and to the answers in it."""
