"""Numbers as text: tables, bracketed lists, printed tensors, JSON and hex words."""
