"""The keywords that several commands take, and their parsing into typed settings."""
