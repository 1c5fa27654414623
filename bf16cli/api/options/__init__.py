"""Every option, declared once: as a keyword of the API, and so as a flag of the command."""
