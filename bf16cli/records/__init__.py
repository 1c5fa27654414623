"""What the analyses return. Field names are the JSON keys."""
