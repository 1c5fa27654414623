"""Numbers as text: tables, bracketed lists, JSON and hex words."""
