"""Shares the output's error out among the sites, and finds the culprit and a remedy."""
