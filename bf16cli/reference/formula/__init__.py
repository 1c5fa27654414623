"""The reference of an op or a formula: cuts its inputs into batches, and computes on them."""
