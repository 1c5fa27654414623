"""Turns inputs into plain records: statistics, findings and diagnoses."""
