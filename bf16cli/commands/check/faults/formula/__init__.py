"""The fault models of an op or a formula. Most change the formula, and run it on the inputs."""
