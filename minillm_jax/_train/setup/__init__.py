"""From the settings, the caller's code and a stored run to one `Job`."""
