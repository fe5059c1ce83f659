"""What a comparison found, the tolerances that judge it, and its HTML page."""
