"""From records to a token store, and the stores that other tools write."""
