"""Write tables and directories of results, without ever replacing a user's own files."""
