"""The error measures that every report shares."""
