"""From the names that `--data` gives to files, rows and records."""
