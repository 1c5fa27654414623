"""Each function looks for one cause. If it finds it, it says so, and may move the place."""
