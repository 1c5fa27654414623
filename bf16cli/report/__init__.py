"""What all reports share: their base class and records, the screen, JSON and plots."""
