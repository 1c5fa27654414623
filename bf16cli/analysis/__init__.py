"""One folder for each question. Each turns tensors into a record."""
